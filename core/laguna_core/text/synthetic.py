"""A tokenizer, template and generation config in Laguna's style, for checkpoints with random weights."""

import functools
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from laguna_core.text.codec import Codec
from laguna_core.text.vocabulary import BYTE_LETTERS, byte_level_spec

_EOS = "〈|EOS|〉"
_SPECIAL = {2: _EOS, 9: "〈|PAD|〉", 12: "〈|MASK|〉"}
_TAGS = {18: "<think>", 19: "</think>", 23: "<assistant>", 24: "</assistant>", 25: "<tool_call>", 26: "</tool_call>"}
_UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]  # UTF-8 never holds the other 13

_TEMPLATE = """\
{{- bos_token -}}
{%- if tools -%}
  {{- "<system>Tools:\\n" ~ tools | map("tojson") | join("\\n") ~ "</system>\\n" -}}
{%- endif -%}
{%- for turn in messages -%}
  {%- if turn.role == "assistant" -%}
    {{- "<assistant>" ~ ("<think>" ~ turn.reasoning | default("") if enable_thinking else "") ~ "</think>" -}}
    {{- turn.content -}}
    {%- for call in turn.tool_calls | default([]) | map(attribute="function") -%}
      {{- "<tool_call>" ~ call.name -}}
      {%- for key, value in call.arguments | items -%}
        <arg_key>{{ key }}</arg_key><arg_value>{{ value if value is string else value | tojson }}</arg_value>
      {%- endfor -%}
      {{- "</tool_call>" -}}
    {%- endfor -%}
    {{- "</assistant>\\n" -}}
  {%- else -%}
    {%- set tag = "tool_response" if turn.role == "tool" else turn.role -%}
    {{- "<" ~ tag ~ ">" ~ turn.content ~ "</" ~ tag ~ ">\\n" -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- "<assistant>" ~ ("<think>" if enable_thinking else "</think>") -}}
{%- endif -%}
"""

_GENERATION = {
    "bos_token_id": 2,
    "eos_token_id": [2, 24],
    "pad_token_id": 9,
    "do_sample": True,
    "temperature": 1.0,
    "top_k": 20,
    "top_p": 1.0,
    "max_new_tokens": 32768,
    "default_chat_template_kwargs": {"enable_thinking": True},
}


def _words() -> Iterator[str]:
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
    for length in itertools.count(1):
        for word in itertools.product(syllables, repeat=length):
            yield BYTE_LETTERS[ord(" ")] + "".join(word)


def _tokenizer(vocab_size: int) -> dict[str, Any]:
    """tokenizer.json. Text encodes to one token a byte. The ids left over decode to made-up words."""
    controls = _SPECIAL | _TAGS
    smallest = len(controls) + len(_UTF8_BYTES)
    if vocab_size < smallest:
        raise ValueError(f"A synthetic tokenizer needs at least {smallest} ids; got {vocab_size}.")
    pieces = itertools.chain((BYTE_LETTERS[byte] for byte in _UTF8_BYTES), _words())
    vocab = {controls.get(token) or next(pieces): token for token in range(vocab_size)}
    return byte_level_spec(vocab, {token: (text, token in _SPECIAL) for token, text in controls.items()}, _EOS)


def write_text_files(folder: Path, vocab_size: int) -> None:
    """Write every file of a checkpoint that `Codec.load` needs."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": _EOS, "eos_token": _EOS}
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(vocab_size), ensure_ascii=False), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(names, indent=2), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(_TEMPLATE, encoding="utf-8")
    (folder / "generation_config.json").write_text(json.dumps(_GENERATION, indent=2), encoding="utf-8")


@functools.lru_cache(maxsize=4)
def synthetic_codec(vocab_size: int) -> Codec:
    """The codec of a synthetic checkpoint, with no checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        write_text_files(Path(folder), vocab_size)
        return Codec.load(Path(folder))
