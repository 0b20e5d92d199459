"""Prints docs/reference/cli.md from the help text of every command."""

from collections.abc import Iterator

import click

from laguna_cli.main import main

WIDTH = 100


def sections(context: click.Context) -> Iterator[str]:
    yield f"## {context.command_path}\n\n```text\n{context.get_help()}\n```"
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if command := group.get_command(context, name):
                yield from sections(click.Context(command, context, name))


def page() -> str:
    root = click.Context(main, info_name="laguna", terminal_width=WIDTH, **main.context_settings)
    source = "Generated from the help text by `python docs/make_cli.py > docs/reference/cli.md`."
    return "\n\n".join(["# Command line", source, *sections(root)])


if __name__ == "__main__":
    print(page())
