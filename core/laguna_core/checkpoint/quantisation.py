"""Reads compressed-tensors' `quantization_config`: which modules are packed, and how."""

import re

from laguna_core.checkpoint.fields import Count, Object, Section
from laguna_kernels.formats import GROUPS

UNQUANTISED = (16, 0)
_OTHER_FORMATS = "formats other than pack-quantized"


class _Config(Section, kw_only=True):
    ONLY = {
        "quant_method": (("compressed-tensors",), "quantisation other than compressed-tensors"),
        "format": (("pack-quantized", "mixed-precision", "dense"), _OTHER_FORMATS),
    }
    quant_method: str
    ignore: list[str] = []
    config_groups: dict[str, Object] = {}
    sparsity_config: Object = {}
    transform_config: Object = {}


class _Sparsity(Section):
    ONLY = {"format": (("dense",), "sparse weights")}


class _Transforms(Section, kw_only=True):
    """The whole of `transform_config`, one of its groups, or one step of a group."""

    # Transforms of a weight's input or output are already in the stored weights; the others run with the model.
    ONLY = {"location": (("weight_input", "weight_output"), "online transforms")}
    config_groups: dict[str, Object] = {}
    apply: list[Object] = []

    def check(self) -> None:
        for name, group in self.config_groups.items():
            _Transforms.parse(group, f"{self.path}config_groups.{name}.").check()
        for index, step in enumerate(self.apply):
            _Transforms.parse(step, f"{self.path}apply.{index}.").need("location")


class _Group(Section, kw_only=True):
    ONLY = {
        "format": (("pack-quantized", "dense"), _OTHER_FORMATS),
        **dict.fromkeys(("input_activations", "output_activations"), ((), "quantised activations")),
    }
    targets: list[str] = []
    weights: Object = {}


class _Weights(Section, kw_only=True):
    ONLY = {
        "type": (("int",), "NVFP4 or FP8 weights (it runs the INT4 and BF16 releases)"),
        "num_bits": ((4, 8), "widths other than 4 and 8 bits"),
        "symmetric": ((True,), "asymmetric quantisation"),
        # "weight" and its alias "static" only order the calibration; the stored layout is the usual one.
        "actorder": ((False, "weight", "static"), "act-order quantisation"),
        "dynamic": ((False,), "dynamic scales"),
        "strategy": (("group",), "scales other than one per group"),
        "group_size": (GROUPS, "groups other than 32, 64 and 128"),
    }
    group_size: Count
    num_bits: Count = 8


class Quantisation:
    """Refuses every form but symmetric, grouped, weight-only 4-bit and 8-bit integers."""

    def __init__(self, values: Object) -> None:
        raw = Section.parse(values, "quantization_config.")
        for key in ("quant_algo", "format", "quant_method"):
            if name := re.search("NVFP4|MXFP4|FP8|GGUF", str(values.get(key)).upper()):
                raw.unsupported(key, f"{name[0]} weights (it runs the INT4 and BF16 releases)")
        self._config = config = _Config.parse(values or {"quant_method": "compressed-tensors"}, raw.path)
        _Transforms.parse(config.transform_config, f"{config.path}transform_config.").check()
        _Sparsity.parse(config.sparsity_config, f"{config.path}sparsity_config.")
        self._ignored = _Modules(config, "ignore")
        self._schemes: list[tuple[_Modules, tuple[int, int]]] = []
        for label, entry in config.config_groups.items():
            group = _Group.parse(entry, f"{config.path}config_groups.{label}.")
            weights = _Weights.parse(group.weights, f"{group.path}weights.") if group.weights else None
            scheme = (weights.num_bits, weights.group_size) if weights else UNQUANTISED
            self._schemes.append((_Modules(group, "targets"), scheme))

    def of(self, module: str) -> tuple[int, int]:
        """Bits and group of a linear module. The most specific target wins, as in compressed-tensors."""
        matches = [(modules.rank(module), scheme) for modules, scheme in self._schemes]
        rank, scheme = max(matches, key=lambda match: match[0], default=(0, UNQUANTISED))
        return scheme if rank and not self._ignored.rank(module) else UNQUANTISED

    def require_plain(self, module: str) -> None:
        spellings = {module, module.replace(".shared_expert.", ".shared_experts.")}
        if all(self.of(name) != UNQUANTISED for name in spellings):
            self._config.unsupported("config_groups", f"quantised weights outside the routed experts ({module})")


class _Modules:
    """A list of module names, `re:` patterns and class names."""

    def __init__(self, section: Section, key: str) -> None:
        self._names = set(section.given.get(key, ()))
        try:
            self._patterns = [re.compile(name[3:]) for name in self._names if name.startswith("re:")]
        except re.error as error:
            section.invalid(key, f"a list of names and valid patterns ({error})")

    def rank(self, module: str) -> int:
        if module in self._names:
            return 3
        return 2 if any(pattern.match(module) for pattern in self._patterns) else int("Linear" in self._names)
