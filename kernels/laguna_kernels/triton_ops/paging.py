"""Moving pages to and from host memory, and sketching their keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import HostPages, Sketch
from laguna_kernels.triton_ops.launch import PAGE, Launcher, await_inputs
from laguna_kernels.triton_ops.records import host_record, load_vectors


@triton.jit(do_not_specialize=["first_layer"], do_not_specialize_on_alignment=["host_table"])
def _move(
    records: tl.tensor, host_table: tl.tensor, addresses: tl.tensor, logical: tl.tensor, physical: tl.tensor,
    first_layer: int, PAGE_STRIDE: tl.constexpr, RECORD: tl.constexpr, TO_HOST: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(OVERLAP)
    head, layer = tl.program_id(1), tl.program_id(2)
    index = (layer * tl.num_programs(1) + head) * tl.num_programs(0) + tl.program_id(0)
    page = tl.load(logical + index)
    if page >= 0:
        offset = ((first_layer + layer) * tl.num_programs(1) + head) * RECORD
        pooled = records + tl.load(physical + index).to(tl.int64) * PAGE_STRIDE + offset
        on_host = host_record(records, host_table, addresses, page, offset)
        for start in tl.static_range(0, RECORD, 4096):
            word = start + tl.arange(0, 4096)
            words = tl.load((pooled if TO_HOST else on_host) + word, word < RECORD)
            tl.store((on_host if TO_HOST else pooled) + word, words, word < RECORD)


@triton.jit
def rotate(x: tl.tensor, dims: tl.tensor) -> tl.tensor:
    """Times these columns of the orthonormal Hadamard matrix, whose sign at (i, j) is the parity of i & j."""
    DIM: tl.constexpr = x.shape[1]
    parity = tl.arange(0, DIM)[:, None] & dims[None, :]
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return tl.dot(x, tl.where(parity & 1 != 0, -1.0, 1.0).to(x.dtype), input_precision="ieee") * DIM**-0.5


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["host_pages"])
def _sketch(
    records: tl.tensor, host_pages: tl.tensor, physical: tl.tensor, sketch: tl.tuple, capacity: int,
    PAGE_STRIDE: tl.constexpr, RECORD: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    means, sizes, codes = sketch
    await_inputs(OVERLAP)
    index, head, layer, heads = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    page = tl.load(physical + (layer * heads + head) * tl.num_programs(0) + index).to(tl.int64)
    keys = load_vectors(records + page * PAGE_STRIDE + (layer * heads + head) * RECORD, 0, DIM)
    keys = rotate(keys.to(means.dtype.element_ty), tl.arange(0, DIM))
    mean = tl.sum(keys, 0) / PAGE
    keys -= mean[None, :]
    size = tl.sqrt(tl.sum(keys * keys, 1) / DIM)
    levels = (keys >= -size[:, None]).to(tl.int32) + (keys >= 0).to(tl.int32) + (keys >= size[:, None]).to(tl.int32)
    packed = tl.sum(tl.reshape(levels, (PAGE, 4, DIM // 4)) << (2 * tl.arange(0, 4))[None, :, None], 1)
    item = (layer * capacity + tl.load(host_pages + index)).to(tl.int64) * heads + head
    key = item * PAGE + tl.arange(0, PAGE)
    tl.store(means + item * DIM + tl.arange(0, DIM), mean.to(means.dtype.element_ty))
    tl.store(sizes + key, size.to(sizes.dtype.element_ty))
    tl.store(codes + key[:, None] * (DIM // 4) + tl.arange(0, DIM // 4)[None, :], packed.to(tl.uint8))


class PagingOps(Launcher):
    def move_pages(
        self, records: Tensor, host: HostPages, slot: int, layer: int, logical: Tensor, physical: Tensor, to_host: bool
    ) -> None:
        words = records.view(torch.int32)
        self.launch(
            _move, tuple(reversed(logical.shape)), words, host.table[slot], host.addresses,
            logical.contiguous(), physical.contiguous(), layer, words.stride(0), words.shape[3], to_host, overlap=False,
        )  # fmt: skip

    def sketch_pages(self, records: Tensor, sketch: Sketch, host_pages: Tensor, physical: Tensor) -> None:
        self.launch(
            _sketch, tuple(reversed(physical.shape)), records, host_pages, physical.contiguous(), sketch,
            sketch.means.shape[1], records.stride(0), records.shape[3], sketch.means.shape[3],
            num_warps=8, overlap=False,
        )  # fmt: skip
