"""Has four coding agents read a file, edit it and answer, against `laguna serve` with scripted replies. Not in CI.

    npm install --prefix DIR/npm @anthropic-ai/claude-code @openai/codex opencode-ai    # Node 22 or newer
    python -m venv DIR/aider && DIR/aider/bin/pip install aider-chat
    python -m tests.serve.agents --path DIR/npm/node_modules/.bin:DIR/aider/bin

Server and agents run in a network namespace that has only loopback, each agent with an empty environment and a home
of its own. The model is a tiny Laguna with SmolLM2's vocabulary, so that prompts have their usual number of tokens.
"""

import argparse
import fcntl
import json
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from tests.serve.scripted import rule, serving
from tests.serve.wire import call

TASK = "Fix the greeting in hello.py."
BEFORE, AFTER, ANSWER = 'print("helo, 世界")', 'print("hello, 世界")', "The greeting is fixed."
LEAST_CACHED = 0.95
CONTEXT = 65536
TAGS = ("〈|EOS|〉", "<think>", "</think>", "<assistant>", "</assistant>", "<tool_call>", "</tool_call>")  # ids 2 to 8


@dataclass
class Run:
    command: list
    environment: dict
    when: str  # is in the prompts of the main conversation, and in no others
    replies: list
    stdin: str = ""
    examples: int = 0  # replies that the agent itself puts in its first prompt
    appending: int = 3  # turns before it reorders its own prompt; later ones are shown, and not held to the share


def claude(url, home, file):
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "laguna"}
    environment |= dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER"), "1")
    steps = [call("Read", file_path=file), call("Edit", new_string=AFTER, old_string=BEFORE, file_path=file)]
    return Run(
        ["claude", "-p", TASK, "--permission-mode", "acceptEdits"], environment, '"name": "Edit"', [*steps, ANSWER]
    )


def codex(url, home, file):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "laguna"\nmodel_provider = "laguna"\nmodel_context_window = {CONTEXT}\n'
        "check_for_update_on_startup = false\n[analytics]\nenabled = false\n"
        f'[model_providers.laguna]\nname = "laguna"\nbase_url = "{url}/v1"\nwire_api = "responses"\n'
    )
    patch = f"*** Begin Patch\n*** Update File: hello.py\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"
    steps = [call("exec_command", cmd="cat hello.py"), call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND")]
    return Run(["codex", "exec", "--sandbox", "workspace-write", TASK], {}, '"name": "exec_command"', [*steps, ANSWER])


def opencode(url, home, file):
    model = {"reasoning": True, "tool_call": True, "limit": {"context": CONTEXT, "output": 16384}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"laguna": model}}
    config = {"model": "laguna/laguna", "provider": {"laguna": provider}, "autoupdate": False, "share": "disabled"}
    (home / ".config/opencode").mkdir(parents=True)
    (home / ".config/opencode/opencode.json").write_text(json.dumps(config))
    off = ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    steps = [call("read", filePath=file), call("edit", newString=AFTER, oldString=BEFORE, filePath=file)]
    return Run(
        ["opencode", "run", TASK], {f"OPENCODE_DISABLE_{name}": "1" for name in off}, '"name": "edit"', [*steps, ANSWER]
    )


