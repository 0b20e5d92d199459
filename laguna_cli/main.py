"""The `laguna` command group, and the one place where failures become messages and exit statuses."""

import importlib
import os
import sys
import traceback
from typing import Any

import click

from laguna_cli.terminal import printable
from laguna_core.errors import LagunaError, MachineError

# Listed here so that `laguna --help` imports no command.
COMMANDS = {
    "chat": "Talk to the model, or ask it one question.",
    "run": "Answer every prompt in a JSONL file.",
    "doctor": "Check this machine and show the memory plan.",
    "pull": "Download a model ahead of time.",
    "bench": "Measure speed on this machine.",
}
INTERRUPTED = 130
PIPE_CLOSED = 141


class _Commands(click.Group):
    """Imports a command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"laguna_cli.commands.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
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
            click.echo(f"Error: {printable(str(known))}", err=True)
            ctx.exit(known.exit_status)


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
def main() -> None:
    """Run poolside's Laguna coding models on your own GPU."""
