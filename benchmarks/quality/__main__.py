"""Score every prior on the demo model. docs/demo.md gives the method."""

import argparse
import hashlib
import json
import time
from pathlib import Path
from typing import Any, get_args

import diffusers
import torch

from benchmarks.demo.clips import SUBJECTS
from benchmarks.quality import RESULTS
from benchmarks.quality.cases import CASES
from benchmarks.quality.measure import measure
from benchmarks.quality.tables import markdown
from freqprior_fast import demo
from freqprior_fast.config import Backend, DenoiserChoice


def weights_digest(folder: Path) -> str:
    """Ties the results to the weights that they were measured on."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.rglob("*.safetensors"))))).hexdigest()


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--pairs", type=int, default=3 * len(SUBJECTS), help="prompt-and-seed pairs")
    parser.add_argument("--batch", type=int, default=3 * len(SUBJECTS) if gpu else 8)
    parser.add_argument("--model", type=Path, default=demo.FOLDER, metavar="FOLDER")
    parser.add_argument("--output", type=Path, default=RESULTS, metavar="FILE")
    # Never "auto", so that the results say what ran.
    parser.add_argument("--denoiser", choices=sorted({*get_args(DenoiserChoice)} - {"auto"}), default="stock")
    parser.add_argument("--backend", choices=sorted({*get_args(Backend)} - {"auto"}), default="torch")
    args = parser.parse_args()
    if args.pairs < 2 or args.batch < 1:
        parser.error(f"--pairs is {args.pairs} and --batch is {args.batch}; pass at least 2 and 1")

    pipe = demo.load(args.model).to("cuda" if gpu else "cpu")
    pipe.set_progress_bar_config(disable=True)
    # A batch this large is not bound by launches, so a graph would gain nothing.
    path = {"denoiser": args.denoiser, "backend": args.backend, "cuda_graph": False}
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if gpu else "a CPU",
        "versions": {"torch": torch.__version__, "diffusers": diffusers.__version__},
        "weights_sha256": weights_digest(args.model),
        "settings": demo.SETTINGS,
        "path": path,
        "pairs": args.pairs,
        "rows": [],
    }
    # Rows go to a second file as they come, so a run that is cut short spoils no earlier results.
    partial = args.output.with_suffix(".partial.json")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    start = time.monotonic()
    for row in measure(pipe, CASES, pairs=args.pairs, batch=args.batch, path=path):
        results["rows"].append(row)
        partial.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{time.monotonic() - start:5.0f} s  {row['table']}: {row['name']}", flush=True)
    partial.replace(args.output)
    print(markdown(results))


if __name__ == "__main__":
    main()
