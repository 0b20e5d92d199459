"""The ops as Triton kernels: the GPU path. None of them waits for the GPU."""

import torch
from torch import Tensor

from laguna_kernels.layout import Cache, Queries, Rows
from laguna_kernels.triton_ops.chain import ChainOps
from laguna_kernels.triton_ops.chunk_attention import attend_chunk
from laguna_kernels.triton_ops.expert_cache import ExpertCacheOps
from laguna_kernels.triton_ops.experts import ExpertOps
from laguna_kernels.triton_ops.linear import LinearOps
from laguna_kernels.triton_ops.norm import NormOps
from laguna_kernels.triton_ops.paging import PagingOps
from laguna_kernels.triton_ops.rope import RopeOps
from laguna_kernels.triton_ops.sampling import SamplingOps
from laguna_kernels.triton_ops.scoring import ScoringOps
from laguna_kernels.triton_ops.step_attention import attend_step


class TritonOps(LinearOps, ExpertOps, NormOps, RopeOps, SamplingOps, PagingOps, ScoringOps, ChainOps, ExpertCacheOps):
    @property
    def uses_workers(self) -> bool:
        return self.dtype == torch.bfloat16

    def attend(self, queries: Queries, cache: Cache, rows: Rows) -> Tensor:
        if not rows.prefill:
            return attend_step(self, queries, cache, rows)
        return attend_chunk(self, queries, cache, rows)
