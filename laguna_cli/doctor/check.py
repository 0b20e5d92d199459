"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str | None = None

    def __post_init__(self) -> None:
        assert self.fix or self.status in ("ok", "skip"), "a warning or a failure names its fix"