def aider(url, home, file):
    """It calls no tools: it is given the file, and edits are blocks of text."""
    (home / ".aider.model.settings.yml").write_text("- name: openai/laguna\n  edit_format: diff\n  reminder: null\n")
    limits = {"max_input_tokens": CONTEXT, "litellm_provider": "openai", "mode": "chat"}
    (home / ".aider.model.metadata.json").write_text(json.dumps({"openai/laguna": limits}))
    environment = {"OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": "none", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    flags = "--model openai/laguna --no-check-update --analytics-disable --no-show-release-notes --no-auto-commits"
    flags += " --no-gitignore --no-pretty --no-fancy-input --map-tokens 0"
    edit = f"hello.py\n```python\n<<<<<<< SEARCH\n{BEFORE}\n=======\n{AFTER}\n>>>>>>> REPLACE\n```"
    stdin = f"What is wrong in hello.py?\n{TASK}\nIs it done?\n"
    command = ["aider", *flags.split(), "hello.py"]
    return Run(command, environment, "SEARCH/REPLACE", ["A letter.", edit, ANSWER], stdin, examples=4, appending=2)


AGENTS = {agent.__name__: agent for agent in (claude, codex, opencode, aider)}


def write_model(folder, template):
    from laguna_core.checkpoint.download import fetch_metadata, locate
    from tests.support.tiny import CONFIG, tiny_laguna

    tokenizer = json.loads((fetch_metadata(locate("smol-135m")) / "tokenizer.json").read_text())
    vocab, rope = tokenizer["model"]["vocab"], CONFIG["rope_parameters"]
    for added, tag in zip(tokenizer["added_tokens"][2:], TAGS, strict=False):
        vocab[tag] = vocab.pop(added["content"])
        added["content"] = tag
    rope = rope | {"full_attention": rope["full_attention"] | {"original_max_position_embeddings": CONTEXT // 32}}
    tiny_laguna(
        folder, quantised=False, vocab_size=len(vocab), eos_token_id=[2, 6], max_position_embeddings=CONTEXT,
        num_hidden_layers=2, num_attention_heads=2, num_attention_heads_per_layer=[2, 2], rope_parameters=rope,
        layer_types=["full_attention", "sliding_attention"], mlp_layer_types=["dense", "dense"],
    )  # fmt: skip
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 6]}))
    if template:
        shutil.copyfile(template, folder / "chat_template.jinja")


def drive(name, server, folder, path):
    """Gives what went wrong."""
    home, project = folder / name / "home", folder / name / "project"
    for each in (home, project):
        each.mkdir(parents=True)
    (file := project / "hello.py").write_text(BEFORE + "\n")
    run = AGENTS[name](server.url, home, file)
    environment = {"HOME": str(home), "PATH": f"{path}:/usr/bin:/bin", "LANG": "C.UTF-8", **run.environment}
    options = {"cwd": project, "env": environment, "text": True, "capture_output": True, "timeout": 600}
    subprocess.run(["git", "init"], **options, check=True)
    version = subprocess.run([name, "--version"], **options, check=True).stdout.strip()
    says = [f"Step {number}.</think>{say}" for number, say in enumerate(run.replies)]
    numbered = [(at + (at >= run.appending), say) for at, say in enumerate(says)]  # it then adds a reply of its own
    server.script(rule("</think>Greeting"), *(rule(say, run.when, run.examples + at) for at, say in numbered))
    earlier = len(server.replies())
    done = subprocess.run(run.command, input=run.stdin, **options)
    (folder / name / "output").write_text(done.stdout + done.stderr)
    turns = [reply for reply in server.replies()[earlier:] if reply["after"] is not None]
    prompts = [prompt for prompt in server.prompts()[earlier:] if run.when in prompt]
    shares = [now["cached_tokens"] / (old["prompt_tokens"] + old["completion_tokens"]) for old, now in pairwise(turns)]
    print(f"{name} ({version}): prompts of {[turn['prompt_tokens'] for turn in turns]} tokens;", end=" ")
    print("cached of the turn before:", ", ".join(f"{share:.2%}" for share in shares), flush=True)
    checks = {
        "it failed": done.returncode == 0,
        "it took other turns than the script's": len(turns) == len(says),
        "the file's text never reached the model": any(BEFORE in prompt for prompt in prompts[1:2]),
        "the file is not edited": file.read_text() == AFTER + "\n",
        "the answer is missing": ANSWER in done.stdout,
        "a reply was respelled": all(
            now.startswith(old + say) for (old, now), say in zip(pairwise(prompts[: run.appending]), says, strict=False)
        ),
        "too little was cached": all(share >= LEAST_CACHED for share in shares[: run.appending - 1]),
    }
    return [f"{name}: {problem}" for problem, passed in checks.items() if not passed]


def inside(folder, names, path):
    with socket.socket() as handle:  # a new namespace's loopback starts down
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    (folder / "server").mkdir()
    with serving(folder / "server", "-m", folder / "model", "--device", "cpu", "--concurrency", 4) as server:
        problems = [problem for name in names for problem in drive(name, server, folder, path)]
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
    again = [sys.executable, "-m", "tests.serve.agents", *sys.argv[1:], "--inside", folder]
    return subprocess.run(["unshare", "--map-root-user", "--net", *again]).returncode


if __name__ == "__main__":
    sys.exit(main())
