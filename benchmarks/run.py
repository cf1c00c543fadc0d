"""Run the GPU tests and benchmarks, offline, in parts of under nine minutes: `python -m benchmarks.run`.

The first part holds what matters most. Results are written case by case, and a part stops at its time limit.
"""

import argparse
import subprocess
import sys
import time

LIMIT = 530  # seconds
VIDEOS, REFINE = "benchmarks/test_videos.py", "benchmarks/test_refine.py"
HEADLINE = "ours or (reference and not compile and not xformers)"
PARTS = {
    "main": [
        ["tests", "-n", "8"],
        [VIDEOS, "-k", HEADLINE],
        [REFINE, "benchmarks/test_kernels.py", "benchmarks/test_denoiser.py", "-k", "not compiled"],
    ],
    "first-call": [["benchmarks/test_first_call.py"]],
    "animatediff": [[VIDEOS, "-k", "animatediff"]],
    "modelscope": [[VIDEOS, "-k", "modelscope"]],
    "sweep": [["benchmarks/test_sweep.py"], ["benchmarks/test_interfaces.py"], [REFINE]],
}


def run_part(name: str, extra: list[str]) -> bool:
    deadline, passed = time.monotonic() + LIMIT, True
    for arguments in PARTS[name]:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            *arguments,
            *(extra if arguments[0] != "tests" else []),
        ]
        try:
            passed &= subprocess.run(command, timeout=deadline - time.monotonic()).returncode == 0
        except subprocess.TimeoutExpired:
            print(f"{name} reached its limit of {LIMIT} s; the finished cases are saved", file=sys.stderr)
            return False
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the benchmarks.")
    parser.add_argument("part", nargs="?", choices=[*PARTS, "all"], default="main")
    options, extra = parser.parse_known_args()
    outcomes = [run_part(name, extra) for name in PARTS if options.part in (name, "all")]
    sys.exit(not all(outcomes))
