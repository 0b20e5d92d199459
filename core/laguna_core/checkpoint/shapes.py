"""The shapes of a target and of a drafter, as plain data. Imports no torch."""

from dataclasses import dataclass

from laguna_kernels.formats import PLAIN, WeightFormat


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    attention_factor: float
    truncate: bool = True


@dataclass(frozen=True)
class Rope:
    theta: float
    dims: int  # the leading dimensions of a head that rotate
    yarn: Yarn | None = None


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    shared_width: int
    scale: float  # multiplies the weighted sum of the routed experts
    format: WeightFormat = PLAIN  # of the routed experts, as stored
    down_format: WeightFormat | None = None  # where it is not that of gate and up

    def format_of(self, projection: str) -> WeightFormat:
        return (projection == "down_proj" and self.down_format) or self.format


@dataclass(frozen=True)
class LayerShape:
    heads: int
    window: int | None  # None is full attention
    rope: Rope
    mlp_width: int  # of the dense MLP; 0 when the layer has experts
    experts: Experts | None = None
    formats: tuple[tuple[str, WeightFormat], ...] = ()  # of the other modules that are stored quantised

    def format_of(self, module: str) -> WeightFormat:
        return dict(self.formats).get(module, PLAIN)


@dataclass(frozen=True)
class ModelShape:
    vocab: int
    hidden: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerShape, ...]
    norm_eps: float
    max_positions: int
    gated: bool  # Laguna's per-head output gate and QK norm; Llama has neither
    tied: bool  # the head is the embedding
    head_format: WeightFormat = PLAIN
    keeps_precision: bool = False  # only --weights may requantise it

    def format_of(self, module: str) -> WeightFormat:
        """Of the head or a layer's module, by its full name."""
        if module == "lm_head":
            return self.head_format
        index, name = module.partition("layers.")[2].split(".", 1)
        return self.layers[int(index)].format_of(name)


@dataclass(frozen=True)
class DrafterShape:
    body: ModelShape  # windowed layers with dense MLPs; embedding and head are the target's
    taps: tuple[int, ...]  # target layers whose outputs it reads
    block: int
    mask_token: int
