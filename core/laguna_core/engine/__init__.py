"""Requests in, events out."""

from laguna_core.engine.engine import Engine
from laguna_core.engine.request import Request
from laguna_core.kv.context import Context

__all__ = ["Context", "Engine", "Request"]
