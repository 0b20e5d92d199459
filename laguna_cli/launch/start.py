"""Becomes the agent, or shows how it would."""

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn
from urllib.parse import urlsplit

from laguna_cli.launch.agents import AGENTS, Launch, Server
from laguna_core.atomic import replacing
from laguna_core.errors import MachineError


def find_program(name: str) -> str:
    agent = AGENTS[name]
    program = shutil.which(name)
    if program is None:
        raise MachineError(f"{agent.title} is not installed: there is no {name} on PATH. Run `{agent.install}`.")
    return program


def plan(name: str, server: Server, arguments: Sequence[str]) -> Launch:
    """The user's `arguments` come last, so that they can override ours."""
    from laguna_cli.remote.registry import state_folder  # --help does not need the registry

    address = urlsplit(server.url)
    folder = state_folder() / "launch" / str(address.port)
    launch = AGENTS[name].configure(server, folder)
    environment = launch.environment | _past_the_proxy(address.hostname or "")
    return replace(launch, environment=environment, arguments=[*launch.arguments, *arguments])


def _past_the_proxy(host: str) -> dict[str, str]:
    """Agents would send the user's code through a proxy even on its way to this machine."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")  # noqa: SIM112 - both spellings are read
    if exempt == "*":
        return {}
    hosts = f"{exempt},{host}" if exempt else host
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def describe(name: str, launch: Launch) -> str:
    """In a shell's words, with the files as comments."""
    lines = []
    for path, text in launch.files.items():
        lines += [f"# {path} would hold:", *(f"#   {line}" for line in text.splitlines())]
    lines += [f"export {variable}={shlex.quote(value)}" for variable, value in launch.environment.items()]
    lines.append(shlex.join([name, *launch.arguments]))
    return "\n".join(lines)


def become(program: str, launch: Launch) -> NoReturn:
    """The agent takes over this process, with its terminal, its signals and its exit status."""
    for path, text in launch.files.items():
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path, private=True, durable=False) as file:
                file.write(text.encode() + b"\n")
        except OSError as error:
            raise MachineError(
                f"Cannot write {path}: {error.strerror}. Set XDG_STATE_HOME to a folder that you can write."
            ) from None
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the agent would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        os.execve(program, [program, *launch.arguments], os.environ | launch.environment)
    except OSError as error:
        raise MachineError(f"Cannot run {program}: {error.strerror}. Install it again.") from None
