"""The `laguna` command group, and the one place where failures become messages and exit statuses."""

import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from laguna_cli import defaults
from laguna_cli.terminal import printable
from laguna_core.errors import LagunaError, MachineError

# Listed here so that `laguna --help` imports no command.
COMMANDS = {
    "chat": "Talk to the model, or ask it one question.",
    "chats": "List, show, search, export and remove saved chats.",
    "launch": "Start a coding agent on the local model.",
    "run": "Answer every prompt in a JSONL file or a table.",
    "serve": "Serve the model to coding agents over HTTP.",
    "ps": "Show your running servers.",
    "stop": "Stop your running servers.",
    "doctor": "Check this machine and show the memory plan.",
    "pull": "Download a model ahead of time.",
    "models": "List or remove downloaded models.",
    "bench": "Measure speed on this machine.",
    "measure": "Time any OpenAI-compatible server, to compare it with another.",
}
INTERRUPTED = 130
PIPE_CLOSED = 141


class _Commands(click.Group):
    """Imports a command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _usage_as_text():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                with _usage_as_text():
                    return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # a closed pipe must surface here, not at interpreter exit
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(PIPE_CLOSED)
        except Exception as error:
            known = error if isinstance(error, LagunaError) else _failed_import(error)
            if known is None:
                raise
            click.echo(f"Error: {printable(str(known) + ''.join(getattr(known, '__notes__', ())))}", err=True)
            ctx.exit(known.exit_status)


def _command(name: str) -> click.Command:
    command = importlib.import_module(f"laguna_cli.commands.{name}").command
    if _takes_defaults(command):
        defaults.name_variables(name, command)
    return command


def _takes_defaults(command: click.Command) -> bool:
    return any("--model" in param.opts for param in command.params) and not isinstance(command, click.Group)


def with_defaults() -> dict[str, click.Command]:
    """The commands that read config.toml and LAGUNA_* variables."""
    return {name: command for name in COMMANDS if _takes_defaults(command := _command(name))}


@contextmanager
def _usage_as_text() -> Iterator[None]:
    """click repeats some arguments in its errors just as they were typed, escape codes included."""
    try:
        yield
    except click.UsageError as error:
        if isinstance(error, click.exceptions.NoArgsIsHelpError):
            raise
        message = error.format_message()
        origin = defaults.provenance(error.ctx, message) if error.ctx else ""
        raise click.UsageError(printable(message + origin), error.ctx) from None


def _failed_import(error: Exception) -> MachineError | None:
    """Explain `error` if it came from importing torch or Triton; a broken install can raise any type."""
    modules = [
        frame.f_globals.get("__name__")
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    if isinstance(error, ImportError):
        modules.append(error.name)
    for package in ("torch", "triton"):
        if package in modules:
            return MachineError(
                f"{package} cannot be imported ({type(error).__name__}: {error}). Run `laguna doctor` for the fix."
            )
    return None


@click.group(name="laguna", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="laguna")
@click.pass_context
def main(context: click.Context) -> None:
    """Run poolside's Laguna coding models on your own GPU.

    Flags take their defaults from LAGUNA_* variables, such as LAGUNA_MODEL, and from ~/.config/laguna/config.toml.

    \b
    For completion, add this to ~/.bashrc (or, with zsh_source, to ~/.zshrc):
      eval "$(_LAGUNA_COMPLETE=bash_source laguna)"
    """
    if os.path.exists(defaults.config_path()):
        context.default_map = defaults.default_map(with_defaults())
