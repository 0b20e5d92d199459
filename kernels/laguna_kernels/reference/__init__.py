"""Every op in plain torch: the specification of the Triton kernels, and the CPU path."""

import torch

from laguna_kernels.reference.attention import AttentionOps
from laguna_kernels.reference.chain import ChainOps
from laguna_kernels.reference.dense import DenseOps
from laguna_kernels.reference.expert_cache import ExpertCacheOps
from laguna_kernels.reference.sampling import SamplingOps


class ReferenceOps(DenseOps, AttentionOps, SamplingOps, ChainOps, ExpertCacheOps):
    uses_workers = False  # torch reads an expert wherever it is

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
