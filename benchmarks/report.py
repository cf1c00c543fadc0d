"""Draw the docs' tables and chart from benchmarks/results/: `python -m benchmarks.report`.

Each table replaces what stands between its `<!-- name -->` and `<!-- /name -->` lines.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.results import FOLDER, Row

ROOT = Path(__file__).parents[1]
MODELS = {"animatediff": "AnimateDiff", "modelscope": "ModelScope"}
PAPER_SHAPES = ("animatediff", "modelscope", "videocrafter")
APPROXIMATE = "ours, search_steps=6 (approximate)"
MISSING = "not measured"


@dataclass(frozen=True)
class Results:
    device: str
    versions: dict[str, str]
    rows: list[Row]

    def cases(self, prefix: str) -> dict[str, dict[str, Row]]:
        """The rows of the cases that start with `prefix`, by the rest of the name and then by rival."""
        found: dict[str, dict[str, Row]] = {}
        for row in self.rows:
            if row["case"].startswith(prefix):
                found.setdefault(row["case"].removeprefix(prefix).strip(), {})[row["rival"]] = row
        return found


def load() -> list[Results]:
    """GPUs first."""
    files = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))]
    return sorted(
        (Results(**file) for file in files if file.keys() == {"device", "versions", "rows"}),
        key=lambda r: "CPU" in r.device,
    )


def table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    head = list(head)
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) if len(lines) > 2 else ""


def seconds(row: Row | None, spread: bool = False) -> str:
    if row is None:
        return MISSING
    unit, scale = next(((u, s) for u, s in [("s", 1), ("ms", 1e3)] if row["median"] * s >= 1), ("µs", 1e6))
    half = f" ± {(row['max'] - row['min']) / 2 * scale:.2f}" if spread and row["rounds"] > 1 else ""
    return f"{row['median'] * scale:#.3g}".rstrip(".") + f"{half} {unit}"


def fastest(rivals: dict[str, Row], word: str) -> Row | None:
    return min(
        (row for name, row in rivals.items() if word in name), key=lambda row: row["median"], default=None
    )


def ratio(slow: Row | None, fast: Row | None) -> float | None:
    return slow["median"] / fast["median"] if slow and fast else None


def times(slow: Row | None, fast: Row | None) -> str:
    return f"{value:.2f}x" if (value := ratio(slow, fast)) else MISSING


def headline(results: Results) -> str:
    videos = [results.cases("video").get(name, {}) for name in MODELS]
    rows = {
        "reference FreqPrior": lambda v: v.get("reference"),
        "reference under torch.compile": lambda v: fastest(v, "compile"),
        "**freqprior-fast**": lambda v: v.get("ours"),
        "freqprior-fast, `search_steps=6` (approximate)": lambda v: v.get(APPROXIMATE),
        "a plain diffusers video, with no prior": lambda v: v.get("plain stock video"),
    }
    cells = [
        [name, *(f"{seconds(pick(v))} ({times(v.get('reference'), pick(v))})" for v in videos)]
        for name, pick in rows.items()
    ]
    return table([f"one video on an {results.device}", *MODELS.values()], cells)


def videos(results: Results) -> str:
    def memory(row: Row) -> str:
        return f"{row['allocated_gb']} / {row['reserved_gb']}" if "allocated_gb" in row else ""

    rows = [
        [
            f"{case}: {rival}",
            seconds(row, spread=True),
            times(rivals.get("reference"), row),
            row.get("distance", ""),
            memory(row),
            row.get("packed_gb", ""),
        ]
        for case, rivals in results.cases("video").items()
        for rival, row in rivals.items()
    ]
    return table(
        ["video", "time", "speed-up", "distance", "peak GB, allocated / reserved", "packed GB"], rows
    )


def by_model(results: Results, prefix: str, cell: Callable[[Row], str]) -> str:
    cases = [results.cases(prefix).get(name, {}) for name in MODELS]
    rivals = dict.fromkeys(rival for case in cases for rival in case)
    return table(
        [prefix, *MODELS.values()], [[r, *(cell(c[r]) if r in c else MISSING for c in cases)] for r in rivals]
    )


def kernels(results: Results) -> str:
    def share(row: Row) -> str:
        kind = "bandwidth" if "bandwidth_share" in row else "matmul"
        return f"{row[f'{kind}_share']:.0%} of {kind}"

    rows = [
        [case, seconds(r["torch"]), seconds(r["ours"]), share(r["ours"])]
        for case, r in results.cases("kernel").items()
    ]
    return table(["op", "torch", "ours", "share of the ceiling"], rows)


def refinement(results: Results) -> str:
    cases = results.cases("refine")
    rivals = list(dict.fromkeys(rival for case in cases.values() for rival in case))
    return table(
        ["refinement", *rivals],
        [[case, *(seconds(r.get(name)) for name in rivals)] for case, r in cases.items()],
    )


def sweep(results: Results) -> str:
    rows = [
        [
            case,
            seconds(r.get("reference")),
            seconds(r.get("ours")),
            times(r.get("reference"), r.get("ours")),
            f"{r['ours']['new_shape_seconds']} s" if "ours" in r else MISSING,
        ]
        for case, r in results.cases("sweep").items()
    ]
    return table(["AnimateDiff, 4 steps", "reference", "ours", "speed-up", "a first, 2-step call"], rows)


def interfaces(results: Results) -> str:
    rows = [
        [f"prior of the demo model: {name}", seconds(row)]
        for name, row in results.cases("prior").get("demo", {}).items()
    ]
    rows += [
        [f"new process: {name}", seconds(row)] for name, row in results.cases("command").get("", {}).items()
    ]
    return table(["way in", "time"], rows)


def measurements(results: Results) -> str:
    commits = ", ".join(sorted({row["commit"] for row in results.rows}))
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    parts = [
        f"### {results.device}\n\n{versions}. Commits: {commits}.",
        videos(results),
        by_model(results, "first call", seconds),
        by_model(results, "later call", seconds),
        by_model(
            results,
            "denoiser",
            lambda row: f"{seconds(row)}, {row['matmul_share']:.0%} of matmul, error {row['error']:.1e}",
        ),
        kernels(results),
        refinement(results),
        sweep(results),
        interfaces(results),
    ]
    return "\n\n".join(filter(None, parts))


def targets(everything: list[Results]) -> str:
    gpu, cpu = everything[0], everything[-1]
    rows = []

    def add(name: str, target: float, values: Iterable[float | None], form: str = "{:.2f}x") -> None:
        found = sorted(value for value in values if value)
        shown = " to ".join(dict.fromkeys(form.format(value) for value in found[:1] + found[-1:])) or MISSING
        rows.append(
            [
                name,
                form.format(target),
                shown,
                "" if not found else "met" if found[0] >= target else "**missed**",
            ]
        )

    for name, over_reference, over_compiled in [("animatediff", 2.3, 1.5), ("modelscope", 2.8, 1.6)]:
        video, first = (gpu.cases(prefix).get(name, {}) for prefix in ("video", "first call"))
        add(
            f"{MODELS[name]} against the reference",
            over_reference,
            [ratio(video.get("reference"), video.get("ours"))],
        )
        add(
            f"{MODELS[name]} against torch.compile",
            over_compiled,
            [ratio(fastest(video, "compile"), video.get("ours"))],
        )
        rival = fastest(video, "compile")
        add(
            f"{MODELS[name]}, first call against torch.compile's",
            3,
            [ratio(rival and first.get(rival["rival"]), first.get("ours"))],
        )
    video = gpu.cases("video").get("animatediff", {})
    add(
        "`search_steps=6` against the reference", 3.4, [ratio(video.get("reference"), video.get(APPROXIMATE))]
    )
    add(
        "`search_steps=6` against torch.compile",
        2.2,
        [ratio(fastest(video, "compile"), video.get(APPROXIMATE))],
    )
    swept = {case: ratio(r.get("reference"), r.get("ours")) for case, r in gpu.cases("sweep").items()}
    base = swept.pop("the paper's size", None)
    add(
        "untuned cases, share of the paper's speed-up",
        0.8,
        [value / base for value in swept.values() if value and base],
        "{:.0%}",
    )
    paper = [r for case, r in gpu.cases("refine").items() if case.startswith(PAPER_SHAPES)]
    add("refinement at the paper's shapes", 10, [ratio(r.get("reference"), r.get("cuda")) for r in paper])
    add("refinement against torch.compile", 2, [ratio(fastest(r, "compiled"), r.get("cuda")) for r in paper])
    add(
        "refinement at batch 64",
        5,
        [ratio(r.get("reference"), r.get("cuda")) for r in gpu.cases("refine batch64").values()],
    )
    add(
        "memory-bound kernels, share of copy bandwidth",
        0.75,
        [r["ours"].get("bandwidth_share") for r in gpu.cases("kernel").values()],
        "{:.0%}",
    )
    add(
        "CPU: whole video",
        1.15,
        [ratio(r.get("reference"), r.get("ours")) for r in cpu.cases("video").values()],
    )
    supplied = [r for case, r in cpu.cases("refine").items() if "supplied" in case]
    add("CPU: refinement, noise supplied", 3, [ratio(r.get("reference"), r.get("torch")) for r in supplied])
    return table(["", "target", "measured", ""], rows)


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(2), MODELS.items(), strict=True):
        rows = sorted(results.cases("video").get(name, {}).values(), key=lambda row: row["median"])
        colours = ["#d9622b" if row["rival"].startswith("ours") else "#9aa5b1" for row in rows]
        bars = axes.barh([row["rival"] for row in rows], [row["median"] for row in rows], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_title(f"{title}: seconds a video, {results.device}", loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def pages() -> dict[Path, str]:
    """What each page with tables should say."""
    from benchmarks import costs
    from benchmarks.quality import tables

    everything = load()
    blocks = {
        "costs": costs.table(),
        "headline": headline(everything[0]),
        "targets": targets(everything),
        "measurements": "\n\n".join(map(measurements, everything)),
        "search_steps": tables.search_steps_markdown(json.loads((FOLDER / "search_steps.json").read_text())),
        "quality": tables.markdown(json.loads((FOLDER / "quality.json").read_text())),
    }

    def fill(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{blocks[found[1]].strip()}\n<!-- /{found[1]} -->"

    marked = re.compile(rf"<!-- ({'|'.join(blocks)}) -->.*?<!-- /\1 -->", re.DOTALL)
    return {
        path: marked.sub(fill, path.read_text())
        for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
    chart(load()[0], ROOT / "docs" / "speed.png")
