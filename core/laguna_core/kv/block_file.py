"""A safetensors file of byte blocks, each with a CRC-32, streamed so that only a few are in memory at once.

safetensors' own writer needs every tensor in memory, which for a long context is gigabytes.
"""

import glob
import json
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from laguna_core.platform.ahead import ahead

_IN_FLIGHT = 4  # blocks; reading, writing and zlib all release the GIL
_LONGEST_HEADER = 16 << 20
_CHECKSUMS = "checksums"  # the first tensor: the header's, then each block's in the order of the file


def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
    return zlib.crc32(data)


def _buffers(size: int) -> Iterator[Tensor]:
    """One for each block in flight, in turn. Fresh ones would pile up in the allocator."""
    return cycle(torch.empty(_IN_FLIGHT, size, dtype=torch.uint8))


def _joined(parts: Sequence[Tensor], buffer: Tensor) -> memoryview:
    end = 0
    for part in parts:
        if part.nbytes:
            buffer[end : end + part.nbytes] = part.flatten().view(torch.uint8)
        end += part.nbytes
    return buffer[:end].numpy().data


def write_blocks(
    path: Path, metadata: dict[str, str], sizes: dict[str, int], blocks: Iterable[Sequence[Tensor]]
) -> None:
    """Replaces `path` atomically with a file that only its owner can read.

    `blocks` follow the order of `sizes`, each as the tensors whose bytes make it up.

    Nothing is flushed to the disk: after a power cut the checksums tell whether it all arrived.
    """
    end = 8 * (len(sizes) + 1)
    table = {_CHECKSUMS: {"dtype": "I64", "shape": [len(sizes) + 1], "data_offsets": [0, end]}}
    starts = []
    for name, size in sizes.items():
        table[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        starts.append(end)
        end += size
    header = json.dumps({"__metadata__": metadata, **table}).encode()
    header += b" " * (-len(header) % 8)
    for leftover in path.parent.glob(f"{glob.escape(path.name)}.*.tmp"):  # of a process that was killed
        leftover.unlink(missing_ok=True)
    descriptor, temporary = tempfile.mkstemp(".tmp", f"{path.name}.", path.parent)  # mode 0600
    try:
        views = map(_joined, blocks, _buffers(max(sizes.values())))
        pairs = zip(views, starts, strict=True)
        writes = (partial(_write_at, descriptor, view, 8 + len(header) + start) for view, start in pairs)
        sums = b"".join(each.to_bytes(8, "little") for each in (zlib.crc32(header), *ahead(writes, _IN_FLIGHT)))
        _write_at(descriptor, memoryview(len(header).to_bytes(8, "little") + header + sums), 0)
        os.replace(temporary, path)
    finally:
        os.close(descriptor)
        Path(temporary).unlink(missing_ok=True)


class BlockReader:
    """Raises ValueError with the reason when the file is damaged."""

    def __init__(self, file: BinaryIO) -> None:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _LONGEST_HEADER))
        if not header or file.read(8) != zlib.crc32(header).to_bytes(8, "little"):
            raise ValueError("its header fails its checksum")
        table = json.loads(header)
        self.metadata: dict[str, str] = table.pop("__metadata__")
        del table[_CHECKSUMS]
        self._sums = {name: int.from_bytes(file.read(8), "little") for name in table}
        self._spans = {name: [8 + length + at for at in entry["data_offsets"]] for name, entry in table.items()}
        self._descriptor = file.fileno()
        if os.fstat(self._descriptor).st_size != max(end for _, end in self._spans.values()):
            raise ValueError("it has the wrong length")

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._spans if name.startswith(prefix)]

    def read(self, name: str, into: Tensor | None = None) -> Tensor:
        """The block as uint8."""
        start, end = self._spans[name]
        block = torch.empty(end - start, dtype=torch.uint8) if into is None else into[: end - start]
        data, done = block.numpy().data, 0
        while done < len(data) and (count := os.preadv(self._descriptor, [data[done:]], start + done)):
            done += count
        if done < len(data) or zlib.crc32(data) != self._sums[name]:
            raise ValueError(f"{name} fails its checksum")
        return block

    def stream(self, names: list[str]) -> Iterator[Tensor]:
        """Each block is overwritten once the next is asked for."""
        largest = max(self._spans[name][1] - self._spans[name][0] for name in names)
        buffers = _buffers(largest)
        return ahead((partial(self.read, name, next(buffers)) for name in names), _IN_FLIGHT)
