"""RoPE's inverse frequencies, with YaRN."""

import math

import torch
from torch import Tensor

from laguna_core.checkpoint.shapes import Rope


def frequencies(rope: Rope) -> Tensor:
    """float32 [dims / 2]. Far positions magnify a last-bit difference, so the steps follow the published order."""
    periods = rope.theta ** (torch.arange(0, rope.dims, 2, dtype=torch.float32) / rope.dims)
    yarn = rope.yarn
    if yarn is None:
        return 1.0 / periods
    # The dimensions that turn `beta_fast` and `beta_slow` times over the original context bound the blend.
    low, high = (
        rope.dims * math.log(yarn.original_positions / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dims - 1)
    kept = 1 - ((torch.arange(len(periods), dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)
    return 1.0 / (yarn.factor * periods) * (1 - kept) + 1.0 / periods * kept


def attention_factor(rope: Rope) -> float:
    return 1.0 if rope.yarn is None else rope.yarn.attention_factor
