"""Turn VBench's per-dimension results into Quality, Semantic and Total (the paper's Eq. 63).

    python benchmarks/vbench_score.py evaluation_results/ [--weights paper]

The ranges and VBench's weights are those of github.com/Vchitect/VBench, scripts/constant.py, at 45e79ec.
"""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

# Each dimension's empirical (minimum, maximum), which map to 0 and 1.
QUALITY = {
    "subject_consistency": (0.1462, 1.0),
    "background_consistency": (0.2615, 1.0),
    "temporal_flickering": (0.6293, 1.0),
    "motion_smoothness": (0.706, 0.9975),
    "dynamic_degree": (0.0, 1.0),
    "aesthetic_quality": (0.0, 1.0),
    "imaging_quality": (0.0, 1.0),
}
SEMANTIC = {
    "object_class": (0.0, 1.0),
    "multiple_objects": (0.0, 1.0),
    "human_action": (0.0, 1.0),
    "color": (0.0, 1.0),
    "spatial_relationship": (0.0, 1.0),
    "scene": (0.0, 0.8222),
    "appearance_style": (0.0009, 0.2855),
    "temporal_style": (0.0, 0.364),
    "overall_consistency": (0.0, 0.364),
}
# Every other dimension weighs 1. The paper's are from its Appendix E.
WEIGHTS = {"vbench": {"dynamic_degree": 0.5}, "paper": {"aesthetic_quality": 2.0}}


def read_results(paths: Iterable[Path]) -> dict[str, float]:
    """Each dimension's score, from files of {dimension: [score, per-video details]} or folders of them."""
    scores: dict[str, float] = {}
    origins: dict[str, Path] = {}
    for path in paths:
        for file in sorted(path.rglob("[!.]*_eval_results.json")) if path.is_dir() else [path]:
            try:
                found = {name: float(result[0]) for name, result in json.loads(file.read_bytes()).items()}
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise ValueError(f"{file} is not one of VBench's *_eval_results.json files") from error
            for name, value in found.items():
                if not 0 <= value <= 1:
                    raise ValueError(f"{file} gives {name} as {value}; pass VBench's raw scores, in [0, 1]")
                if scores.setdefault(name, value) != value:
                    raise ValueError(f"{origins[name]} and {file} disagree on {name}; pass one run's results")
                origins[name] = file
    return scores


def summarise(scores: Mapping[str, float], weights: Mapping[str, float]) -> dict[str, float]:
    """Weighted means of the normalised dimensions, from 0 to 100. Total = (4 · Quality + Semantic) / 5."""
    if missing := [name for name in QUALITY | SEMANTIC if name not in scores]:
        raise ValueError(f"there is no result for {', '.join(missing)}; evaluate all 16 dimensions")

    def mean(ranges: Mapping[str, tuple[float, float]]) -> float:
        total = sum(weights.get(d, 1) * (scores[d] - low) / (high - low) for d, (low, high) in ranges.items())
        return 100 * total / sum(weights.get(d, 1) for d in ranges)

    quality, semantic = mean(QUALITY), mean(SEMANTIC)
    return {"Quality": quality, "Semantic": semantic, "Total": (4 * quality + semantic) / 5}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Quality, Semantic and Total from VBench's results.")
    parser.add_argument("results", nargs="+", type=Path, help="*_eval_results.json files, or their folder")
    parser.add_argument("--weights", choices=list(WEIGHTS), default="vbench", help="(default: vbench)")
    args = parser.parse_args(argv)
    try:
        summary = summarise(read_results(args.results), WEIGHTS[args.weights])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for name, value in summary.items():
        print(f"{name:<9}{value:6.2f}")


if __name__ == "__main__":
    main()
