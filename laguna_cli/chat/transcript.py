"""A chat's turns and choices, and their versioned JSON form."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from laguna_cli.options import SamplingChoices
from laguna_core.errors import UsageError

FORMAT = "laguna-chat"
VERSION = 1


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


@dataclass
class Transcript:
    model: str  # a value for --model
    choices: SamplingChoices = field(default_factory=SamplingChoices)
    turns: list[Turn] = field(default_factory=list)
    stop_loops: bool = True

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

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, data: bytes) -> "Transcript":
        """Raises ValueError with the reason when `data` is not a chat that this version can read."""
        try:
            saved = json.loads(data)
            if not isinstance(saved, dict) or saved.get("format") != FORMAT:
                raise ValueError("it is not a laguna chat")
            if saved["version"] != VERSION:
                raise ValueError(f"its format is version {saved['version']!r:.20} and this laguna reads {VERSION}")
            choices = SamplingChoices(**{**saved["choices"], "stop": tuple(saved["choices"]["stop"])})
            _typed(choices.system, str | None)
            _typed(choices.think, bool | None)
            turns = [_turn(turn) for turn in _typed(saved["turns"], list)]
            return cls(_typed(saved["model"], str), choices, turns, _typed(saved.get("stop_loops", True), bool))
        except KeyError as error:
            raise ValueError(f"the field {error} is missing") from None
        except (TypeError, UsageError, RecursionError) as error:
            raise ValueError(str(error).rstrip(".")) from None


def _turn(saved: dict[str, Any]) -> Turn:
    message, reply, files = _typed(saved["message"], str), saved["reply"], _typed(saved.get("files", ""), str)
    if reply is None:
        return Turn(message, None, files)
    text, reasoning = _typed(reply["text"], str), _typed(reply["reasoning"], str | None)
    return Turn(message, Reply(text, reasoning, _typed(reply["finish_reason"], str)), files)


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"the value {value!r:.40} has the wrong type")
    return value
