"""CUDA and XPU graphs: capture a pass over fixed buffers once, then replay it."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch

from laguna_core.platform.device import api


class Graphs:
    """All graphs share one memory pool, which is safe because they run one at a time and keep no result in it."""

    def __init__(self, kind: str = "cuda") -> None:
        self.workspace = 0  # bytes of the idle block that other passes need whole, and a capture must not give back
        self._kind = kind
        self._api = api(kind)
        self._new = self._api.XPUGraph if kind == "xpu" else self._api.CUDAGraph
        self._options = {} if kind == "xpu" else {"capture_error_mode": "thread_local"}
        self._graphs: dict[Hashable, Any] = {}
        self._pool = self._api.graph_pool_handle()
        self._stream = self._api.Stream()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()
        self._pool = self._api.graph_pool_handle()  # the old one ends with its last graph

    def run(self, key: Hashable, work: Callable[[], object]) -> None:
        """`work` must make no host sync, and must launch the same kernels whenever it has this key."""
        self.prepare(key, work)
        self._graphs[key].replay()

    def prepare(self, key: Hashable, work: Callable[[], object]) -> None:
        """Captures it for a later `run`. The device does none of the work."""
        if key not in self._graphs:
            self._graphs[key] = self._capture(work)

    def _capture(self, work: Callable[[], object]) -> Any:
        self._api.synchronize()
        self._release_idle()  # the allocator cannot do that during a capture
        graph = self._new()
        with self._api.stream(self._stream):
            graph.capture_begin(self._pool, **self._options)
            try:
                work()
            finally:
                graph.capture_end()
        return graph

    def _release_idle(self) -> None:
        held = []
        with suppress(torch.OutOfMemoryError):  # then part of the block is in use, which keeps it too
            held.append(torch.empty(self.workspace, dtype=torch.uint8, device=self._kind))
        self._api.empty_cache()
