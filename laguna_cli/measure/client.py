"""Streams chat completions from a server, and notes when their tokens arrive."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

import msgspec

from laguna_core.errors import EngineError, UsageError

PATIENCE = 600  # seconds of silence: a long prompt on a CPU takes minutes
# Laguna's own sampling, spelled out because servers' defaults differ. It also walks over a random model's vocabulary.
_FIELDS = {
    "temperature": 1.0,
    "top_k": 20,
    "top_p": 1.0,
    "min_p": 0.0,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}

Message = dict[str, str]


class NotReadyError(EngineError):
    """Nothing listens, or the server says that it is still loading."""


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class Reply:
    message: Message
    prompt_tokens: int
    tokens: int
    first_s: float  # from sending the request to the first text
    rest_s: float  # from there to the last text


@dataclass(frozen=True)
class Address:
    url: str  # with or without /v1
    api_key: str | None = None

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not all("!" <= letter <= "~" for letter in self.url):
            raise UsageError(f"{self.url!r:.80} is not a server's address. Give one such as http://127.0.0.1:8000.")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise UsageError("--api-key has a character that HTTP cannot carry. Copy the key again.")


class Client:
    """One connection, kept open between requests as an agent's is. It belongs to one thread at a time."""

    def __init__(self, address: Address) -> None:
        parts = urlsplit(address.url)
        assert parts.hostname is not None
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._url = address.url
        self._connection = kind(parts.hostname, parts.port or kind.default_port, timeout=PATIENCE)
        self._root = parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if address.api_key:
            self._headers["Authorization"] = f"Bearer {address.api_key}"

    def close(self) -> None:
        self._connection.close()

    def listens(self) -> bool:
        try:
            self._connection.connect()
        except OSError:
            return False
        finally:
            self.close()
        return True

    def only_model(self) -> str:
        with self._asking("GET", "/models") as response:
            names = [model.id for model in msgspec.json.decode(response.read(), type=_Models).data]
        if len(names) != 1:
            raise UsageError(f"{self._url} lists {len(names)} models: {', '.join(names):.300}. Choose one with --name.")
        return names[0]

    def complete(self, model: str, messages: list[Message], tokens: int) -> Reply:
        body = msgspec.json.encode({"model": model, "messages": messages, "max_tokens": tokens, **_FIELDS})
        message = {"role": "assistant", "content": ""}
        arrivals = []
        usage = None
        began = time.perf_counter()
        with self._asking("POST", "/chat/completions", body) as response:
            for chunk in self._chunks(response):
                usage = chunk.usage or usage
                if chunk.choices and _extend(message, chunk.choices[0].delta):
                    arrivals.append(time.perf_counter())
        if usage is None or not arrivals:
            lacks = "token counts (usage)" if usage is None else "text"
            raise EngineError(f"{self._url} sent a reply with no {lacks}, which cannot be timed. See its log.")
        return Reply(
            message=message,
            prompt_tokens=usage.prompt_tokens,
            tokens=usage.completion_tokens,
            first_s=arrivals[0] - began,
            rest_s=arrivals[-1] - arrivals[0],
        )

    def _chunks(self, response: HTTPResponse) -> Iterator[_Chunk]:
        for line in response:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() != b"[DONE]":
                chunk = msgspec.json.decode(value, type=_Chunk)
                if chunk.error is not None:
                    raise EngineError(f"{self._url} failed in the middle of a reply: {chunk.error!s:.500}")
                yield chunk

    @contextmanager
    def _asking(self, method: str, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        try:
            response = self._send(method, path, body)
            if response.status != HTTPStatus.OK:
                kind = NotReadyError if response.status == HTTPStatus.SERVICE_UNAVAILABLE else EngineError
                said = response.read(500).decode(errors="replace")
                self.close()
                raise kind(f"{self._url} answered {response.status} to {self._root}{path}: {said}")
            yield response
            response.read()  # frees the connection for the next request
        except ConnectionRefusedError:
            self.close()
            raise NotReadyError(f"Nothing listens at {self._url}. Start the server, or correct the address.") from None
        except (OSError, HTTPException) as error:
            raise EngineError(f"The connection to {self._url} failed: {error}. See the server's log.") from None
        except msgspec.DecodeError as error:
            raise EngineError(f"{self._url} does not answer as OpenAI's API does: {error}.") from None

    def _send(self, method: str, path: str, body: bytes | None) -> HTTPResponse:
        was_open = self._connection.sock is not None
        try:
            self._connection.request(method, self._root + path, body, self._headers)
            return self._connection.getresponse()
        except ConnectionError:
            if not was_open:
                raise
        self.close()  # a server may close a connection between two requests
        return self._send(method, path, body)


def _extend(message: Message, delta: _Delta) -> bool:
    """Whether the delta had any text."""
    reasoning = delta.reasoning_content or delta.reasoning
    if reasoning:
        message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
    message["content"] += delta.content or ""
    return bool(reasoning or delta.content)
