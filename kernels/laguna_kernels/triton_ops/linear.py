"""Dense matrix products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laguna_kernels.layout import Mlp, Weight
from laguna_kernels.matrix import Matrix
from laguna_kernels.triton_ops import packing, tiles
from laguna_kernels.triton_ops.launch import Launcher, await_inputs, cdiv
from laguna_kernels.triton_ops.product import Tiling, finish, form, product
from laguna_kernels.triton_ops.rounded import Rounded, round_inputs, rounded_product

ROW_TILE_GROUP = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows", "units", "count"])
def _linear(
    x: tl.tensor, rounded: Rounded, data: tl.tensor, scales: tl.tensor, out: tl.tensor,
    rows: int, inputs: int, outputs: int, units: int, count: int,
    FORM: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that run together share a weight tile and a few row tiles, which keeps both in L2.
    tile, split = tl.program_id(1), tl.program_id(2)
    row_tile = tl.program_id(0)
    if TILE.prefill:
        row_tile, split = row_tile + split * ROW_TILE_GROUP, 0
    await_inputs(OVERLAP)
    if row_tile * TILE.rows >= rows:
        return
    row = row_tile * TILE.rows + tl.arange(0, TILE.rows)
    real = row < rows
    if rounded is None:
        total = product(x + row * inputs, real, data, scales, tile, split * count, count, units, FORM, TILE)
    else:
        total = rounded_product(rounded, row * inputs, real, data, scales, tile, units, FORM, TILE)
    finish(total, out + (split * rows + row) * outputs, real, tile, outputs, TILE.gated)


class LinearOps(Launcher):
    def pack(self, matrix: Matrix) -> Weight:
        return packing.pack(matrix.map(lambda tensor: tensor.to(self.device)), self.dtype)

    def pack_gated(self, gate: Matrix, up: Matrix) -> Weight:
        gate, up = (matrix.map(lambda tensor: tensor.to(self.device)) for matrix in (gate, up))
        return packing.pack(packing.interleave(gate, up), self.dtype)

    def linear(self, x: Tensor, weight: Weight, prefill: bool, precise: bool = False) -> Tensor:
        return self._multiply(x, weight, prefill, self.dtype if prefill and not precise else torch.float32, gated=False)

    def mlp(self, x: Tensor, mlp: Mlp, prefill: bool) -> Tensor:
        return self.linear(self._multiply(x, mlp.gate_up, prefill, self.dtype, gated=True)[0], mlp.down, prefill)

    def _multiply(self, x: Tensor, weight: Weight, prefill: bool, dtype: torch.dtype, gated: bool) -> Tensor:
        rows, units = x.shape[0], weight.data.shape[-3]
        tile = tiles.linear_tile(self.card, weight, rows, prefill, gated)
        outputs = weight.outputs // 2 if gated else weight.outputs
        padded = cdiv(outputs, 16) * 16  # aligned rows get wide stores
        out = self.empty(tile.splits, rows, padded, dtype=dtype)
        row_tiles, output_tiles = cdiv(rows, tile.rows), cdiv(weight.outputs, tile.outputs)
        grid = (row_tiles, output_tiles, tile.splits)
        if prefill:
            grid = (min(row_tiles, ROW_TILE_GROUP.value), output_tiles, cdiv(row_tiles, ROW_TILE_GROUP.value))
        rounded = round_inputs(self, x, weight.input_group) if prefill and weight.input_group else None
        self.launch(
            _linear, grid,
            x, rounded, weight.data, weight.scales, out, rows, weight.inputs, padded, units, units // tile.splits,
            form(weight), Tiling(tile.outputs, tile.rows, tile.stages, gated, prefill, self.card.native),
            num_warps=tile.warps, maxnreg=tile.registers, overlap=not prefill,
        )  # fmt: skip
        return out if padded == outputs else out[..., :outputs]
