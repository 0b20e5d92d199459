"""A decode cycle that has been launched."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from laguna_core.runner.batch import Score, Verified
from laguna_core.runner.buffers import Buffers

Wait = Callable[[], object]  # returns once the device has got to a certain point
Scores = Callable[[], list[Score]]  # to be called once the device has computed them


@dataclass(frozen=True)
class Message:
    """Tokens that the device writes to the host."""

    buffers: Buffers
    turn: int
    wait: Wait

    def read(self, sequences: int) -> tuple[Verified, ...]:
        self.wait()
        return self.buffers.read(self.turn, sequences)


@dataclass(eq=False)
class Cycle:
    """A steered one is launched in two parts, and has no `answer` between them."""

    buffers: Buffers
    turn: int
    sequences: int
    shown: Message | None = None  # a steered cycle's drafts
    answer: Message | None = None
    scores: list[Scores] = field(default_factory=list)  # for each block of a steered cycle

    @property
    def awaits_rules(self) -> bool:
        return self.answer is None

    def drafts(self) -> list[tuple[int, ...]]:
        """Each block's. It waits for the drafter, but not for the verify pass."""
        assert self.shown is not None
        return [block.tokens[1:] for block in self.shown.read(self.sequences)]

    def end(self, wait: Wait) -> None:
        """All of it has been launched, and `wait` waits for that."""
        self.buffers.waits.append(wait)
        self.answer = Message(self.buffers, self.turn, wait)

    def verified(self) -> tuple[Verified, ...]:
        """Waits for its tokens."""
        assert self.answer is not None, "a steered cycle has been drawn"
        blocks = self.answer.read(self.sequences)
        if not self.scores:
            return blocks
        return tuple(replace(block, scores=tuple(scores())) for block, scores in zip(blocks, self.scores, strict=True))
