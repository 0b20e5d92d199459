"""The messages between a server and its user's other commands."""

import msgspec

from laguna_core.events import Event, Finished, Generated, Prefilled
from laguna_core.settings import Sampling
from laguna_core.text.codec import Prompt


class Submit(msgspec.Struct, tag=True):
    number: int
    command: str
    prompt: Prompt
    sampling: Sampling
    reuse_replies: bool


class Cancel(msgspec.Struct, tag=True):
    number: int


class News(msgspec.Struct, omit_defaults=True):
    """At most one event. With `fault`, the server takes no more requests."""

    number: int
    prefilled: Prefilled | None = None
    generated: Generated | None = None
    finished: Finished | None = None
    fault: str | None = None

    @classmethod
    def of(cls, number: int, event: Event, fault: str | None) -> "News":
        if isinstance(event, Finished):
            return cls(number, finished=event, fault=fault)
        return cls(number, generated=event) if isinstance(event, Generated) else cls(number, prefilled=event)


ORDERS = msgspec.json.Decoder(Submit | Cancel)
NEWS = msgspec.json.Decoder(News)
