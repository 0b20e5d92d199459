"""Figures that the manual derives or repeats agree with their source."""

import json
import re

import pytest

from tests.manual.pages import DOCS, PERFORMANCE, README

COMPARED = re.compile(r"([\d,.]+), ([\d,.]+): \*\*([\d.]+)\*\*")


def row(page, title):
    (line,) = [line for line in page.read_text("utf-8").splitlines() if line.startswith(f"| {title} |")]
    return line.strip("| ").split(" | ")[1:]


def ratios(title):
    return [COMPARED.fullmatch(cell)[3] for cell in row(PERFORMANCE, title)]


def test_each_ratio_is_that_of_its_rounded_figures():
    lines = [line for line in PERFORMANCE.read_text("utf-8").splitlines() if COMPARED.search(line)]
    assert len(lines) == 6
    for line in lines:
        is_time = line.split(" | ")[0].endswith((", ms", ", s"))
        for cell in COMPARED.findall(line):
            ours, theirs, stated = (float(figure.replace(",", "")) for figure in cell)
            assert stated == pytest.approx(theirs / ours if is_time else ours / theirs, abs=0.1), line


def test_the_readme_repeats_the_ratios():
    kinds = ("Decode at 1K, tok/s", "Prefill 8K, tok/s", "An agent's turn, 1K added at 35K, ms")
    by_card = [list(each) for each in zip(*map(ratios, kinds), strict=True)]
    assert [row(README, f"{size} GB") for size in (24, 12, 8)] == by_card


@pytest.mark.parametrize(("title", "name"), [("8 GiB", "8GiB"), ("12 GiB", "12GiB"), ("16 GiB, skewed", "16GiB")])
def test_the_small_cards_table_has_the_charts_results(title, name):
    report = json.loads((DOCS / "speed" / f"{name}.json").read_bytes())
    short = [each for each in report["misses"] if each["context"] == 1024]
    _, missed, plain, drafted, _ = row(PERFORMANCE, title)
    assert missed == ", ".join(f"{each['miss_rate']:.0%}" for each in short)
    assert plain == ", ".join(f"{each['plain_tok_s']:.0f}" for each in short)
    assert drafted == ", ".join(f"{each['drafted_tok_s']:.0f}" for each in short)
