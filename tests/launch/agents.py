"""Takes five real coding agents through a read, an edit and a compaction, by `laguna launch`. Not in CI.

    npm install --prefix DIR/npm @anthropic-ai/claude-code @openai/codex opencode-ai @mariozechner/pi-coding-agent
    python -m venv DIR/aider && DIR/aider/bin/pip install aider-chat
    python -m tests.launch.agents --path DIR/npm/node_modules/.bin:DIR/aider/bin    # and Node 22 or newer

Server and agents run in a network namespace that has only loopback, with telemetry and update checks off. Each agent
has an empty environment, and a home whose configuration names a decoy provider. The replies are scripted: after the
edit they read files until the agent compacts.
"""

import argparse
import fcntl
import json
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from tests.serve.agents import write_model
from tests.serve.scripted import rule, serving
from tests.serve.wire import call

TASK = "Fix the greeting in hello.py."
BEFORE = 'print("helo, 世界")'
AFTER = 'print("hello, 世界")'
SUMMARY = "So far the greeting was mended and some notes were read."
ANSWER = "The greeting is fixed."
LEAST_CACHED = 0.95
NOTES = 16  # files, which together outgrow the context
NOTE = "".join(f"The function named step reads one line and then returns its length, {n}.\n" for n in range(260))


@dataclass
class Run:
    arguments: list
    config: dict  # the user's own files, by their paths in the home
    when: str  # is in the prompts of the main conversation, and in no others
    compacting: str  # is in the prompt that asks for a summary
    replies: list
    environment: dict = field(default_factory=dict)
    stdin: str = ""
    examples: int = 0  # replies that the agent itself puts in its first prompt
    appending: int = 3  # turns that are held to extend the one before


def claude(decoy, file, notes):
    settings = {"model": "other", "env": {"ANTHROPIC_BASE_URL": decoy, "ANTHROPIC_API_KEY": "the-users-own"}}
    return Run(
        arguments=["-p", TASK, "--permission-mode", "acceptEdits"],
        config={".claude/settings.json": json.dumps(settings)},
        when='"name": "Edit"',
        compacting="create a detailed summary",
        replies=[
            call("Read", file_path=file),
            call("Edit", new_string=AFTER, old_string=BEFORE, file_path=file),
            *(call("Read", file_path=note) for note in notes),
        ],
        environment={"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"},
    )


def codex(decoy, file, notes):
    config = (
        'model = "other"\nmodel_provider = "decoy"\ncheck_for_update_on_startup = false\n[analytics]\nenabled = false\n'
        f'[model_providers.decoy]\nname = "decoy"\nbase_url = "{decoy}/v1"\nwire_api = "responses"\n'
        f'[projects."{file.parent}"]\ntrust_level = "trusted"\n'
    )
    patch = f"*** Begin Patch\n*** Update File: hello.py\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"
    return Run(
        arguments=["exec", "-c", "hide_agent_reasoning=true", "--sandbox", "workspace-write", TASK],
        config={".codex/config.toml": config},
        when='"name": "exec_command"',
        compacting="CONTEXT CHECKPOINT COMPACTION",
        replies=[
            call("exec_command", cmd="cat hello.py"),
            call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND"),
            *(call("exec_command", cmd=f"cat {note.name}") for note in notes),
        ],
    )


def opencode(decoy, file, notes):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": decoy}, "models": {"other": {}}}
    config = {"$schema": "https://opencode.ai/config.json", "provider": {"decoy": provider}, "share": "disabled"}
    config |= {"model": "decoy/other", "small_model": "decoy/other", "autoupdate": False}
    off = ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    return Run(
        arguments=["run", TASK],
        config={".config/opencode/opencode.json": json.dumps(config)},
        when='"name": "edit"',
        compacting="summarization",
        replies=[
            call("read", filePath=file),
            call("edit", newString=AFTER, oldString=BEFORE, filePath=file),
            *(call("read", filePath=note) for note in notes),
        ],
        environment={f"OPENCODE_DISABLE_{name}": "1" for name in off},
    )


