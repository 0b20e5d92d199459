"""Requests in, events out. `Request` and `Context` import no torch, so that a server's clients start quickly."""

from typing import TYPE_CHECKING, Any

from laguna_core.engine.request import Request
from laguna_core.kv.context import Context

if TYPE_CHECKING:
    from laguna_core.engine.engine import Engine

__all__ = ["Context", "Engine", "Request"]


def __getattr__(name: str) -> Any:
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from laguna_core.engine.engine import Engine

    return Engine
