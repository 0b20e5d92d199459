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

    def dimension_that_turns(times: float) -> float:
        """Over the original context."""
        return rope.dims * math.log(yarn.original_positions / (times * 2 * math.pi)) / (2 * math.log(rope.theta))

    low = dimension_that_turns(yarn.beta_fast)
    high = dimension_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rope.dims - 1)
    ramp = (torch.arange(len(periods), dtype=torch.float32) - low) / (high - low or 1e-3)
    kept = 1 - ramp.clamp(0, 1)
    return 1.0 / (yarn.factor * periods) * (1 - kept) + 1.0 / periods * kept


def attention_factor(rope: Rope) -> float:
    return 1.0 if rope.yarn is None else rope.yarn.attention_factor
