"""CUDA graphs: capture a pass over fixed buffers once, then replay it."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """All graphs share one memory pool, which is safe because they run one at a time and keep no result in it."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()  # the old one ends with its last graph

    def run(self, key: Hashable, work: Callable[[], object]) -> None:
        """`work` must make no host sync, and must launch the same kernels whenever it has this key."""
        if key in self._graphs:
            self._graphs[key].replay()
            return
        work()  # for real, which also loads any kernel that is new
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the allocator cannot give back idle blocks during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs[key] = graph
