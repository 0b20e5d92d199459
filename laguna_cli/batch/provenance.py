"""The settings that a result records, and whether a run may add to results that were made with other ones."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from laguna_cli.batch.rows import digest
from laguna_cli.options import SamplingChoices, parse_stop
from laguna_core.settings import Settings

# The fingerprint's keys that a flag can set, and those flags. The others follow from the machine and laguna's version.
_SET_BY = {
    "weights": ("weights", "vram"),
    "kv_bits": ("kv_bits", "vram"),
    "prefill_bits": ("prefill_bits",),
    "max_context": ("max_context", "vram"),
    "kv_pool": ("kv_pool", "vram"),
    "kv_policy": ("kv_policy",),
    "dtype": ("dtype", "device"),
    "backend": ("dtype", "device"),
    "tp": ("tp",),
    "lookahead": ("drafter",),
}
_UNRECORDED = {"prefill_bits": 16, "tp": 1}  # the values for which the fingerprint has no key


@dataclass(frozen=True)
class Provenance:
    settings: dict[str, Any]  # everything but the row that shapes a result, as it reads back from JSON
    chosen: dict[str, Any]  # the model flags that the user gave, as against the values that the plan chose

    @classmethod
    def of(
        cls, fingerprint: Mapping[str, Any], settings: Settings, choices: SamplingChoices, own: Mapping[str, Any]
    ) -> "Provenance":
        """`own` holds the flags of `laguna run` itself that shape a result; None is not given."""
        flags = dataclasses.asdict(choices) | dict(own)
        flags |= {name: digest(flags[name]) for name in ("system", "template", "schema") if flags.get(name) is not None}
        given = {"--" + name.replace("_", "-"): value for name, value in flags.items() if value not in (None, ())}
        values = {name: getattr(settings, name) for names in _SET_BY.values() for name in names}
        chosen = {name: value for name, value in values.items() if value != getattr(Settings, name)}
        return cls(json.loads(json.dumps({**fingerprint, **given})), chosen)

    def changes(self, mark: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """How this run differs from the result with this `laguna` object: by the user's doing, and by laguna's."""
        before, now = mark["settings"], self.settings
        asked: list[str] = []
        unasked: list[str] = []
        if before != now:
            chosen = mark["chosen"] if "chosen" in mark else self._presumably_chosen(before)
            for key in before | now:
                if before.get(key) != now.get(key):
                    moved = any(chosen.get(name) != self.chosen.get(name) for name in _SET_BY.get(key, ()))
                    absent = _UNRECORDED.get(key, "not set")
                    change = f"{key} was {before.get(key, absent)} and is now {now.get(key, absent)}"
                    moved |= key == "model" or key.startswith("--")
                    if key == "--stop" and "chosen" not in mark:  # the first release read no escapes in it
                        moved = list(map(parse_stop, before.get(key, ()))) != now.get(key)
                    (asked if moved else unasked).append(change)
        return asked, unasked

    def _presumably_chosen(self, before: Mapping[str, Any]) -> dict[str, Any]:
        """The first release recorded no flags. Today's are presumed, unless its settings show otherwise."""
        chosen = dict(self.chosen)
        for name in chosen.keys() & before.keys():
            clipped = name == "kv_pool" and before[name] == before.get("max_context") <= chosen[name]
            chosen[name] = chosen[name] if clipped else before[name]
        chosen["tp"] = before.get("tp")
        if before.get("kv_policy", "scored") != "scored":
            chosen["kv_policy"] = before["kv_policy"]
        if "device" in chosen and before.get("backend") != self.settings.get("backend"):
            del chosen["device"]
        return chosen
