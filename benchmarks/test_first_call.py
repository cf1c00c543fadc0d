"""The first video of a new process with empty caches, compiling and tuning included.

The processes run side by side, as torch.compile takes minutes. Its cache stays in TORCHINDUCTOR_CACHE_DIR,
which must be empty beforehand; the other benchmarks then find it there.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch._inductor.runtime.cache_dir_utils import cache_dir

from benchmarks import models, timing
from benchmarks.rivals import RIVALS, pixels, video

pytestmark = pytest.mark.gpu
SLOWEST_LAST = ["ours", "reference, torch.compile reduce-overhead", "reference, torch.compile max-autotune"]
CASES = [(name, rival) for rival in SLOWEST_LAST for name in models.FAMILIES]


@pytest.fixture(scope="module")
def processes(request, tmp_path_factory):
    assert not any(Path(cache_dir()).iterdir()), "set TORCHINDUCTOR_CACHE_DIR to an empty folder"
    chosen = {item.callspec.params["case"] for item in request.session.items if item.path == Path(__file__)}
    started = {}
    for name, rival in chosen:
        empty = str(tmp_path_factory.mktemp("cache"))
        caches = {"FREQPRIOR_CACHE_DIR": empty, "TRITON_CACHE_DIR": empty} if rival == "ours" else {}
        command = [sys.executable, "-m", "benchmarks.test_first_call", name, rival]
        started[name, rival] = subprocess.Popen(
            command, env=os.environ | caches, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
    yield started
    for process in started.values():
        process.kill()


def next_figure(process):
    return float(next(line for line in process.stdout if line.startswith("seconds")).split()[1])


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_first_call(processes, record, case):
    record(
        {
            "case": f"first call {case[0]}",
            "rival": case[1],
            "median": next_figure(processes[case]),
            "rounds": 1,
        }
    )


@pytest.mark.parametrize("case", CASES[len(models.FAMILIES) :], ids=" ".join)
def test_later_call(processes, record, case):
    """A warm video in each compiling process in turn, which shows torch.compile's fastest mode."""
    processes[case].stdin.close()
    record(
        {
            "case": f"later call {case[0]}",
            "rival": case[1],
            "median": next_figure(processes[case]),
            "rounds": 1,
        }
    )


if __name__ == "__main__":
    pipe, settings = models.load(sys.argv[1], None, timing.DEVICE, timing.DTYPE)

    def time_one(generate):
        frames, seconds = timing.stopwatch(lambda: video(generate, **settings))
        assert pixels(frames).std() > 1
        print(f"seconds {seconds:.3f}", flush=True)

    with RIVALS[sys.argv[2]](pipe) as generate:
        time_one(generate)
        if sys.argv[2] != "ours":
            sys.stdin.read()
            video(generate, **settings | {"num_inference_steps": 2})  # the decoder's graph is recorded now
            time_one(generate)
