"""Who may use the server, and how much they may send."""

import asyncio
import hmac
import ipaddress
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.datastructures import Headers
from starlette.requests import Request

from laguna_cli.api.failures import Failure

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::\d+)?", re.ASCII)


@dataclass(frozen=True)
class Limits:
    body: int = 32 << 20  # bytes, as at Anthropic
    bodies: int = 256 << 20  # bytes, of all open requests
    nesting: int = 128  # more than the deepest call that the model can make, inside a message
    requests: int = 256  # running or waiting
    patience: float = 30.0  # seconds for a client to send its headers, more of its body, or to take more of its reply
    keep_alive: float = 5.0  # seconds of silence in a stream


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


class Guard:
    """Its counts belong to the event loop's thread."""

    def __init__(self, loopback: bool, api_key: str | None, limits: Limits) -> None:
        self.limits = limits
        self._loopback, self._key = loopback, api_key
        self._requests = self._bytes = 0

    def check_caller(self, headers: Headers) -> None:
        """A page can reach loopback directly, which shows in Origin, or by rebinding its name, which shows in Host."""
        if "origin" in headers:
            raise Failure(403, "forbidden_origin", "Web pages may not use this server. Send no Origin header.")
        host = _HOST.fullmatch(headers.get("host", ""))
        if self._loopback and not (host and is_loopback(host[1] or host[2])):
            raise Failure(403, "forbidden_host", "The Host header must be localhost, 127.0.0.1 or [::1].")

    def check_key(self, headers: Headers) -> None:
        if self._key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not sum(hmac.compare_digest(each.encode("latin-1"), self._key.encode()) for each in given):
            fix = "Send the server's --api-key as a Bearer token or in x-api-key."
            raise Failure(401, "invalid_api_key", f"The API key is missing or wrong. {fix}")

    async def read(self, request: Request, body: bytearray) -> None:
        """Fills a `body` from `holding`."""
        self._check_queue()
        self._check_size(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Failure(415, "compressed_body", "The body is compressed. Send it without Content-Encoding.")
        try:
            async with asyncio.timeout(self.limits.patience) as deadline:
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    if self._bytes + len(chunk) > self.limits.bodies:
                        raise Failure(429, "queue_full", "Too many large requests are open. Try again shortly.")
                    body += chunk
                    self._bytes += len(chunk)
                    deadline.reschedule(asyncio.get_running_loop().time() + self.limits.patience)
        except TimeoutError:
            raise Failure(408, "request_timeout", "The body stopped arriving. Send the request again.") from None

    @contextmanager
    def holding(self) -> Iterator[bytearray]:
        body = bytearray()
        try:
            yield body
        finally:
            self._bytes -= len(body)

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Taken once the body is in, so that slow senders fill no places."""
        self._check_queue()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def parse(self, body: bytearray) -> dict[str, Any]:
        too_deep = Failure(
            413, "too_deeply_nested", f"The body nests more than {self.limits.nesting} deep. Flatten it."
        )
        try:
            value = json.loads(body, parse_constant=_no_constant, parse_float=_finite)
        except RecursionError:
            raise too_deep from None
        except ValueError as error:
            raise Failure(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise Failure(400, "invalid_json", "The body must be a JSON object.")
        level: list[Any] = [value]
        for _ in range(self.limits.nesting):
            inside = (each.values() if type(each) is dict else each for each in level)
            if not (level := [item for items in inside for item in items if type(item) in (dict, list)]):
                return value
        raise too_deep

    def _check_queue(self) -> None:
        if self._requests >= self.limits.requests:
            raise Failure(429, "queue_full", f"{self._requests} requests are open already. Try again shortly.")

    def _check_size(self, size: int) -> None:
        if size > self.limits.body:
            raise Failure(413, "request_too_large", f"The body is over {self.limits.body:,} bytes. Shorten it.")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _finite(text: str) -> float:
    return value if math.isfinite(value := float(text)) else _no_constant(text[:20])
