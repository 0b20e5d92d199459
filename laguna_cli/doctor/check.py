"""The result of one check, and of them all."""

from dataclasses import dataclass, field
from typing import Any, Literal

from laguna_core.errors import LagunaError

Status = Literal["ok", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str | None = None

    def __post_init__(self) -> None:
        assert self.fix or self.status in ("ok", "skip"), "a warning or a failure names its fix"


@dataclass
class Findings:
    """What --json prints."""

    checks: list[Check] = field(default_factory=list)
    plan: dict[str, Any] | None = None
    speed: dict[str, Any] | None = None  # measured bandwidths, and the estimate made from them
    self_test: dict[str, str] | None = None  # what was tested; the results are among the checks
    verdict: str = ""


def explain(error: Exception) -> str:
    detail = str(error) if isinstance(error, LagunaError) else f"{type(error).__name__}: {error}"
    return detail.strip()[:2000]
