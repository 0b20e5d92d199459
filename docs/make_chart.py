"""Draws docs/decode-speed.png from the tables in docs/performance.md. It needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent
PEER_ROWS = {"Decode step, 1K context": 1, "Decode step, 32K, all resident": 32, "Decode step, 256K, all resident": 256}


def table(heading: str) -> list[dict[str, str]]:
    section = (DOCS / "performance.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    names, _, *rows = (line[2:-2].split("|") for line in section.splitlines() if line.startswith("|"))
    return [{name.strip(): cell.strip() for name, cell in zip(names, row, strict=True)} for row in rows]


def column(rows: list[dict[str, str]], name: str) -> list[float]:
    return [float(row[name].replace(",", "").removesuffix(" ms")) for row in rows]


def draw() -> None:
    figure, axes = pyplot.subplots(figsize=(8.4, 4.8), layout="constrained")
    for variant, style in (
        ("balanced, 8K pool", "-"),
        ("balanced, all resident", "--"),
        ("shipped, all resident", ":"),
    ):
        rows = table(f"XS, {variant}")
        contexts = [tokens / 1024 for tokens in column(rows, "Prompt")]
        drafted, plain = column(rows, "tok/s, simulated acceptance"), [1000 / ms for ms in column(rows, "Decode ms")]
        axes.plot(contexts, drafted, f"o{style}C0", markersize=4, label=f"DFlash (simulated acceptance), {variant}")
        note = " (between page turns)" if "pool" in variant else ""
        axes.plot(contexts, plain, f"o{style}C2", markersize=4, label=f"plain, {variant}{note}")
    for peer, colour in (("llama.cpp", "C7"), ("lucebox", "C1")):
        rows = [row for row in table("Beside llama.cpp and lucebox") if row["Work"] in PEER_ROWS and row[peer]]
        contexts, plain = [PEER_ROWS[row["Work"]] for row in rows], [1000 / ms for ms in column(rows, peer)]
        axes.plot(contexts, plain, f"o--{colour}", markersize=4, label=f"{peer}, plain, all resident")
    ticks = (1, 4, 8, 16, 32, 128, 256)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick}K" for tick in ticks])
    axes.set(title="Laguna XS shapes with random weights, one H200", xlabel="context (tokens)", ylabel="decode (tok/s)")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(DOCS / "decode-speed.png", dpi=110)


if __name__ == "__main__":
    draw()
