"""Shows which defaults are in force, and where each came from."""

from laguna_cli import defaults
from laguna_cli.doctor.check import Check

_PRIVATE = ("system", "key")  # the last word of a flag whose value stays out of bug reports


def check_defaults(commands: defaults.Commands) -> Check:
    users: dict[str, list[str]] = {}
    for name, found in defaults.in_force(commands).items():
        for key, value, origin in found:
            shown = "(hidden)" if key.rpartition("-")[2] in _PRIVATE else f"{value!r:.200}"
            users.setdefault(f"{key} = {shown} from {origin}", []).append(name)
    lines = [f"{line}, for {', '.join(names)}" for line, names in sorted(users.items())]
    detail = "\n".join(lines) or f"none in {defaults.config_path()} or in LAGUNA_* variables"
    if unknown := defaults.unknown_variables(commands):
        fix = f"No flag reads {', '.join(unknown)}. Correct the spelling, as in LAGUNA_MAX_CONTEXT, or unset it."
        return Check("defaults", "warn", detail, fix)
    return Check("defaults", "ok", detail)
