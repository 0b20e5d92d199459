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


@dataclass(frozen=True)
class LayerShape:
    heads: int
    window: int | None  # None is full attention
    rope: Rope
    mlp_width: int  # of the dense MLP; 0 when the layer has experts
    experts: Experts | None = None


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


@dataclass(frozen=True)
class DrafterShape:
    body: ModelShape  # windowed layers with dense MLPs; embedding and head are the target's
    taps: tuple[int, ...]  # target layers whose outputs it reads
    block: int
    mask_token: int
