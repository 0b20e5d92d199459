"""Prints docs/cli.md from the help text of every command."""

import click

from laguna_cli.main import COMMANDS, main

WIDTH = 100


def section(context: click.Context) -> str:
    return f"## {context.command_path}\n\n```text\n{context.get_help()}\n```"


def page() -> str:
    root = click.Context(main, info_name="laguna", terminal_width=WIDTH, **main.context_settings)
    commands = {name: main.get_command(root, name) for name in COMMANDS}
    contexts = [root, *(click.Context(command, root, name) for name, command in commands.items() if command)]
    source = "Generated from the help text by `python docs/make_cli.py > docs/cli.md`."
    return "\n\n".join(["# Command line", source, *map(section, contexts)])


if __name__ == "__main__":
    print(page())
