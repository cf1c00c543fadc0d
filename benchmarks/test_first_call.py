"""The first video of a new process with empty caches, compiling and tuning included.

The processes run side by side, as torch.compile takes minutes. torch.compile's cache is left in the usual
place (TORCHINDUCTOR_CACHE_DIR), where the other benchmarks find it; it must be empty beforehand.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from torch._inductor.runtime.cache_dir_utils import cache_dir

from benchmarks import models, timing
from benchmarks.rivals import RIVALS, pixels, video

pytestmark = pytest.mark.gpu
CASES = [
    (name, rival) for rival in RIVALS if rival == "ours" or "compile" in rival for name in models.FAMILIES
]


@pytest.fixture(scope="module")
def processes(request, tmp_path_factory):
    assert not any(Path(cache_dir()).iterdir()), "set TORCHINDUCTOR_CACHE_DIR to an empty folder"
    chosen = [item.callspec.params["case"] for item in request.session.items if item.path == Path(__file__)]
    started = {}
    for name, rival in chosen:
        empty = tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp())
        caches = {"FREQPRIOR_CACHE_DIR": empty, "TRITON_CACHE_DIR": empty} if rival == "ours" else {}
        command = [sys.executable, "-m", "benchmarks.test_first_call", name, rival]
        started[name, rival] = subprocess.Popen(
            command, env=os.environ | caches, stdout=subprocess.PIPE, text=True
        )
    yield started
    for process in started.values():
        process.kill()


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_first_call(processes, record, case):
    output = processes[case].communicate()[0]
    assert processes[case].returncode == 0
    record(
        {"case": f"first call {case[0]}", "rival": case[1], "median": float(output.split()[-1]), "rounds": 1}
    )


if __name__ == "__main__":
    family = models.FAMILIES[sys.argv[1]]
    with RIVALS[sys.argv[2]](models.load(family.name, None, timing.DEVICE, timing.DTYPE)[0]) as generate:
        frames, seconds = timing.stopwatch(lambda: video(generate, **family.settings))
    assert pixels(frames).std() > 1
    print(round(seconds, 1))
