"""Reads compressed-tensors' `quantization_config`: which modules are packed, and how."""

import re

from laguna_core.checkpoint.fields import Fields
from laguna_kernels.formats import GROUPS

UNQUANTISED = (16, 0)


class Quantisation:
    """Refuses every form but symmetric, grouped, weight-only 4-bit and 8-bit integers."""

    def __init__(self, config: Fields) -> None:
        self._fields = fields = config.child("quantization_config")
        self._schemes: list[tuple[_Modules, tuple[int, int]]] = []
        self._ignored = _Modules(fields, "ignore")
        if not fields.values:
            return
        _check_method(fields)
        _check_transforms(fields.child("transform_config"))
        fields.child("sparsity_config").require("format", ("dense",), "sparse weights")
        for group in fields.child("config_groups").children():
            self._schemes.append((_Modules(group, "targets"), _scheme(group)))
        fields.require("format", ("pack-quantized", "mixed-precision", "dense"), "formats other than pack-quantized")

    def of(self, module: str) -> tuple[int, int]:
        """Bits and group of a linear module. The most specific target wins, as in compressed-tensors."""
        matches = [(modules.rank(module), scheme) for modules, scheme in self._schemes]
        rank, scheme = max(matches, key=lambda match: match[0], default=(0, UNQUANTISED))
        return scheme if rank and not self._ignored.rank(module) else UNQUANTISED

    def require_plain(self, module: str) -> None:
        spellings = {module, module.replace(".shared_expert.", ".shared_experts.")}
        if all(self.of(name) != UNQUANTISED for name in spellings):
            self._fields.unsupported("config_groups", f"quantised weights outside the routed experts ({module})")


class _Modules:
    """A list of module names, `re:` patterns and class names."""

    def __init__(self, fields: Fields, key: str) -> None:
        self._names = set(fields.items(key, str, []))
        try:
            self._patterns = [re.compile(name[3:]) for name in self._names if name.startswith("re:")]
        except re.error as error:
            fields.invalid(key, f"a list of names and valid patterns ({error})")

    def rank(self, module: str) -> int:
        if module in self._names:
            return 3
        return 2 if any(pattern.match(module) for pattern in self._patterns) else int("Linear" in self._names)


def _check_method(fields: Fields) -> None:
    for key in ("quant_algo", "format", "quant_method"):
        for name in ("NVFP4", "MXFP4", "FP8", "GGUF"):
            if name in str(fields.get(key, "")).upper():
                fields.unsupported(key, f"{name} weights (it runs the INT4 and BF16 releases)")
    if fields.get("quant_method") != "compressed-tensors":
        fields.unsupported("quant_method", "quantisation other than compressed-tensors")


def _check_transforms(transforms: Fields) -> None:
    """Transforms of a weight's input or output are already in the stored weights; the others run with the model."""
    for group in transforms.child("config_groups").children():
        for index, step in enumerate(group.items("apply", dict, [])):
            if step.get("location") not in ("weight_input", "weight_output"):
                Fields(step, f"{group.path}apply.{index}.").unsupported("location", "online transforms")


def _scheme(group: Fields) -> tuple[int, int]:
    weights = group.child("weights")
    name = "NVFP4" if weights.get("num_bits") == 4 else "FP8"
    weights.require("type", ("int",), f"{name} weights (it runs the INT4 and BF16 releases)")
    for key in ("input_activations", "output_activations"):
        group.require(key, (), "quantised activations")
    if not weights.values:
        return UNQUANTISED
    group.require("format", ("pack-quantized",), "formats other than pack-quantized")
    weights.require("num_bits", (4, 8), "widths other than 4 and 8 bits")
    weights.require("symmetric", (True,), "asymmetric quantisation")
    # "weight" and its alias "static" only order the calibration; the stored layout is the usual one.
    weights.require("actorder", (False, "weight", "static"), "act-order quantisation")
    weights.require("dynamic", (False,), "dynamic scales")
    weights.require("strategy", ("group",), "scales other than one per group")
    weights.require("group_size", GROUPS, "groups other than 32, 64 and 128")
    return weights.whole("num_bits", 8), weights.whole("group_size")
