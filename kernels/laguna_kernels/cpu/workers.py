"""Starts and stops the threads of `workers.c`, and tells them how each layer's experts are laid out."""

import ctypes
import time
import weakref
from collections.abc import Sequence

from torch import Tensor

from laguna_kernels.cpu.build import library, usable_paths
from laguna_kernels.layout import ANSWERED, ASKED, LAYER, OFFSET_UNIT, ROWS, Mailbox, Mlp, Weight

PATIENCE = 30.0  # seconds that `compute` waits


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Matrix(ctypes.Structure):
    _fields_ = [
        *_fields(ctypes.c_int32, "kind bits group words depth grid_size grid_bits inputs outputs scale_bytes"),
        *_fields(ctypes.c_int64, "data_stride scale_stride"),
        *_fields(ctypes.c_uint64, "data scales"),
    ]


class _Layer(ctypes.Structure):
    _fields_ = [("gate_up", _Matrix), ("down", _Matrix), ("units", ctypes.c_int64)]


class _Setup(ctypes.Structure):
    _fields_ = [
        *_fields(ctypes.c_uint64, "header homes shares inputs outputs pieces staging cost layers origin"),
        *_fields(ctypes.c_int32, "most_rows choices hidden width threads"),
    ]


def _matrix(weight: Weight) -> _Matrix:
    assert weight.grid is not None and weight.scales is not None
    return _Matrix(
        kind=weight.format.kernel,
        bits=weight.format.bits,
        group=weight.format.group,
        words=weight.data.shape[-1],
        depth=weight.depth,
        grid_size=weight.grid.size,
        grid_bits=weight.grid.bits,
        inputs=weight.inputs,
        outputs=weight.outputs,
        scale_bytes=weight.scales.itemsize,
        data_stride=weight.data[0, 0].nbytes,
        scale_stride=weight.scales[0, 0].nbytes,
        data=weight.data.data_ptr(),
        scales=weight.scales.data_ptr(),
    )


def _layer(experts: Mlp) -> _Layer:
    """No request ever names a layer whose sums are not exact."""
    if not experts.exact:
        return _Layer()
    size = sum(tensor[0].nbytes for tensor in experts.tensors)
    return _Layer(_matrix(experts.gate_up), _matrix(experts.down), size // OFFSET_UNIT)


class Workers:
    """The threads run until `stop`, or until this object is collected.

    An expert's weights lie its offset after those of `layers`, and a staged piece lies its offset after `origin`.
    """

    def __init__(
        self, mailbox: Mailbox, layers: Sequence[Mlp], origin: int, threads: int, path: str | None = None
    ) -> None:
        self.path = path or usable_paths()[0]
        self._mailbox = mailbox
        self._library = library(self.path)
        described = (_Layer * len(layers))(*map(_layer, layers))
        most_rows, hidden = mailbox.inputs.shape
        shared = ("header", "homes", "shares", "inputs", "outputs", "pieces", "staging", "cost")
        setup = _Setup(
            **{name: getattr(mailbox, name).data_ptr() for name in shared},
            layers=ctypes.addressof(described),
            origin=origin,
            most_rows=most_rows,
            choices=len(mailbox.homes) // most_rows,
            hidden=hidden,
            width=max(each.down.inputs for each in layers),
            threads=threads,
        )
        self._handle = self._library.workers_start(ctypes.byref(setup))
        if self._handle is None:
            raise OSError(f"the system would not start {threads} threads")
        self.stop = weakref.finalize(self, _stop, self._library, self._handle, mailbox, described)

    def wake(self) -> None:
        """Says that requests are about to come, which saves the first of them a wait."""
        if self.stop.alive:
            self._library.workers_wake(self._handle)

    def compute(self, layer: int, x: Tensor, homes: Tensor, shares: Tensor) -> Tensor:
        """Makes a request from the host, in a mailbox that no GPU uses. It is for tests and measurements.

        `x` is bfloat16 [rows, hidden] on its grid, and the others are [choices, rows]. Gives [choices, rows, hidden].
        """
        mailbox = self._mailbox
        mailbox.inputs[: len(x)].view(x.dtype).copy_(x)
        mailbox.homes[: homes.numel()] = homes.flatten()
        mailbox.shares[: shares.numel()] = shares.flatten()
        header = mailbox.header.numpy()
        header[LAYER] = layer
        header[ROWS] = len(x)
        header[ASKED] += 1
        self.wake()
        deadline = time.monotonic() + PATIENCE
        while header[ANSWERED] != header[ASKED]:
            if time.monotonic() > deadline:
                raise TimeoutError("The CPU's workers did not answer.")
            time.sleep(0)
        return mailbox.outputs[: homes.numel()].view(x.dtype).unflatten(0, homes.shape).clone()


def _stop(built: ctypes.CDLL, handle: int, *in_use: object) -> None:
    """`in_use` is the memory that the threads read until they have ended."""
    built.workers_stop(handle)
