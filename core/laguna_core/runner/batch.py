"""All that goes to the runner, and all that comes back: frozen, and without tensors."""

from dataclasses import dataclass, field

from laguna_core.kv.commands import Command, View
from laguna_core.settings import Sampling


@dataclass(frozen=True)
class Block:
    """One sequence's rows in a pass.

    A block that comes `after` one that is still running starts wherever that one's acceptance ends, which only the
    device knows. Its `tokens` then run on from the earlier anchor, and the device skips those that were passed.
    """

    view: View
    sampling: Sampling
    tokens: tuple[int, ...]  # a chunk of the prompt; or the anchor, then any drafts from the host
    drafts: int = 0  # how many DFlash may add instead
    cutoff: float = 0.0
    after: int = 0  # rows of the running block
    question: int | None = None  # see `Chunk`

    @property
    def count(self) -> int:
        return max(len(self.tokens) - self.after, 1) + self.drafts


@dataclass(frozen=True)
class Rule:
    """How one row's logits change before its draw. Masks have a bit for each token, and an empty field does nothing."""

    allowed: bytes = b""
    tokens: bytes = b""  # int32, all different
    added: bytes = b""  # float32, one for each of `tokens`
    seen: bytes = b""  # a mask of the tokens that `repetition` applies to
    repetition: float = 1.0


@dataclass(frozen=True)
class Steer:
    """What the host asks of one block's draws, or of a chunk's."""

    rules: tuple[Rule, ...] = ()  # for the leading rows; those after them follow a draft that cannot be accepted
    top: int | None = None  # asks for those rows' scores, with this many alternatives
    also: int = 0  # a token that the host may put in place of the one drawn
    following: tuple[int, ...] = ()  # in a chunk, the prompt's token after each row, to be scored
    prompt_top: int = 0


@dataclass(frozen=True)
class Score:
    """Log-probabilities in one row."""

    drawn: float
    also: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Decode:
    """One cycle of draft, verify and sample."""

    blocks: tuple[Block, ...]
    drafting: bool = False  # DFlash runs
    feeding: bool = True  # DFlash's context is written
    graphed: bool = True
    steered: bool = False  # it stops before it samples, until `Runner.draw` brings its rules


@dataclass(frozen=True)
class Prefill:
    """One chunk of one prompt."""

    block: Block
    last: bool = True  # of its prompt, so the token after it is wanted
    steer: Steer | None = None
    graphed: bool = False


@dataclass(frozen=True)
class Batch:
    """Done in this order."""

    commands: tuple[Command, ...] = ()
    decode: Decode | None = None
    prefill: tuple[Prefill, ...] = ()  # one pass; a chunk that is paged or steered comes alone


@dataclass(frozen=True)
class Verified:
    tokens: tuple[int, ...]  # the anchor and its drafts
    samples: tuple[int, ...]  # the target's token after each; -1 where its logits were not finite
    scores: tuple[Score, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Misses:
    """Of the experts or the runs of keys that cycles needed, counted only while some are off the device."""

    lookups: int = 0
    misses: int = 0
    units: int = 0  # of OFFSET_UNIT bytes, read from the host
    nanoseconds: int = 0  # that they were expected to take, by the link's and the CPU's measured rates

    def since(self, earlier: "Misses") -> "Misses":
        return Misses(
            lookups=self.lookups - earlier.lookups,
            misses=self.misses - earlier.misses,
            units=self.units - earlier.units,
            nanoseconds=self.nanoseconds - earlier.nanoseconds,
        )


@dataclass(frozen=True)
class Result:
    verified: tuple[Verified, ...] = ()  # for each block of the cycle
    next_tokens: tuple[int, ...] = ()  # after each chunk, if any of them ends its prompt or there is a cycle
    seconds: float = field(default=0.0, compare=False)
    typical: bool = field(default=False, compare=False)  # the time is that of a cycle, with no other work
    experts: Misses = field(default=Misses(), compare=False)
    runs: Misses = field(default=Misses(), compare=False)
    scores: tuple[Score, ...] = field(default=(), compare=False)  # of a steered chunk
