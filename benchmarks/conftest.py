"""Options and fixtures of the suite. docs/performance.md gives the method."""

import subprocess
from pathlib import Path

import pytest
import torch

from benchmarks import results
from benchmarks.timing import DEVICE, DTYPE


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=results.FOLDER, help="the folder of results files")
    parser.addoption("--commit", help="the commit to record, where there is no git checkout to ask")
    parser.addoption(
        "--checkpoint",
        action="append",
        default=[],
        metavar="FAMILY=FOLDER",
        help="real weights for animatediff or modelscope, as saved by save_pretrained",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def record(pytestconfig):
    command = ["git", "describe", "--always", "--dirty"]
    commit = pytestconfig.getoption("commit") or subprocess.check_output(command, text=True).strip()
    return lambda row: results.record(pytestconfig.getoption("results"), row | {"commit": commit})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Record each case that passes. It names itself in `benchmark.group` and `extra_info["rival"]`."""
    yield
    if (benchmark := item.funcargs.get("benchmark")) and benchmark.stats:
        extra, stats = dict(benchmark.extra_info), benchmark.stats.stats
        calls = extra.pop("calls", 1)
        seconds = {
            name: float(f"{getattr(stats, name) / calls:.5g}") for name in ("median", "min", "max", "iqr")
        }
        item.funcargs["record"](
            {"case": benchmark.group, "rival": extra.pop("rival"), **seconds, "rounds": stats.rounds, **extra}
        )


@pytest.fixture(scope="session")
def pipelines(pytestconfig):
    """Gives a family's pipeline. One is alive at a time, so that peak memory is that pipeline's own."""
    from benchmarks import models

    checkpoints = dict(option.split("=", 1) for option in pytestconfig.getoption("checkpoint"))
    alive = {}

    def get(family, dtype=DTYPE):
        if (family, dtype) not in alive:
            alive.clear()
            torch.compiler.reset()
            alive[family, dtype] = models.load(family.name, checkpoints.get(family.name), DEVICE, dtype)[0]
        return alive[family, dtype]

    return get
