"""A safetensors file of byte blocks, each with a CRC-32, streamed so that only a few are in memory at once.

safetensors' own writer needs every tensor in memory, which for a long context is gigabytes.
"""

import json
import os
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from laguna_core.atomic import replacing
from laguna_core.platform.ahead import ahead

_IN_FLIGHT = 4  # blocks; writing and zlib both release the GIL
_LONGEST_HEADER = 16 << 20
_CHECKSUMS = "checksums"  # the first tensor: the header's, then each block's in the order of the file
_WORD = 8  # bytes of the header's length, and of each checksum


def write_blocks(path: Path, metadata: dict[str, str], sizes: dict[str, int], blocks: Iterable[Tensor]) -> None:
    """Replaces `path` atomically with a file that only its owner can read. `blocks` follow the order of `sizes`.

    Nothing is flushed to the disk: after a power cut the checksums tell whether it all arrived.
    """
    end = _WORD * (len(sizes) + 1)
    table = {_CHECKSUMS: {"dtype": "I64", "shape": [len(sizes) + 1], "data_offsets": [0, end]}}
    starts = []
    for name, size in sizes.items():
        table[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        starts.append(end)
        end += size
    header = json.dumps({"__metadata__": metadata, **table}).encode()
    header += b" " * (-len(header) % _WORD)
    body = _WORD + len(header)

    with replacing(path, private=True, durable=False) as file:
        writes = (
            partial(_write_at, file.fileno(), _bytes_of(block), body + start)
            for block, start in zip(blocks, starts, strict=True)
        )
        checksums = [zlib.crc32(header), *ahead(writes, _IN_FLIGHT)]
        file.write(_word(len(header)) + header + b"".join(map(_word, checksums)))


class BlockReader:
    """Raises ValueError with the reason when the file is damaged. Several threads may read at once."""

    def __init__(self, file: BinaryIO) -> None:
        length = _read_word(file)
        header = file.read(min(length, _LONGEST_HEADER))
        if not header or _read_word(file) != zlib.crc32(header):
            raise ValueError("its header fails its checksum")
        table = json.loads(header)
        self.metadata: dict[str, str] = table.pop("__metadata__")
        del table[_CHECKSUMS]
        self._checksums = {name: _read_word(file) for name in table}
        self._spans = {name: [_WORD + length + at for at in entry["data_offsets"]] for name, entry in table.items()}
        self._descriptor = file.fileno()
        if os.fstat(self._descriptor).st_size != max(end for _, end in self._spans.values()):
            raise ValueError("it has the wrong length")

    def size(self, name: str) -> int:
        start, end = self._spans[name]
        return end - start

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._spans if name.startswith(prefix)]

    def read(self, name: str) -> Tensor:
        """The block as uint8."""
        start, end = self._spans[name]
        block = torch.empty(end - start, dtype=torch.uint8)
        data = block.numpy().data
        done = 0
        while done < len(data):
            count = os.preadv(self._descriptor, [data[done:]], start + done)
            if not count:
                raise ValueError(f"{name} is cut short")
            done += count
        if zlib.crc32(data) != self._checksums[name]:
            raise ValueError(f"{name} fails its checksum")
        return block

    def integers(self, name: str) -> Tensor:
        """The block as int32."""
        block = self.read(name)
        return block.view(torch.int32) if len(block) else block.int()


def _word(value: int) -> bytes:
    return value.to_bytes(_WORD, "little")


def _read_word(file: BinaryIO) -> int:
    return int.from_bytes(file.read(_WORD), "little")


def _bytes_of(block: Tensor) -> memoryview:
    return block.contiguous().numpy().reshape(-1).view("uint8").data


def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
    """Gives the data's checksum."""
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
    return zlib.crc32(data)
