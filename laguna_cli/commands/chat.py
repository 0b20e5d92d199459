"""`laguna chat`."""

from typing import Any

import click

from laguna_cli.commands.chats import complete_name
from laguna_cli.options import TEXT, SamplingChoices, model_options, sampling_options, server_option
from laguna_core.settings import Settings


@click.command("chat")
@click.argument("prompt", type=TEXT, required=False)
@click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    metavar="PATH",
    help="Add a file, folder or glob to the first message; '!PATTERN' leaves files out. May be repeated.",
)
@click.option(
    "-c",
    "--continue",
    "resume",
    is_flag=True,
    help="Reopen your last conversation; with a PROMPT, the latest chat of any kind.",
)
@click.option(
    "--session", metavar="NAME", shell_complete=complete_name, help="Reopen the chat of this name, or start it."
)
@click.option(
    "--tools/--no-tools",
    default=None,
    help="Let the model read this folder and, after asking, edit it and run commands. On by default at the prompt. "
    "With a PROMPT or a pipe it is off by default, and can only read.",
)
@click.option("--save/--no-save", default=True, help="Keep the chat and the input history on disk. On by default.")
@click.option(
    "--save-kv/--no-save-kv",
    default=False,
    help="Store what the model has read (its KV state) on leaving, so that a long chat reopens fast.",
)
@click.option(
    "--stop-loops/--no-stop-loops", default=None, help="End a reply that repeats itself exactly. On by default."
)
@click.option("--show-reasoning/--hide-reasoning", default=True, help="Show the reasoning, dimmed. On by default.")
@click.option(
    "--stdin/--no-stdin",
    default=True,
    help="Add piped input to the message. On by default; turn it off inside a `while read` loop.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the reply as one JSON object.")
@server_option
@model_options
@sampling_options
def command(prompt: str | None, settings: Settings, choices: SamplingChoices, **flags: Any) -> None:
    """Talk to the model, or ask it one question.

    With a PROMPT, or with text piped in, it gives one reply and exits; stdout then holds the answer alone.

    \b
      laguna chat
      git diff | laguna chat "review this"
      laguna chat --file src --session repo --save-kv
    """
    from laguna_cli.chat.launch import ChatFlags, launch

    if status := launch(prompt, ChatFlags(**flags), settings, choices):
        raise click.exceptions.Exit(status)
