"""Page moves, key sketches and page scores in plain torch."""

import torch
from torch import Tensor

from laguna_kernels.layout import Archive, Sketch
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
        self, records: Tensor, archive: Archive, lane: int, layer: int, pages: Tensor, frames: Tensor, to_host: bool
    ) -> None:
        for page in pages[pages >= 0].unique().tolist():
            layers, heads, index = torch.where(pages == page)
            pooled = (frames[layers, heads, index], layers + layer, heads)
            entry, archived = archive.entries[int(archive.pages[lane, page])], (layers.cpu() + layer, heads.cpu())
            if to_host:
                entry[archived] = records[pooled].cpu()
            else:
                records[pooled] = entry[archived].to(self.device)

    def sketch_pages(self, records: Tensor, sketch: Sketch, entries: Tensor, frames: Tensor) -> None:
        dim = sketch.means.shape[-1]
        heads = torch.arange(frames.shape[1], device=self.device)
        for layer, layer_frames in enumerate(frames):
            keys = decode_records(records[layer_frames.T, layer, heads], dim)[:, :, 0].float()
            keys = keys @ _hadamard(dim, self.device)  # [pages, kv heads, PAGE, dim]
            means = keys.mean(2)
            keys = keys - means[:, :, None]
            sizes = keys.square().mean(3, keepdim=True).sqrt()
            codes = sum((keys >= edge * sizes).int() for edge in (-1, 0, 1))
            assert isinstance(codes, Tensor)
            packed = (codes.unflatten(3, (4, -1)) << torch.tensor(SHIFTS, device=self.device)[:, None]).sum(3)
            sketch.means[layer, entries] = means.to(sketch.means.dtype)
            sketch.sizes[layer, entries] = sizes[..., 0].to(sketch.sizes.dtype)
            sketch.codes[layer, entries] = packed.to(torch.uint8)

    def page_mass(self, queries: Tensor, sketch: Sketch, layer: int, entries: Tensor) -> Tensor:
        kv_heads, dim = sketch.means.shape[-2:]
        rotated = queries.float() @ _hadamard(dim, self.device) * dim**-0.5
        grouped = rotated.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
        mass = []
        for tile in entries.split(PAGE_TILE):
            codes = torch.cat([sketch.codes[layer, tile] >> shift & 3 for shift in SHIFTS], -1)
            keys = (codes.float() - 1.5) * sketch.sizes[layer, tile, ..., None] + sketch.means[layer, tile, :, None]
            mass.append(torch.einsum("hqd,phkd->hqpk", grouped, keys).logsumexp(3))
        return torch.cat(mass, 2)

    def top_shares(self, mass: Tensor) -> Tensor:
        later = torch.nn.functional.pad(mass[..., 1:].log_softmax(2).amax(1), (1, 0), value=-torch.inf)
        return torch.stack((mass.log_softmax(2).amax(1), later))
