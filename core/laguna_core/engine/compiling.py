"""Holds back a request that has a constraint until its grammar has been compiled, while the others go on."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property

from laguna_core.engine.guide import Compiled, Grammars
from laguna_core.engine.output import Output
from laguna_core.settings import Constraint
from laguna_core.text.codec import Codec

IDLE_WAIT = 0.02  # seconds that a step with nothing else to do waits for a grammar


class Compiling:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._held: dict[Future[Compiled], list[Output]] = {}

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._codec)

    def hold(self, output: Output, constraint: Constraint) -> None:
        self._held.setdefault(self._grammars.compile(constraint), []).append(output)

    def release(self, open_requests: int) -> list[Output]:
        """Those whose grammar has been compiled. One that has ended has a grammar that could not be."""
        self._forget_ended()
        if not self._held:
            return []
        idle = sum(map(len, self._held.values())) >= open_requests
        done = wait(self._held, IDLE_WAIT if idle else 0, FIRST_COMPLETED).done
        released = []
        for compiled in [each for each in self._held if each in done]:
            for output in self._held.pop(compiled):
                output.follow(compiled)
                released.append(output)
        return released

    def _forget_ended(self) -> None:
        """A grammar that nobody waits for any more is not compiled, unless that has begun."""
        for compiled, outputs in list(self._held.items()):
            outputs[:] = [output for output in outputs if output.reason is None]
            if not outputs:
                compiled.cancel()
                del self._held[compiled]