def aider(decoy, file, notes):
    """It calls no tools: it is given the file, edits are blocks of text, and it summarises at a change of mode."""
    flags = "--no-check-update --analytics-disable --no-show-release-notes --no-auto-commits"
    flags += " --no-gitignore --no-pretty --no-fancy-input --map-tokens 0"
    edit = f"hello.py\n```python\n<<<<<<< SEARCH\n{BEFORE}\n=======\n{AFTER}\n>>>>>>> REPLACE\n```"
    return Run(
        arguments=[*flags.split(), "hello.py"],
        config={".env": f"OPENAI_API_BASE={decoy}\nOPENAI_API_KEY=the-users-own\n", ".aider.conf.yml": "model: 4o\n"},
        when="SEARCH/REPLACE",
        compacting="summarize this partial conversation",
        replies=["A letter.", edit],
        environment={"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
        stdin=f"What is wrong in hello.py?\n{TASK}\n/chat-mode whole\nIs it done?\n",
        examples=4,
        appending=2,
    )


def pi(decoy, file, notes):
    provider = {"baseUrl": decoy, "api": "openai-completions", "apiKey": "own", "models": [{"id": "other"}]}
    return Run(
        arguments=["-p", TASK, "Is it done?"],
        config={
            ".pi/agent/models.json": json.dumps({"providers": {"decoy": provider}}),
            ".pi/agent/settings.json": json.dumps({"defaultProvider": "decoy", "defaultModel": "other"}),
        },
        when='"name": "edit"',
        compacting="summarization assistant",
        replies=[
            call("read", path=file),
            call("edit", path=file, edits=json.dumps([{"oldText": BEFORE, "newText": AFTER}], ensure_ascii=False)),
            *(call("read", path=note) for note in notes[:10]),
            "The notes are read.",  # it compacts only between the user's messages
        ],
        environment={"PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
    )


AGENTS = {agent.__name__: agent for agent in (claude, codex, opencode, aider, pi)}


def drive(name, server, decoy, folder, path):
    """Gives what went wrong."""
    home = folder / name / "home"
    project = folder / name / "project"
    project.mkdir(parents=True)
    file = project / "hello.py"
    file.write_text(BEFORE + "\n")
    notes = [project / f"note{number}.txt" for number in range(NOTES)]
    for note in notes:
        note.write_text(NOTE)
    run = AGENTS[name](f"http://127.0.0.1:{decoy.getsockname()[1]}", file, notes)
    for place, text in run.config.items():
        (home / place).parent.mkdir(parents=True, exist_ok=True)
        (home / place).write_text(text)

    says = [f"Step {number}.</think>{say}" for number, say in enumerate(run.replies)]
    server.script(
        rule("</think>Greeting"),
        *(rule(say, run.when, run.examples + number) for number, say in enumerate(says)),
        rule(f"</think>{ANSWER}", SUMMARY),
        rule(f"</think>{SUMMARY}", run.compacting),
    )
    environment = {key: server.environment[key] for key in ("PYTHONPATH", "XDG_STATE_HOME")}
    environment |= {"HOME": str(home), "PATH": f"{path}:/usr/bin:/bin", "LANG": "C.UTF-8", **run.environment}
    options = {"cwd": project, "env": environment, "text": True, "capture_output": True, "timeout": 900}
    subprocess.run(["git", "init"], **options, check=True)
    version = subprocess.run([name, "--version"], **options, check=True)
    earlier = len(server.replies())
    logged = len(server.log())
    command = [sys.executable, "-m", "laguna_cli", "launch", name, "--", *run.arguments]
    done = subprocess.run(command, input=run.stdin, **options)
    (folder / name / "output").write_text(done.stdout + done.stderr)

    turns = [reply for reply in server.replies()[earlier:] if reply["after"] is not None]
    prompts = server.prompts()[earlier:]
    main = [prompt for prompt in prompts if run.when in prompt][: run.appending]
    shares = [now["cached_tokens"] / (old["prompt_tokens"] + old["completion_tokens"]) for old, now in pairwise(turns)]
    print(f"{name} {(version.stdout + version.stderr).strip()}")
    print("  prompt tokens:", *(reply["prompt_tokens"] for reply in server.replies()[earlier:]))
    print("  cached of the turn before:", *(f"{share:.1%}" for share in shares), flush=True)
    checks = {
        "it failed": done.returncode == 0,
        "the file's text never reached the model": any(BEFORE in prompt for prompt in main[1:2]),
        "the file is not edited": file.read_text() == AFTER + "\n",
        "it did not compact": any(SUMMARY in prompt and run.compacting not in prompt for prompt in prompts),
        "it outgrew the context": "context_length_exceeded" not in server.log()[logged:],
        "the answer is missing": ANSWER in done.stdout,
        "a reply was respelled": all(
            now.startswith(old + say) for (old, now), say in zip(pairwise(main), says, strict=False)
        ),
        "too little was cached": all(share >= LEAST_CACHED for share in shares[: run.appending - 1]),
        "it went to the user's own provider": not was_called(decoy),
        "the user's configuration changed": all(
            (home / place).read_text() == run.config[place] for place in run.config
        ),
    }
    return [f"{name}: {problem}" for problem, passed in checks.items() if not passed]


def was_called(listener):
    return bool(select.select([listener], [], [], 0)[0])


def inside(folder, names, path):
    with socket.socket() as handle:  # a new namespace's loopback starts down
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    (folder / "server").mkdir()
    flags = ["-m", folder / "model", "--device", "cpu", "--concurrency", 4, "--api-key", os.urandom(8).hex()]
    problems = []
    with serving(folder / "server", *flags) as server:
        for name in names:
            with socket.create_server(("127.0.0.1", 0)) as decoy:
                problems += drive(name, server, decoy, folder, path)
    print("\n".join(problems) or "All passed.", f"\nPrompts and each agent's output are in {folder}.")
    return bool(problems)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--path", required=True, help="folders that hold the agents and Node, as in PATH")
    parser.add_argument("--only", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--template", help="a chat_template.jinja to use instead of the synthetic one")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.inside:
        return inside(flags.inside, flags.only, flags.path)
    folder = Path(tempfile.mkdtemp(prefix="laguna-agents-", dir="/var/tmp"))  # Codex refuses a home in /tmp
    write_model(folder / "model", flags.template)
    again = [sys.executable, "-m", "tests.launch.agents", *sys.argv[1:], "--inside", folder]
    return subprocess.run(["unshare", "--map-root-user", "--net", *again]).returncode


if __name__ == "__main__":
    sys.exit(main())
