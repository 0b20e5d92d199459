"""Page moves, key sketches and page scores in plain torch."""

import torch
from torch import Tensor

from laguna_kernels.layout import HostPages, Sketch
from laguna_kernels.reference.attention import decode_records

SHIFTS = (0, 2, 4, 6)
PAGE_TILE = 256  # bounds the score matrix of a long context


def _hadamard(dim: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < dim:
        matrix = torch.cat((torch.cat((matrix, matrix), 1), torch.cat((matrix, -matrix), 1)))
    return matrix * dim**-0.5


class PagingOps:
    device: torch.device

    def move_pages(
        self, records: Tensor, host: HostPages, slot: int, layer: int, logical: Tensor, physical: Tensor, to_host: bool
    ) -> None:
        for page in logical[logical >= 0].unique().tolist():
            layers, heads, index = torch.where(logical == page)
            pooled = (physical[layers, heads, index], layers + layer, heads)
            host_page, on_host = host.records[int(host.table[slot, page])], (layers.cpu() + layer, heads.cpu())
            if to_host:
                host_page[on_host] = records[pooled].cpu()
            else:
                records[pooled] = host_page[on_host].to(self.device)

    def sketch_pages(self, records: Tensor, sketch: Sketch, host_pages: Tensor, physical: Tensor) -> None:
        dim = sketch.means.shape[-1]
        heads = torch.arange(physical.shape[1], device=self.device)
        for layer, pages in enumerate(physical):
            keys = decode_records(records[pages.T, layer, heads], dim)[:, :, 0].float()
            keys = keys @ _hadamard(dim, self.device)  # [pages, kv heads, PAGE, dim]
            means = keys.mean(2)
            keys = keys - means[:, :, None]
            sizes = keys.square().mean(3, keepdim=True).sqrt()
            codes = sum((keys >= edge * sizes).int() for edge in (-1, 0, 1))
            assert isinstance(codes, Tensor)
            packed = (codes.unflatten(3, (4, -1)) << torch.tensor(SHIFTS, device=self.device)[:, None]).sum(3)
            sketch.means[layer, host_pages] = means.to(sketch.means.dtype)
            sketch.sizes[layer, host_pages] = sizes[..., 0].to(sketch.sizes.dtype)
            sketch.codes[layer, host_pages] = packed.to(torch.uint8)

    def page_mass(self, queries: Tensor, sketch: Sketch, layer: int, host_pages: Tensor) -> Tensor:
        kv_heads, dim = sketch.means.shape[-2:]
        rotated = queries.float() @ _hadamard(dim, self.device) * dim**-0.5
        grouped = rotated.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
        mass = []
        for tile in host_pages.split(PAGE_TILE):
            codes = torch.cat([sketch.codes[layer, tile] >> shift & 3 for shift in SHIFTS], -1)
            keys = (codes.float() - 1.5) * sketch.sizes[layer, tile, ..., None] + sketch.means[layer, tile, :, None]
            mass.append(torch.einsum("hqd,phkd->hqpk", grouped, keys).logsumexp(3))
        return torch.cat(mass, 2)

    def top_shares(self, mass: Tensor) -> Tensor:
        later = torch.nn.functional.pad(mass[..., 1:].log_softmax(2).amax(1), (1, 0), value=-torch.inf)
        return torch.stack((mass.log_softmax(2).amax(1), later))
