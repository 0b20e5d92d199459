"""Notices when a reply has fallen into an exact loop."""

SPANS = (1024, 2048, 4096, 8192, 16384)
LEAST_REPEATS = 6
CHECK_EVERY = 64


class LoopWatch:
    """A loop is a last span of tokens that is one piece repeated, six times or more, with no token out of place.

    A table or a listing in which anything changes from row to row is never one. The verdict depends on the tokens
    alone, and both the memory and the work for a token are bounded, however long the reply.
    """

    def __init__(self) -> None:
        self._recent = ""  # a character for each token, so that the search runs in C
        self._new: list[int] = []

    def push(self, token: int) -> bool:
        """Whether the reply is in a loop, now that it has this token."""
        self._new.append(token)
        if len(self._new) < CHECK_EVERY:
            return False
        self._recent = (self._recent + "".join(map(chr, self._new)))[-SPANS[-1] :]
        self._new.clear()
        return any(_repeats(self._recent[-span:]) for span in SPANS if span <= len(self._recent))


def _repeats(span: str) -> bool:
    # If the span has a short period, the first place where its front recurs is a period too (Fine and Wilf).
    period = span.find(span[: len(span) - len(span) // LEAST_REPEATS], 1)
    return period > 0 and span[period:] == span[:-period]
