"""Draws reply speed by card and context, from the files that `laguna bench --json` or `bench --misses --json` wrote.

python docs/make_chart.py docs/speed/*.json -o docs/speed.png --note "An emulation, with a narrow link and 6 threads."
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import click
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

GIB = 2**30
ROUTINGS = {
    "own": "the model's own weights",
    "skewed": "random weights, with the real model's routing simulated",
    "uniform": "random weights, which use every expert alike",
}


class Point(NamedTuple):
    context: int
    plain_tok_s: float
    drafted_tok_s: float


@dataclass(frozen=True)
class Card:
    device: str
    vram: int | None  # bytes that --vram held it to
    points: list[Point]

    @property
    def label(self) -> str:
        return self.device if self.vram is None else f"{self.vram / GIB:g} GiB"


def points_of(report: dict[str, Any], routing: str) -> list[Point]:
    if "misses" in report:
        results = [each for each in report["misses"] if each["routing"] == routing]
        return [Point(each["context"], each["plain_tok_s"], each["drafted_tok_s"]) for each in results]
    results = [each for each in report["contexts"] if each["routing"] == routing]
    return [Point(each["prompt_tokens"], 1000 / each["mean_decode_ms"], each["speculative_tok_s"]) for each in results]


def read_card(path: Path, routing: str) -> Card:
    try:
        report = json.loads(path.read_bytes())
        card = Card(report["device"], report["vram"], sorted(points_of(report, routing)))
    except (ValueError, LookupError, TypeError) as error:
        raise click.UsageError(f"{path} is not the output of `laguna bench --json`: {error!r}.") from None
    if not card.points:
        raise click.UsageError(f"{path} has no results with {routing} routing. Choose another --routing.")
    return card


def draw(cards: Sequence[Card], routing: str, note: str) -> Figure:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    plain, drafted = figure.subplots(ncols=2, sharey=True)
    plain.set(title="Without drafts", ylabel="Tokens a second, on a log scale", yscale="log")
    drafted.set(title="With drafts" if routing == "own" else "With drafts, at simulated acceptance")
    for card in sorted(cards, key=lambda card: card.vram or 0, reverse=True):
        contexts, *speeds = zip(*card.points, strict=True)
        for axes, tok_s in zip((plain, drafted), speeds, strict=True):
            (line,) = axes.plot(contexts, tok_s, marker="o", label=card.label)
            for point in zip(contexts, tok_s, strict=True):
                axes.annotate(f"{point[1]:,.0f}", point, (5, 3), textcoords="offset points", color=line.get_color())

    ticks = sorted({point.context for card in cards for point in card.points})
    for axes in (plain, drafted):
        axes.set(xscale="log", xlabel="Tokens of context")
        axes.set_xticks(ticks, [f"{tick / 1024:.3g}K" for tick in ticks], fontsize="small")
        axes.minorticks_off()
        axes.margins(0.15, 0.08)
        axes.grid(alpha=0.3)
    plain.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    plain.yaxis.set_major_formatter("{x:,g}")
    figure.legend(handles=plain.lines, title="Card", loc="outside right upper")
    devices = " and ".join(sorted({card.device for card in cards}))
    figure.supxlabel(f"Measured on {devices}: {ROUTINGS[routing]}.\n{note}".strip(), fontsize="small")
    return figure


@click.command(help=__doc__)
@click.argument("reports", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False), help="A .png or .svg file.")
@click.option("--routing", type=click.Choice(ROUTINGS), default="skewed", help="Which of each file's results to draw.")
@click.option("--note", default="", help="A line for the caption, such as how the cards were emulated.")
def main(reports: tuple[Path, ...], output: str, routing: str, note: str) -> None:
    cards = [read_card(path, routing) for path in reports]
    draw(cards, routing, note).savefig(output, dpi=120)


if __name__ == "__main__":
    main()
