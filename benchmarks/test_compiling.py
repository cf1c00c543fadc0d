"""Compiling the kernels with an empty cache, which is most of a first call. It needs no GPU."""

import os
import subprocess
import sys

import pytest

from benchmarks import models

CORES = {"on one core": 1, "on all cores": None}


@pytest.mark.parametrize("rival", CORES)
@pytest.mark.parametrize("name", models.FAMILIES)
def test_compiling(record, tmp_path, name, rival):
    cores = sorted(os.sched_getaffinity(0))[: CORES[rival]]
    seconds = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.offline", name],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"},
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    assert any(tmp_path.glob("*/matmul_kernel.cubin"))
    record({"case": f"compiling {name}", "rival": rival, "median": round(float(seconds), 2), "rounds": 1})
