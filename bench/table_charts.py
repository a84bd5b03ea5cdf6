"""Draws the charts of docs/performance/ from the tables on those pages."""

import argparse
import re
from pathlib import Path

from chart import Chart

DOCS = Path(__file__).resolve().parents[1] / "docs"

# For each file: a page, the heading that the table follows, and the chart.
CHARTS = {
    "cpu-kernels.svg": (
        "cpu-kernels.md",
        "Each shape",
        Chart(
            "Times as fast as oneDNN or ONNX Runtime on one Zen 5 core, by pass and hidden size.",
            least=0.8,
            most=3,
            ticks=(1, 1.25, 1.5, 2, 2.5),
        ),
    ),
    "models-gpu.svg": (
        "whole-models.md",
        "On a GPU",
        Chart("Times as fast as XLA, on an H200.", most=24),
    ),
    "models-cpu.svg": (
        "whole-models.md",
        "On a CPU",
        Chart("Times as fast as ONNX Runtime, on one Zen 3 core.", most=24),
    ),
}


def ratio(cell: str) -> float:
    """Of a cell that has Rondo's time and the peer's, as "2 / 3", or that begins with the ratio."""
    numbers = [float(number) for number in re.findall(r"[\d.]+", cell.replace(",", ""))]
    return numbers[1] / numbers[0] if " / " in cell else numbers[0]


def draw(page: str, heading: str, chart: Chart) -> str:
    section = (DOCS / "performance" / page).read_text().partition(f"\n## {heading}\n")[2]
    table = next(part for part in section.split("\n\n") if part.startswith("|"))
    (_, *kinds), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    lines = {
        name.strip("`"): list(zip(kinds, map(ratio, cells), strict=True))
        for name, *cells in rows
        if "geometric mean" not in name
    }
    return chart.draw(kinds, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=DOCS)
    folder = parser.parse_args().folder
    for name, source in CHARTS.items():
        (folder / name).write_text(draw(*source))


if __name__ == "__main__":
    main()
