"""Reads a model that is on disk, as a folder of safetensors or as GGUF. Only `open_target` imports torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from laguna_core.checkpoint.config import read_model
from laguna_core.checkpoint.download import fetch_template
from laguna_core.checkpoint.gguf.files import is_gguf
from laguna_core.checkpoint.gguf.header import read_header
from laguna_core.checkpoint.gguf.layout import read_layout
from laguna_core.checkpoint.pins import PINS, pins_like
from laguna_core.checkpoint.shapes import ModelShape
from laguna_core.errors import ModelError

if TYPE_CHECKING:
    import torch

    from laguna_core.checkpoint.gguf.reader import GgufCheckpoint
    from laguna_core.checkpoint.reader import Checkpoint
    from laguna_core.text.codec import Codec

_GGUF_FIELDS = "gguf.fields"
_TEMPLATE_KEY = "tokenizer.chat_template"


def read_shape(model: Path) -> ModelShape:
    return read_layout(model).shape if is_gguf(model) else read_model(model)


def open_target(model: Path, shape: ModelShape, bound_for: torch.device | None = None) -> Checkpoint | GgufCheckpoint:
    from laguna_core.checkpoint.gguf.reader import GgufCheckpoint
    from laguna_core.checkpoint.reader import open_model
    from laguna_core.checkpoint.shards import CPU

    return GgufCheckpoint(model, bound_for or CPU) if is_gguf(model) else open_model(model, shape, bound_for or CPU)


def read_codec(model: Path) -> Codec:
    """Of a model, or of a folder that holds its `text_files`."""
    from laguna_core.text.codec import Codec
    from laguna_core.text.gguf import codec_from

    if is_gguf(model):
        return codec_from(_gguf_fields(model))
    if (model / _GGUF_FIELDS).exists():
        return codec_from(json.loads((model / _GGUF_FIELDS).read_bytes()))
    return Codec.load(model)


def text_files(model: Path) -> dict[str, bytes]:
    """All that `read_codec` needs, for another machine."""
    if is_gguf(model):
        return {_GGUF_FIELDS: json.dumps(_gguf_fields(model)).encode()}
    files = (path for path in model.iterdir() if path.suffix in (".json", ".jinja") and path.is_file())
    return {path.name: path.read_bytes() for path in files}


def _gguf_fields(model: Path) -> dict[str, Any]:
    """Ollama's converter leaves Laguna's chat template out, so such a file gets that of the pin with its shape."""
    from laguna_core.text.template import is_stub

    fields = read_header(model).fields
    own = fields.get(_TEMPLATE_KEY)
    has_template = isinstance(own, str) and own and not is_stub(own)
    if has_template or fields.get("general.architecture") != "laguna":
        return fields
    names = pins_like(read_shape(model))
    if not names:
        return fields
    try:
        return fields | {_TEMPLATE_KEY: fetch_template(PINS[names[0]].target)}
    except ModelError as error:
        raise ModelError(f"{model} has no chat template, so it needs that of {names[0]}. {error}") from error
