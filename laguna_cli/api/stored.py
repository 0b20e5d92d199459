"""The latest responses, which a later request may name by `previous_response_id` or `item_reference`."""

import hashlib
import json
import threading
from dataclasses import replace
from functools import partial

import msgspec

from laguna_cli.api.exchange import Asked, Json, checked, salt_of
from laguna_cli.api.failures import Failure
from laguna_cli.api.limits import COMPACT, MAX_BODY, MAX_MESSAGES, at_most, parse_body
from laguna_cli.api.responses_input import input_items, read_responses
from laguna_cli.api.saved_cache import SavedCache

BUDGET = 64 << 20  # bytes
_OVERHEAD = 300  # bytes for an entry, besides its value
_KEY_BYTES = 16
_FORGOTTEN = (
    "The server keeps only recent responses, under the cache_salt that they were made with, and none that had "
    "store set to false. Send the whole history in input, with store set to false."
)


class _Body(msgspec.Struct):
    input: str | list[Json] = []
    previous_response_id: str | None = None
    store: bool | None = None


class StoredResponses:
    """An item is kept once, as JSON, under a digest of it. The id of an item or a response gives a run of digests.

    Every digest covers the request's salt. The methods may be called from any thread.
    """

    def __init__(self, budget: int = BUDGET) -> None:
        self._entries: SavedCache[bytes] = SavedCache(budget, getsizeof=_size)
        self._lock = threading.Lock()

    def read(self, body: Json) -> Asked:
        """The request with its history spelled out. Unless it says otherwise, its response will be kept."""
        given = checked(body, _Body)
        salt = salt_of(body)
        items = input_items(given.input)
        earlier = []
        if given.previous_response_id is not None:
            earlier = self._recall(salt, "previous_response", given.previous_response_id)
        spelled = earlier.copy()
        for item in items:
            spelled += self._spell(salt, item)
            at_most(len(spelled), MAX_MESSAGES, "input items", COMPACT)
        if earlier or any(map(_is_reference, items)):
            body = body | _parse(spelled)
        asked = replace(read_responses(body), previous=given.previous_response_id)
        if given.store is False:
            return asked
        history = [(_key(salt, each), each) for each in spelled]
        return replace(asked, keep=partial(self._keep, salt, history))

    def dump(self) -> list[tuple[bytes, bytes]]:
        with self._lock:
            return self._entries.dump()

    def load(self, entries: list[tuple[bytes, bytes]]) -> None:
        with self._lock:
            self._entries.load(entries)

    def _spell(self, salt: str, item: Json) -> list[bytes]:
        if _is_reference(item):
            return self._recall(salt, "item", str(item.get("id")))
        return [_encode(item)]

    def _recall(self, salt: str, kind: str, identifier: str) -> list[bytes]:
        try:
            with self._lock:
                keys = self._entries[_id_key(salt, identifier)]
                return [self._entries[keys[at : at + _KEY_BYTES]] for at in range(0, len(keys), _KEY_BYTES)]
        except KeyError:
            message = f"The {kind.replace('_', ' ')} with id {identifier!r:.80} was not found. {_FORGOTTEN}"
            raise Failure(400, f"{kind}_not_found", message) from None

    def _keep(self, salt: str, history: list[tuple[bytes, bytes]], response: Json) -> None:
        items = history.copy()
        names = []
        for item in response["output"]:
            spelled = _encode(item)
            key = _key(salt, spelled)
            items.append((key, spelled))
            names.append((_id_key(salt, item["id"]), key))
        whole = b"".join(key for key, _ in items)
        names.append((_id_key(salt, response["id"]), whole))
        self.load(items + names)


def _is_reference(item: Json) -> bool:
    """Its type is optional."""
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _parse(items: list[bytes]) -> Json:
    """Under the limits of a body that had them all, since a few references can stand for a great deal."""
    at_most(sum(map(len, items)), MAX_BODY, "bytes of history", COMPACT)
    return parse_body(b'{"input":[%s]}' % b",".join(items))


def _encode(item: Json) -> bytes:
    return json.dumps(item, separators=(",", ":")).encode()


def _id_key(salt: str, identifier: str) -> bytes:
    """Never an item's key: an id is quoted, and an item is in braces."""
    return _key(salt, json.dumps(identifier).encode())


def _key(salt: str, data: bytes) -> bytes:
    digest = hashlib.blake2b(salt.encode(), digest_size=_KEY_BYTES)
    digest.update(data)
    return digest.digest()


def _size(value: bytes) -> int:
    return _OVERHEAD + len(value)
