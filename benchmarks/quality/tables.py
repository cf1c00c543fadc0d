"""The results as Markdown: `python -m benchmarks.quality.tables [FILE]`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.quality import RESULTS
from benchmarks.quality.statistics import Estimate

# For each score: its heading, its scale and its decimals.
COLUMNS = {
    "colour": ("colour, %", 100, 1),
    "shape": ("shape, %", 100, 1),
    "direction": ("direction, %", 100, 1),
    "consistency": ("consistency, %", 100, 2),
    "motion": ("motion, px a frame", 1, 2),
    "jitter": ("jitter, px", 1, 3),
}


def interval(value: Estimate, scale: float, decimals: int, sign: str = "") -> str:
    mean, low, high = (
        f"{scale * x:{sign}.{decimals}f}" for x in (value["mean"], value["low"], value["high"])
    )
    return f"{mean} ({low}, {high})"


def table(title: str, headings: Iterable[str], rows: Iterable[tuple[dict[str, Any], list[str]]]) -> str:
    header = ["", "calls", *headings]
    lines = [header, [":--", *["--:"] * (len(header) - 1)]]
    for row, cells in rows:
        name = row["name"] if row["table"] == "Priors" else f"{row['table']}: {row['name']}"
        lines.append([name, str(row["denoiser_calls"]), *cells])
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(line)} |" for line in lines)])


def markdown(results: dict[str, Any]) -> str:
    """Three tables: the scores, their paired differences from Gaussian noise, and the short searches."""
    rows, headings = results["rows"], [heading for heading, _, _ in COLUMNS.values()]

    def scores(row: dict[str, Any]) -> list[str]:
        return [interval(row["scores"][name], *form) for name, (_, *form) in COLUMNS.items()]

    def differences(row: dict[str, Any]) -> list[str]:
        cells = []
        for name, (_, scale, decimals) in COLUMNS.items():
            value = row["minus_gaussian"][name]
            text = interval(value, scale, decimals, "+")
            cells.append(text if value["low"] <= 0 <= value["high"] else f"**{text}**")
        return cells

    def distances(row: dict[str, Any]) -> list[str]:
        return [interval(row["distance_to_full_search"][name], 1, 4) for name in ("video", "low_frequencies")]

    parts = [
        f"Means over {results['pairs']} prompt-and-seed pairs, with 95% bootstrap intervals. Measured on "
        f"{results['device']} with torch {results['versions']['torch']}. A difference is bold where its "
        "interval excludes zero.",
        table("Scores", headings, ((row, scores(row)) for row in rows)),
        table(
            "Paired differences from Gaussian noise",
            headings,
            ((row, differences(row)) for row in rows if row["name"] != "Gaussian"),
        ),
        table(
            "Distance to the full search",
            ["video", "prior's low frequencies"],
            ((row, distances(row)) for row in rows if "distance_to_full_search" in row and row["options"]),
        ),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1] if sys.argv[1:] else RESULTS).read_bytes())), end="")
