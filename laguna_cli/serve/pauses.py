"""Keeps work that would pause every stream out of the replies' way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heap_frozen() -> Iterator[None]:
    """Hides what is loaded by now from the garbage collector, whose full pass over it takes a tenth of a second."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
