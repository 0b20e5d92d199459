"""Reads compressed-tensors' `quantization_config`: which modules are packed, and how."""

import re

from laguna_core.checkpoint.fields import Count, Object, Section
from laguna_kernels.block_formats import NVFP4
from laguna_kernels.formats import GROUPS, PLAIN, Integer, WeightFormat

_NVFP4 = "nvfp4-pack-quantized"
_OTHER_FORMATS = f"formats other than pack-quantized and {_NVFP4}"
_RELEASES = "it runs the INT4, NVFP4 and BF16 releases"


class _Config(Section, kw_only=True):
    ONLY = {
        "quant_method": (("compressed-tensors",), "quantisation other than compressed-tensors"),
        "format": (("pack-quantized", _NVFP4, "mixed-precision", "dense"), _OTHER_FORMATS),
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
        "format": (("pack-quantized", _NVFP4, "dense"), _OTHER_FORMATS),
        "output_activations": ((), "quantised activations"),
    }
    targets: list[str] = []
    weights: Object = {}

    def weight_format(self) -> WeightFormat:
        path = f"{self.path}weights."
        if self.weights.get("type") == "float":  # its activations stay unquantised, which is only more precise
            _Floats.parse(self.weights, path).need("num_bits", "strategy", "group_size")
            return NVFP4
        if "input_activations" in self.given:
            self.unsupported("input_activations", "quantised activations")
        if not self.weights:
            return PLAIN
        weights = _Integers.parse(self.weights, path)
        return Integer(weights.num_bits, weights.group_size)


_ANY_WEIGHTS = {
    "symmetric": ((True,), "asymmetric quantisation"),
    # "weight" and its alias "static" only order the calibration; the stored layout is the usual one.
    "actorder": ((False, "weight", "static"), "act-order quantisation"),
    "dynamic": ((False,), "dynamic scales"),
}


class _Floats(Section, kw_only=True):
    ONLY = {
        "num_bits": ((4,), f"FP8 weights ({_RELEASES})"),
        **_ANY_WEIGHTS,
        "strategy": (("tensor_group",), "4-bit floats other than NVFP4"),
        "group_size": ((NVFP4.group,), "4-bit floats other than NVFP4"),
    }


class _Integers(Section, kw_only=True):
    ONLY = {
        "type": (("int",), "weights other than integers and floats"),
        "num_bits": ((4, 8), "widths other than 4 and 8 bits"),
        **_ANY_WEIGHTS,
        "strategy": (("group",), "scales other than one per group"),
        "group_size": (GROUPS, "groups other than 32, 64 and 128"),
    }
    group_size: Count
    num_bits: Count = 8


class Quantisation:
    """Refuses every form but NVFP4 and symmetric, grouped, weight-only 4-bit and 8-bit integers."""

    def __init__(self, values: Object) -> None:
        raw = Section.parse(values, "quantization_config.")
        if "NVFP4" in str(values.get("quant_algo")).upper():
            raw.unsupported("quant_algo", "NVFP4 weights in ModelOpt's layout (it reads compressed-tensors')")
        for key in ("quant_algo", "format", "quant_method"):
            if name := re.search("MXFP4|FP8|GGUF", str(values.get(key)).upper()):
                raw.unsupported(key, f"{name[0]} weights ({_RELEASES})")
        self._config = config = _Config.parse(values or {"quant_method": "compressed-tensors"}, raw.path)
        _Transforms.parse(config.transform_config, f"{config.path}transform_config.").check()
        _Sparsity.parse(config.sparsity_config, f"{config.path}sparsity_config.")
        self._ignored = _Modules(config, "ignore")
        self._schemes: list[tuple[_Modules, WeightFormat]] = []
        for label, entry in config.config_groups.items():
            group = _Group.parse(entry, f"{config.path}config_groups.{label}.")
            self._schemes.append((_Modules(group, "targets"), group.weight_format()))

    def of(self, module: str) -> WeightFormat:
        """The format of a linear module. The most specific target wins, as in compressed-tensors."""
        matches = [(modules.rank(module), scheme) for modules, scheme in self._schemes]
        rank, scheme = max(matches, key=lambda match: match[0], default=(0, PLAIN))
        return scheme if rank and not self._ignored.rank(module) else PLAIN

    def of_dense(self, module: str) -> WeightFormat:
        """The format of a module that is no routed expert."""
        spellings = {module, module.replace(".shared_expert.", ".shared_experts.")}
        formats = set(map(self.of, spellings))
        if NVFP4 in formats and not any(map(self._ignored.rank, spellings)):
            return NVFP4
        if PLAIN not in formats:
            self._config.unsupported("config_groups", f"integer weights outside the routed experts ({module})")
        return PLAIN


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
