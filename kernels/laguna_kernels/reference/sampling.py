"""Sampling in plain torch: the Gumbel-max trick, with noise that is a hash of seed, position and token."""

import math

import torch
from torch import Tensor

from laguna_kernels.layout import (
    COUNT,
    CUTOFF,
    DRAFTING,
    MIN_P,
    MOST_DRAFT_TOP_K,
    SEED_HIGH,
    SEED_LOW,
    START,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    Rows,
)

WORD = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64."""
    x = x & WORD
    x = (x ^ (x >> 16)) * 0x85EBCA6B & WORD
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & WORD
    return x ^ (x >> 16)


def _noise(control: Tensor, position: int, tokens: Tensor) -> Tensor:
    low, high = control[SEED_LOW].long(), control[SEED_HIGH].long()
    first = _mix(low + _mix(torch.tensor(position + 0x3C6EF372, device=tokens.device)))
    second = _mix(high + _mix(first + position))
    uniform = (_mix(_mix(tokens ^ first) + second).double() + 0.5) * 2.0**-32
    return -(-(-uniform).log1p()).log().float()


def _draw(logits: Tensor, control: Tensor, position: int) -> Tensor:
    floats = control.view(torch.float32).tolist()
    if floats[TEMPERATURE] == 0:
        return logits.argmax()
    top_k, floor = int(control[TOP_K]), logits.min()
    scaled = (logits - logits.max()) / floats[TEMPERATURE]
    if 0 < top_k < len(logits):
        floor = logits.topk(top_k).values[-1]
    if floats[TOP_P] < 1:
        ranked = logits[logits >= floor].sort(descending=True).values
        mass = ((ranked - ranked[0]) / floats[TEMPERATURE]).double().exp().cumsum(0)
        floor = ranked[(mass < floats[TOP_P] * mass[-1]).sum()]
    least = math.log(floats[MIN_P]) if floats[MIN_P] else -math.inf
    (tokens,) = torch.where((logits >= floor) & (scaled >= least))
    return tokens[(scaled[tokens] + _noise(control, position, tokens)).argmax()]


class SamplingOps:
    def sample(self, logits: Tensor, rows: Rows, out: Tensor) -> None:
        for sequence, control in enumerate(rows.control):
            for offset in range(int(control[COUNT])):
                row = sequence * rows.width + offset
                finite = bool(logits[row].isfinite().all())
                out[row] = _draw(logits[row], control, int(control[START]) + offset) if finite else -1

    def propose(self, logits: Tensor, rows: Rows, tokens: Tensor) -> None:
        for sequence, control in enumerate(rows.control):
            if control[DRAFTING] and control[COUNT] > 1:
                drafts = slice(sequence * rows.width + 1, sequence * rows.width + int(control[COUNT]))
                tokens[drafts] = logits[drafts].argmax(1)
                first = logits[drafts.start]
                if 0 < control[TOP_K] <= MOST_DRAFT_TOP_K and first.isfinite().all():
                    tokens[drafts.start] = _draw(first, control, int(control[START]))
                confidence = logits[drafts].softmax(1).amax(1).nan_to_num(0).cumprod(0)
                control[COUNT] = 1 + (confidence >= control.view(torch.float32)[CUTOFF]).sum()
