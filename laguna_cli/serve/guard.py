"""Who may use the server, and how much they may send."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request

from laguna_cli.api.failures import Failure
from laguna_cli.api.limits import MAX_BODY

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::\d+)?", re.ASCII)


@dataclass(frozen=True)
class Limits:
    body: int = MAX_BODY  # bytes
    bodies: int = 256 << 20  # bytes, of all open requests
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

    def __init__(self, loopback: bool, api_key: str | None, limits: Limits, origins: Sequence[str] = ()) -> None:
        """In `origins`, a * stands for any text."""
        self.limits = limits
        self._loopback = loopback
        self._key = api_key
        self._origins = [re.compile(".*".join(map(re.escape, each.split("*"))), re.IGNORECASE) for each in origins]
        self._requests = 0
        self._bytes = 0

    def admits_origin(self, origin: str) -> bool:
        """With a key, any page or desktop app may ask, since it gets nothing unless it has the key."""
        return self._key is not None or any(allowed.fullmatch(origin) for allowed in self._origins)

    def check_caller(self, headers: Headers) -> None:
        """A page can reach loopback directly, which shows in Origin, or by rebinding its name, which shows in Host."""
        origin = headers.get("origin")
        if origin is not None and not self.admits_origin(origin):
            fix = "If you trust it, start the server with --allow-origin and that origin, or with --api-key."
            raise Failure(403, "forbidden_origin", f"The origin {origin!r:.200} may not use this server. {fix}")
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
            body.clear()  # work that was cancelled may refer to it for a while

    @contextmanager
    def queued(self) -> Iterator[None]:
        """Taken once the body is in, so that slow senders fill no places."""
        self._check_queue()
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    def _check_queue(self) -> None:
        if self._requests >= self.limits.requests:
            raise Failure(429, "queue_full", f"{self._requests} requests are open already. Try again shortly.")

    def _check_size(self, size: int) -> None:
        if size > self.limits.body:
            raise Failure(413, "request_too_large", f"The body is over {self.limits.body:,} bytes. Shorten it.")
