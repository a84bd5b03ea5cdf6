"""Turns a CSV of `bench gpu` into the tables and the chart of docs/performance/gpu-kernels.md."""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

Row = dict[str, str]
Groups = dict[str, list[Row]]
Lines = dict[str, list[tuple[str, float]]]  # The kind and the ratio of each line's dots.

COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7")
WIDTH, LINE = 560, 30
BATCHES = {"batch 1 to 4": 4, "to 32": 32, "to 256": 256, "larger": math.inf}


def speed_up(row: Row) -> float:
    return float(row["peer_us"]) / float(row["rondo_us"])


def mean(rows: list[Row]) -> float:
    return statistics.geometric_mean(map(speed_up, rows))


def tables(groups: Groups) -> str:
    sizes = sorted({int(row["hidden"]) for rows in groups.values() for row in rows})
    lines = ["| | geometric mean | least |", "| --- | --- | --- |"]
    for name, rows in groups.items():
        lines.append(f"| {name} | {mean(rows):.2f} | {min(map(speed_up, rows)):.2f} |")
    lines += ["", "| | batch | " + " | ".join(f"hidden {size}" for size in sizes) + " |"]
    lines.append("| --- " * (len(sizes) + 2) + "|")
    for name, rows in groups.items():
        for batch in dict.fromkeys(row["batch"] for row in rows):
            times = {
                int(row["hidden"]): f"{float(row['rondo_us']):,.0f} / {float(row['peer_us']):,.0f}"
                for row in rows
                if row["batch"] == batch
            }
            cells = " | ".join(times.get(size, "") for size in sizes)
            lines.append(f"| {name} | {batch} | {cells} |")
    return "\n".join(lines)


@dataclass(frozen=True)
class Chart:
    """Lines of dots on a logarithmic axis of ratios. A dot's colour shows its kind."""

    title: str
    least: float = 0.75
    most: float = 20
    ticks: tuple[float, ...] = (1, 2, 4, 8, 16)
    with_means: bool = False
    left: int = 150  # The room for the lines' names.

    def across(self, ratio: float) -> str:
        share = math.log(ratio / self.least) / math.log(self.most / self.least)
        return f"{self.left + WIDTH * share:.0f}"

    def draw(self, kinds: list[str], lines: Lines) -> str:
        colours = dict(zip(kinds, COLOURS, strict=False))
        bottom = LINE * (len(lines) + 2)
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self.left + WIDTH + 20}" '
            f'height="{bottom + LINE}" font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="10" y="22">{self.title}</text>',
        ]
        for index, (kind, colour) in enumerate(colours.items()):
            parts.append(
                f'<text x="{self.left + 120 * index}" y="44" fill="{colour}">● {kind}</text>'
            )
        for tick in self.ticks:
            x = self.across(tick)
            parts.append(f'<path d="M{x} 55V{bottom}" stroke="{"#444" if tick == 1 else "#ddd"}"/>')
            parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{tick}</text>')
        for index, (name, dots) in enumerate(lines.items()):
            y = LINE * (index + 2) + 15
            parts.append(f'<text x="10" y="{y + 4}">{name}</text>')
            for kind, ratio in dots:
                x, fill = self.across(ratio), colours.get(kind, "gray")
                parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{fill}" opacity="0.75"/>')
            if self.with_means:
                x = self.across(statistics.geometric_mean(ratio for _, ratio in dots))
                parts.append(f'<path d="M{x} {y - 10}v20" stroke="black" stroke-width="3"/>')
        return "\n".join([*parts, "</svg>\n"])


def chart(groups: Groups) -> str:
    title = "Times as fast as cuDNN's best. A dot is a shape, and a bar their geometric mean."

    def kind(row: Row) -> str:
        return next(name for name, most in BATCHES.items() if int(row["batch"]) <= most)

    lines = {name: [(kind(row), speed_up(row)) for row in rows] for name, rows in groups.items()}
    ticks = (0.5, 1, 2, 4, 8, 16)
    return Chart(title, 0.4, ticks=ticks, with_means=True, left=260).draw(list(BATCHES), lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("svg", type=Path)
    paths = parser.parse_args()
    groups: Groups = defaultdict(list)
    for row in csv.DictReader(paths.csv.read_text().splitlines()):
        length = "one step" if row["steps"] == "1" else f"{row['steps']} steps"
        groups[f"{row['cell'].upper()} {row['pass']} {row['dtype']}, {length}"].append(row)
    paths.svg.write_text(chart(groups))
    print(tables(groups))


if __name__ == "__main__":
    main()
