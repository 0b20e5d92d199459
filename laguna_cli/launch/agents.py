"""What each coding agent must be told in order to use a server, without a change to its own configuration.

That configuration may name another provider, so each agent is told in the way that outranks it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROVIDER = "laguna"
_KEY_VARIABLE = "LOCAL_LAGUNA_KEY"  # so that the key is in no command line
_LONGEST_REPLY = 32768


@dataclass(frozen=True)
class Server:
    """What an agent needs to know."""

    url: str  # without /v1
    key: str
    model: str
    context: int
    can_think: bool

    @property
    def reply_limit(self) -> int:
        """Agents keep this much of the context free, so a small context gets a small limit."""
        return min(self.context // 4, _LONGEST_REPLY)


@dataclass(frozen=True)
class Launch:
    """How to start one agent."""

    environment: dict[str, str]
    arguments: list[str] = field(default_factory=list)
    files: dict[Path, str] = field(default_factory=dict)  # laguna's own, which the arguments name


def _claude(server: Server, folder: Path) -> Launch:
    """The `env` of the user's settings.json outranks the environment, and --settings outranks that."""
    environment = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_MODEL": server.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.reply_limit),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    for family in ("OPUS", "SONNET", "HAIKU"):
        environment[f"ANTHROPIC_DEFAULT_{family}_MODEL"] = server.model
    for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"):
        environment[f"CLAUDE_CODE_USE_{cloud}"] = ""
    settings = {"env": environment, "permissions": {"deny": ["WebSearch"]}}  # Anthropic's servers do the searching
    path = folder / "claude-settings.json"
    return Launch(environment, ["--settings", str(path)], {path: _json(settings)})


def _codex(server: Server, folder: Path) -> Launch:
    config = {
        "model": server.model,
        "review_model": server.model,
        "model_provider": PROVIDER,
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - server.reply_limit,
        "web_search": "disabled",
        f"model_providers.{PROVIDER}.name": PROVIDER,
        f"model_providers.{PROVIDER}.base_url": f"{server.url}/v1",
        f"model_providers.{PROVIDER}.wire_api": "responses",
        f"model_providers.{PROVIDER}.env_key": _KEY_VARIABLE,
    }
    arguments = []
    for key, value in config.items():
        arguments += ["-c", f"{key}={json.dumps(value, ensure_ascii=False)}"]  # TOML spells these as JSON does
    return Launch({_KEY_VARIABLE: server.key}, arguments)


def _opencode(server: Server, folder: Path) -> Launch:
    model = {
        "reasoning": server.can_think,
        "tool_call": True,
        "limit": {"context": server.context, "output": server.reply_limit},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", "apiKey": server.key},
        "models": {server.model: model},
    }
    name = f"{PROVIDER}/{server.model}"
    config = {"model": name, "small_model": name, "enabled_providers": [PROVIDER], "provider": {PROVIDER: provider}}
    return Launch({"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _aider(server: Server, folder: Path) -> Launch:
    """A project's .env outranks the environment, so the address and the key go in the model's settings."""
    name = f"openai/{server.model}"
    settings = {
        "name": name,
        "edit_format": "diff",
        "use_repo_map": True,
        "use_temperature": False,  # the model's own, and not 0
        "reminder": None,  # else its rules move from each message to the next, and no prompt extends the last
        "extra_params": {"api_base": f"{server.url}/v1", "api_key": server.key},
    }
    metadata = {
        "max_input_tokens": server.context,
        "max_output_tokens": server.reply_limit,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    settings_path = folder / "aider-settings.yml"  # JSON is YAML too
    metadata_path = folder / "aider-metadata.json"
    arguments = ["--model", name, "--weak-model", name, "--editor-model", name]
    arguments += ["--model-settings-file", str(settings_path), "--model-metadata-file", str(metadata_path)]
    files = {settings_path: _json([settings]), metadata_path: _json({name: metadata})}
    return Launch({"OPENAI_API_BASE": f"{server.url}/v1", "OPENAI_API_KEY": server.key}, arguments, files)


def _pi(server: Server, folder: Path) -> Launch:
    """An extension adds the provider for this run, and leaves the user's models.json alone."""
    model = {
        "id": server.model,
        "name": server.model,
        "reasoning": server.can_think,
        "thinkingLevelMap": {"off": "none"},
        "input": ["text"],
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        "contextWindow": server.context,
        "maxTokens": server.reply_limit,
    }
    provider = {"baseUrl": f"{server.url}/v1", "apiKey": _KEY_VARIABLE, "api": "openai-completions", "models": [model]}
    path = folder / "pi-provider.js"
    extension = f'export default (pi) => pi.registerProvider("{PROVIDER}", {_json(provider)});'
    arguments = ["--extension", str(path), "--provider", PROVIDER, "--model", server.model]
    return Launch({_KEY_VARIABLE: server.key}, arguments, {path: extension})


def _pool(server: Server, folder: Path) -> Launch:
    environment = {
        "POOLSIDE_STANDALONE_BASE_URL": f"{server.url}/v1",
        "POOLSIDE_API_KEY": server.key,
        "POOLSIDE_STANDALONE_MODEL": server.model,  # the context applies only to a model that /v1/models lists
        "POOLSIDE_STANDALONE_CONTEXT_LENGTH": str(server.context),
    }
    return Launch(environment)


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


@dataclass(frozen=True)
class Agent:
    title: str
    install: str
    configure: Callable[[Server, Path], Launch]  # the path is a folder for its files
    least_context: int = 32768  # below this, its own prompt and reserve leave little room for work
    calls_tools: bool = True


# By the name of each one's program.
AGENTS = {
    "claude": Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", _claude, least_context=65536),
    "codex": Agent("Codex", "npm install -g @openai/codex", _codex),
    "opencode": Agent("OpenCode", "npm install -g opencode-ai", _opencode),
    "aider": Agent("Aider", "pipx install aider-chat", _aider, least_context=8192, calls_tools=False),
    "pi": Agent("pi", "npm install -g @mariozechner/pi-coding-agent", _pi, least_context=49152),
    "pool": Agent("pool", "curl -fsSL https://downloads.poolside.ai/pool/install.sh | sh", _pool),
}
