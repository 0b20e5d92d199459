"""The manual's links lead somewhere, its commands and flags exist, and its projection is the plan's estimate."""

import itertools
import re
import runpy
import shlex

import click
import pytest

from laguna_cli.main import COMMANDS, main
from laguna_core.checkpoint.pins import PINS
from laguna_core.plan.estimate import Rates, estimate_speed
from laguna_core.settings import Settings
from tests.manual.pages import CHANGELOG, DOCS, GENERATED, PAGES, PERFORMANCE, README, fenced, name_of, tokens
from tests.memory.test_plan import pc, plan_for
from tests.support.emulate import emulate
from tests.support.paths import ROOT

WRITTEN = [page for page in PAGES if page not in (GENERATED, CHANGELOG)]


def links(page):
    """The file and the anchor of each link or picture within the project."""
    for token in tokens(page):
        target = token.attrGet("href") or token.attrGet("src")
        if target and not target.startswith("https://"):
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    titles = [text.content for tag, text in itertools.pairwise(tokens(page)) if tag.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.is_file()
        assert not anchor or anchor in anchors(path), f"{name_of(path)} has no #{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in links(README)} == {README}


def test_the_source_names_only_pages_that_exist():
    folders = ("core", "kernels", "laguna_cli", "docs")
    sources = [path.read_text("utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"docs/[\w/-]+\.md", "\n".join(sources)))
    assert named
    assert named <= set(map(name_of, PAGES))


def test_the_command_line_page_is_current():
    page = runpy.run_path(str(DOCS / "make_cli.py"))["page"]() + "\n"
    assert all(f"Usage: laguna {command} " in page for command in COMMANDS)
    assert GENERATED.read_text("utf-8") == page, f"run `python docs/make_cli.py > {name_of(GENERATED)}`"


def parse(command, arguments):
    """Raises if a command or a flag is unknown, or lacks its value. It opens no file and runs nothing."""
    context = click.Context(command, **command.context_settings)
    while isinstance(command, click.Group) and arguments:
        _, command, arguments = command.resolve_command(context, arguments)
        context = click.Context(command, context, **command.context_settings)
    command.make_parser(context).parse_args(arguments)


def test_commands_parse():
    scripts = "\n".join(block for page in WRITTEN for block in fenced(page, "sh"))
    lines = re.findall(r"(?:^|[ /])laguna ([a-z][^|&;<\n]*)", scripts, re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        parse(main, shlex.split(line, comments=True))


@pytest.mark.parametrize("page", WRITTEN, ids=name_of)
def test_flags_in_the_text_exist(page):
    known = set(re.findall(r"--[\w-]+", GENERATED.read_text("utf-8")))
    known |= {flag for option in emulate.params for flag in option.opts}
    spans = [token.content for token in tokens(page) if token.type == "code_inline"]
    ours = [span for span in spans if span.startswith(("-", "laguna", *COMMANDS))]
    assert set(re.findall(r"--[\w-]+", " ".join(ours))) - known == set()


def test_the_projection_is_the_estimate():
    xs = PINS["xs"]
    page = PERFORMANCE.read_text("utf-8")
    rows = re.findall(r"^\| ((\d+) GB, RTX [^|]+) \| (\d+) \| (\d+) \| (.*)$", page, re.MULTILINE)
    assert len(rows) == 5
    for card, size, memory, link, stated in rows:
        plan = plan_for(pc(int(size), 32), Settings(model="xs"))
        rates = Rates(memory=0.875 * int(memory) * 1e9, link=int(link) * 1e9, cpu=30e9)
        estimate = estimate_speed(xs.shape, xs.drafter_shape, plan, rates)
        plain = f"{estimate.plain_tok_s:.0f}"
        drafted = f" {estimate.speculative_tok_s:.0f}" if estimate.speculative_tok_s else ""
        assert stated == f"{estimate.miss_rate:.0%} | {plain} |{drafted} |"

        speed = f"{plain}, or{drafted} with the drafter" if drafted else plain
        row = f"| {card} | {plan.experts_on_gpu(0):.0%} | {plan.kv_pool_tokens:,} | {speed} |"
        assert row in README.read_text("utf-8")
