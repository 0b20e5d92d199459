"""One chat: its transcript, its file, and its KV context in the engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from laguna_cli.chat.store import ChatFile
from laguna_cli.chat.stream import Stream, View
from laguna_cli.chat.transcript import Reply, Transcript, Turn
from laguna_core.errors import ContextError
from laguna_core.events import Finished, Stats
from laguna_core.settings import Sampling

if TYPE_CHECKING:
    from laguna_core.engine import Engine
    from laguna_core.load import Setup
    from laguna_core.text.codec import Prompt


def render(setup: Setup, transcript: Transcript, turns: list[Turn], after: tuple[int, ...] = ()) -> Prompt:
    """The prompt that asks for a reply to the last of `turns`."""
    return setup.codec.prompt(transcript.messages(turns), think=transcript.choices.think, after=after)


def check_fits(setup: Setup, prompt: Prompt, ways_out: str) -> None:
    try:
        setup.check_prompt(prompt.token_ids)
    except ContextError as error:
        raise ContextError(error.tokens, error.limit, f"Nothing was sent or dropped. {ways_out}") from None


class Session:
    """Every change to the transcript is saved at once: a message before its reply starts, a reply however it ends."""

    def __init__(
        self, engine: Engine, transcript: Transcript, file: ChatFile | None, warn: Callable[[str], None]
    ) -> None:
        self.setup = engine.setup
        self.transcript = transcript
        self.file = file  # None when chats are not saved
        self.saved = file is not None and file.exists()
        self.history: list[Stats] = []  # one entry for each reply since start-up
        self._engine, self._warn = engine, warn
        self._context = engine.open_context()
        self._ids: tuple[int, ...] = ()  # the latest prompt and reply, as the KV context holds them

    @property
    def sampling(self) -> Sampling:
        return self.transcript.choices.apply(self.setup.codec.defaults)

    def prompt_for(self, turns: list[Turn]) -> Prompt:
        return render(self.setup, self.transcript, turns, self._ids)

    def ask(self, message: str, view: View) -> Finished:
        turns = [*self.transcript.turns, Turn(message)]
        prompt = self._checked(turns)
        self.transcript.turns = turns
        self.save()
        return self._answer(prompt, view)

    def retry(self, view: View) -> Finished:
        """Answer the last message again. Its old reply stays until the model writes a new one."""
        *earlier, last = self.transcript.turns
        return self._answer(self._checked([*earlier, Turn(last.message)]), view)

    def undo(self) -> Turn:
        turn = self.transcript.turns.pop()
        self.save()
        return turn

    def choose(self, **changes: object) -> None:
        self.transcript.choices = dataclasses.replace(self.transcript.choices, **changes)  # type: ignore[arg-type]
        if self.transcript.turns or self.saved:
            self.save()

    def switch(self, transcript: Transcript, file: ChatFile | None) -> None:
        """Carry on with another chat. The KV context stays: the engine reuses whatever prefix still matches."""
        self.transcript, self.file = transcript, file
        self.saved = file is not None and file.exists()

    def save(self) -> None:
        """A failure is a warning: the chat goes on, and the next save writes all of it."""
        if self.file is None:
            return
        name = self.file.name
        try:
            self.file.write(self.transcript)
        except OSError as error:
            self.saved = False
            self._warn(f"This chat is not saved: {error}. Free some space or set XDG_DATA_HOME to a writable folder.")
            return
        self.saved = True
        if self.file.name != name:
            self._warn(f"Another laguna has changed the chat {name}, so this one is now saved as {self.file.name}.")

    def _checked(self, turns: list[Turn]) -> Prompt:
        prompt = self.prompt_for(turns)
        ways_out = "/undo removes the last turn, /clear starts a new chat, and --max-context sets the limit."
        check_fits(self.setup, prompt, ways_out)
        return prompt

    def _answer(self, prompt: Prompt, view: View) -> Finished:
        from laguna_core.engine import Request

        stream = Stream(self._engine, view)
        with stream:
            try:
                request = Request(prompt=prompt, sampling=self.sampling, context=self._context)
                finished = stream.run(request)
            except BaseException:
                if stream.text or stream.reasoning:
                    self._record(Reply(stream.text, stream.reasoning or None, "error"))
                raise
            self._ids = prompt.token_ids + finished.token_ids
            self.history.append(finished.stats)
            if finished.token_ids:
                self._record(Reply(finished.text, finished.reasoning, finished.finish_reason))
        return finished

    def _record(self, reply: Reply) -> None:
        self.transcript.turns[-1] = Turn(self.transcript.turns[-1].message, reply)
        self.save()
