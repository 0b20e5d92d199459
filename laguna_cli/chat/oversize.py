"""Refuses a text that no plan could hold, before the seconds and the memory that importing torch takes."""

from laguna_core.checkpoint import cache
from laguna_core.checkpoint.download import locate
from laguna_core.checkpoint.local import read_codec, read_shape
from laguna_core.errors import ContextError, LagunaError
from laguna_core.settings import Settings

_SUSPECT = 2**20  # characters; a shorter text is not worth loading the tokenizer twice


def check(settings: Settings, text: str) -> None:
    """Raises only ContextError. Whatever else is wrong, or not yet downloaded, is left to the full start-up."""
    if len(text) < _SUSPECT:
        return
    try:
        location = locate(_largest_model(settings))
        if folder := cache.metadata_folder(location.repo) if location.repo else location.folder:
            read_codec(folder).encode(text, limit=settings.max_context or read_shape(folder).max_positions)
    except ContextError:
        raise
    except LagunaError:
        return


def _largest_model(settings: Settings) -> str:
    from laguna_core.platform.vendor import may_have_gpu

    if settings.model != "auto":
        return settings.model
    return "xs" if may_have_gpu(settings.device) else "smol"
