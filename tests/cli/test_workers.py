"""Real processes on the CPU: a run is killed, and two torchrun workers over loopback finish it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import pipelines

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.gif")}


def test_two_workers_finish_a_killed_run_with_the_videos_of_one(cli):
    pipelines.animatediff().save_pretrained("model")
    Path("prompts.txt").write_text("a cat\na dog\nan owl\n")
    words = "generate --prompts prompts.txt --videos-per-prompt 4 --model model --device cpu --format gif"
    words = [*words.split(), "--frames", "4", "--steps", "4", "-o"]
    one, two = Path("one"), Path("two")
    assert cli(*words, one).status == 0

    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command = ["-m", "freqprior_fast", *words, two]
    with subprocess.Popen([sys.executable, *command], env=environment, stdout=subprocess.PIPE) as run:
        for _ in range(3):
            run.stdout.readline()
        run.kill()
    survivors = stamps(two)
    assert 3 <= len(survivors) < 12

    command = [*TORCHRUN, *LOOPBACK, *command]
    resumed = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert resumed.returncode == 0, resumed.stderr
    assert "worker 1 of 2" in resumed.stderr
    assert "worker 2 of 2" in resumed.stderr
    assert survivors.items() < stamps(two).items()
    assert sorted([*survivors, *(Path(line).name for line in resumed.stdout.split())]) == sorted(stamps(one))
    for name in stamps(one):
        assert (two / name).read_bytes() == (one / name).read_bytes()
