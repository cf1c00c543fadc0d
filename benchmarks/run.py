"""Run the GPU tests and benchmarks, offline, in parts of under nine minutes: `python -m benchmarks.run`.

The first part holds what matters most. Results are written case by case, and a part stops at its time limit.
"""

import argparse
import contextlib
import math
import os
import signal
import subprocess
import sys
import time

LIMIT = 530  # seconds
VIDEOS, REFINE, FIRST = (f"benchmarks/test_{name}.py" for name in ("videos", "refine", "first_call"))
PARTS = {
    "main": [
        [VIDEOS, "-k", "(ours or reference) and not (compile or xformers or iterations)"],
        ["tests", "-n", "auto"],
        [REFINE, "benchmarks/test_kernels.py", "benchmarks/test_denoiser.py", "-k", "not compiled"],
    ],
    "first-call": [[FIRST, "-k", "not autotune"]],
    "animatediff": [[VIDEOS, "-k", "animatediff and not autotune"]],
    "modelscope": [[VIDEOS, "-k", "modelscope and not autotune"]],
    "sweep": [["benchmarks/test_sweep.py"], ["benchmarks/test_interfaces.py"], [REFINE]],
}
UNLIMITED = {"max-autotune": [[VIDEOS, "-k", "autotune or ours"]]}


def passes(arguments: list[str], deadline: float) -> bool:
    """One pytest run. Whatever it has started ends with it, so that nothing disturbs the next."""
    with subprocess.Popen([sys.executable, "-m", "pytest", "-q", *arguments], process_group=0) as process:
        try:
            return process.wait(None if deadline == math.inf else deadline - time.monotonic()) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_part(name: str, extra: list[str]) -> bool:
    deadline = time.monotonic() + LIMIT if name in PARTS else math.inf
    try:
        runs = (PARTS | UNLIMITED)[name]
        outcomes = [passes(run if run[0] == "tests" else run + extra, deadline) for run in runs]
    except subprocess.TimeoutExpired:
        print(f"\n{name} reached its limit of {LIMIT} s; the finished cases are saved", file=sys.stderr)
        return False
    return all(outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the benchmarks.")
    parser.add_argument("part", nargs="?", choices=[*PARTS, "all", *UNLIMITED], default="main")
    options, extra = parser.parse_known_args()
    outcomes = [run_part(name, extra) for name in (PARTS if options.part == "all" else [options.part])]
    sys.exit(not all(outcomes))
