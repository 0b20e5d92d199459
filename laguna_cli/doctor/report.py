"""Runs every check, and prints the findings for people or as JSON."""

import dataclasses
import json
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from laguna_cli.doctor import driver, files, host
from laguna_cli.doctor.check import Check, Findings
from laguna_cli.doctor.probe import probe
from laguna_cli.terminal import printable
from laguna_core.platform.vendor import vendor_of
from laguna_core.settings import Settings

JSON_VERSION = 1
_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_PARTS = {
    "experts": "at the longest context; on the host, copies of those that may leave the GPU",
    "rings": "keys and values of the latest tokens, for sliding-window layers",
    "pool": "keys and values of the context, for full-attention layers",
    "sketch": "summaries by which the tokens past --kv-pool are chosen",
    "KV": "what /undo goes back to, prompts that are kept for later, and the context past --kv-pool",
    "expert buffers": "through which experts and their results reach the GPU",
    "page cache": "left to the system, which keeps the experts on disk that are used most",
}


def examine(settings: Settings, defaults: Check) -> Findings:
    vendor = vendor_of(settings.device)
    drivers = driver.check_drivers(vendor)
    has_driver = drivers[0].status == "ok"
    holders = [driver.check_holders()] if has_driver else []  # before the probe becomes one of them
    found = probe(settings, has_driver)
    probed = {check.name: check for check in found.checks}
    gpu_is_meant = probed["gpu"].status == "ok" or settings.device not in ("auto", "cpu")
    checks = [
        host.check_versions(),
        host.check_python(),
        defaults,
        probed["torch"],
        *drivers,
        probed["gpu"],
        *holders,
        host.check_compiler(gpu_is_meant, vendor),
        probed["triton"],
        probed["bandwidth"],
        host.check_memory(found.plan["host_bytes"] if found.plan else None, settings.ram),
        probed["pinned memory"],
        *_check_files(settings, found.plan, probed[files.NAME]),
        probed["what fits"],
        probed["plan"],
        probed["experts"],
        probed["speed estimate"],
    ]
    return dataclasses.replace(found, checks=checks)


def _check_files(settings: Settings, plan: dict[str, Any] | None, tensors: Check) -> list[Check]:
    """`tensors` is the deeper check of the model's files, which needs torch."""
    model = plan["model"] if plan and settings.model == "auto" else settings.model
    if model == "auto":
        return [Check(files.NAME, "skip", "with no plan, no model was chosen"), files.check_disk(0)]
    shards, disk = files.check_files(model, files.drafter_in_use(settings.drafter, plan))
    if shards.status == "ok" and tensors.status != "skip":
        return [tensors, disk]
    return [shards, disk]


def as_json(findings: Findings) -> str:
    return json.dumps({"version": JSON_VERSION, **dataclasses.asdict(findings)}, indent=2)


def show(findings: Findings, console: Console) -> None:
    failed = any(check.status == "fail" for check in findings.checks)
    console.print(Text(printable(findings.verdict), "bold red" if failed else "bold"), end="\n\n", soft_wrap=True)
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for check in findings.checks:
        detail = Text(printable(check.detail))
        if check.fix:
            detail.append(f"\nFix: {printable(check.fix)}", _STYLES[check.status])
        table.add_row(Text(check.status, _STYLES[check.status]), check.name, detail)
    console.print(table, soft_wrap=False)
    if findings.self_test:
        console.print("\nThe self-test ran on", style="bold")
        for name, value in findings.self_test.items():
            console.print(f"  {name:10}{printable(value)}")
    if findings.plan:
        _show_parts(findings.plan, console)


def _show_parts(plan: dict[str, Any], console: Console) -> None:
    sections = (("GPU", plan["parts"], plan["vram_bytes"]), ("Host", plan["host_parts"], plan["host_bytes"]))
    each = f", in each of --tp's {plan['ranks']} processes" if plan["ranks"] > 1 else ""
    for place, parts, total in sections:
        if not any(parts.values()):
            continue
        table = Table.grid(padding=(0, 2))
        table.add_column()
        table.add_column(justify="right")
        table.add_column(style="dim")
        for name, size in parts.items():
            if size:
                table.add_row(f"  {name}", f"{size / 2**20:,.0f} MiB", _PARTS.get(name))
        table.add_row("  total", f"{sum(parts.values()) / 2**20:,.0f} MiB", style="bold")
        if total != sum(parts.values()):
            table.add_row("  all processes", f"{total / 2**20:,.0f} MiB", style="bold")
        console.print(f"\n{place} memory for {printable(plan['model'])}{each}", style="bold")
        console.print(table, soft_wrap=False)
