"""The tools as the model is told of them. One class gives a tool's schema and checks a call's arguments."""

import re
from typing import Annotated, Any

import msgspec

from laguna_cli.chat.transcript import Call, Step
from laguna_core.errors import UsageError
from laguna_core.events import Finished

COMMAND_SECONDS = 300
_UNREADABLE = "Error: That call could not be read, so it was not run. Write it again, with every tag closed."
_Number = Annotated[int, msgspec.Meta(ge=1, le=10**9)]


class Tool(msgspec.Struct, forbid_unknown_fields=True):
    pass


class ListFiles(Tool):
    """List the files in a folder and below it, without hidden, ignored and key files."""

    path: str = "."
    start: _Number = 1


class Search(Tool):
    """Find the lines that match a Python regular expression, in a file or below a folder."""

    pattern: str
    path: str = "."
    start: _Number = 1


class ReadFile(Tool):
    """Read a text file from line `start`: all of it, or `count` lines."""

    path: str
    start: _Number = 1
    count: _Number | None = None


class EditFile(Tool):
    """Replace old_text, which must occur exactly once, in a file that you have read."""

    path: str
    old_text: str
    new_text: str


class WriteFile(Tool):
    """Create a file, or replace all of one that you have read."""

    path: str
    content: str


class RunCommand(Tool):
    """Run a bash command in the folder, with no input and for five minutes at most."""

    command: str


READING: dict[str, type[Tool]] = {"list_files": ListFiles, "search": Search, "read_file": ReadFile}
ALL: dict[str, type[Tool]] = READING | {"edit_file": EditFile, "write_file": WriteFile, "run_command": RunCommand}


def declarations(tools: dict[str, type[Tool]]) -> list[dict[str, Any]]:
    """In OpenAI's form."""
    declared = []
    for name, tool in tools.items():
        fields = msgspec.structs.fields(tool)
        properties = {field.name: {"type": "string" if field.type is str else "integer"} for field in fields}
        required = [field.name for field in fields if field.required]
        parameters = {"type": "object", "properties": properties, "required": required}
        function = {"name": name, "description": tool.__doc__, "parameters": parameters}
        declared.append({"type": "function", "function": function})
    return declared


def step_of(finished: Finished, tools: dict[str, type[Tool]]) -> Step | None:
    """None if the reply is an answer. The engine leaves a malformed call in the text."""
    calls = tuple(Call(call.name, call.arguments) for call in finished.tool_calls)
    begins_a_call = re.search(rf"(?<!`)<tool_call>\s*({'|'.join(tools)})\b", finished.text)
    malformed = begins_a_call is not None and finished.finish_reason in ("stop", "tool_calls")
    if not calls and not malformed:
        return None
    return Step(finished.text, finished.reasoning, calls, _UNREADABLE if malformed else None)


def parse(call: Call, tools: dict[str, type[Tool]]) -> Tool:
    if call.name not in tools:
        raise UsageError(f"There is no such tool. The tools are {', '.join(tools)}.")
    try:
        return msgspec.convert(call.arguments, tools[call.name])
    except msgspec.ValidationError as error:
        raise UsageError(f"The arguments are wrong: {error}.") from None
