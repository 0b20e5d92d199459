"""Measures a card's memory and its link to the host, with buffers that fit beside other programs."""

import torch
from torch import Tensor

from laguna_core.platform.device import best_seconds, memory_of

MIB = 2**20
MOST_BUFFER, LEAST_BUFFER = 512 * MIB, 128 * MIB  # two smaller ones would measure the L2 cache
LINK_BUFFER = 16 * MIB


def memory_bandwidth(card: torch.device) -> float | None:
    """Bytes read and written per second in a copy. None when too little memory is free to measure it."""
    size = min(MOST_BUFFER, memory_of(card)[0] // 3 // MIB * MIB)
    if size < LEAST_BUFFER:
        return None
    source = torch.empty(size, dtype=torch.uint8, device=card).random_()
    return 2 * _copy_rate(torch.empty_like(source), source, card)


def link_bandwidth(card: torch.device) -> tuple[float, float]:
    """Bytes per second from pinned memory to the card, and back."""
    host = torch.ones(LINK_BUFFER, dtype=torch.uint8, pin_memory=True)
    device = torch.empty(LINK_BUFFER, dtype=torch.uint8, device=card)
    return _copy_rate(device, host, card), _copy_rate(host, device, card)


def _copy_rate(target: Tensor, source: Tensor, card: torch.device) -> float:
    return source.nbytes / best_seconds(lambda: target.copy_(source, non_blocking=True), card, calls=20, rounds=8)
