"""A chat's turns and choices, and their versioned JSON form."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from laguna_cli.options import SamplingChoices
from laguna_core.errors import UsageError

FORMAT = "laguna-chat"
VERSION = 1
_SUMMARY = "Summary of our conversation so far:\n{}\n\n"


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str | None
    finish_reason: str  # the engine's, or "error"


@dataclass(frozen=True)
class Turn:
    message: str
    reply: Reply | None = None  # None until the model has written something
    files: str = ""  # the text of the files that were read; the model sees it ahead of the message


@dataclass(frozen=True)
class Summary:
    """What the model sees in place of the chat's first `turns` turns."""

    turns: int
    text: str


@dataclass
class Transcript:
    model: str  # a value for --model
    choices: SamplingChoices = field(default_factory=SamplingChoices)
    turns: list[Turn] = field(default_factory=list)
    stop_loops: bool = True
    one_shot: bool = False  # it has never been held at the prompt
    summaries: list[Summary] = field(default_factory=list)  # one for each /compact; the last takes in the others

    @property
    def summarised(self) -> int:
        """How many turns the model sees only as a summary."""
        return self.summaries[-1].turns if self.summaries else 0

    def visible(self, turns: list[Turn]) -> list[Turn]:
        """`turns` as the model sees them: a summary goes ahead of the first turn that it leaves out."""
        if not self.summaries:
            return turns
        first, *rest = turns[self.summarised :]
        return [dataclasses.replace(first, files=_SUMMARY.format(self.summaries[-1].text) + first.files), *rest]

    def messages(self, turns: list[Turn]) -> list[dict[str, Any]]:
        """`turns` under this chat's system prompt. Reasoning stays in, or the model stops reasoning in later turns."""
        system = self.choices.system
        messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
        for turn in turns:
            messages.append({"role": "user", "content": turn.files + turn.message})
            if turn.reply is not None:
                reasoning = {} if turn.reply.reasoning is None else {"reasoning": turn.reply.reasoning}
                messages.append({"role": "assistant", "content": turn.reply.text, **reasoning})
        return messages

    def files(self) -> list[str]:
        """The attachments that the model still sees."""
        return [turn.files for turn in self.turns[self.summarised :]]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, data: bytes) -> "Transcript":
        """Raises ValueError with the reason when `data` is not a chat that this version can read."""
        try:
            saved = json.loads(data)
            if not isinstance(saved, dict) or saved.get("format") != FORMAT:
                raise ValueError("it is not a laguna chat")
            if saved.get("version") != VERSION:
                raise ValueError(f"its format is version {saved.get('version')!r:.20} and this laguna reads {VERSION}")
            if "turns" not in saved:
                raise ValueError("the field `turns` is missing")
            transcript = msgspec.convert(saved, cls)
        except (msgspec.ValidationError, UsageError, RecursionError) as error:
            raise ValueError(str(error).rstrip(".")) from None
        if not all(0 < summary.turns <= len(transcript.turns) for summary in transcript.summaries):
            raise ValueError("a summary covers turns that the chat does not have")
        return transcript
