"""Compiling ahead, with the real compiler. That takes a process without the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import gc, warnings
import torch, triton
from benchmarks.offline import check_compiled, pretend
from freqprior_fast.kernels.add import add_
from freqprior_fast.kernels.launch import compile_ahead

def work():
    for width in (1, 2, 4, 8):
        x = torch.empty(16, width, device="meta")
        add_(x, x[0], x)

def killed(*args):
    warnings.simplefilter("ignore")  # as a thread that restores another's filters does
    collecting.append(gc.isenabled())
    raise RuntimeError("the compiler was killed")

built, collecting, filters = pretend(90), [], list(warnings.filters)
driver = triton.runtime.driver.active
launcher, driver.launcher_cls = driver.launcher_cls, killed
compile_ahead(work)
assert not built and collecting == [False] * 4
assert warnings.filters == filters and gc.isenabled()

driver.launcher_cls = launcher
compile_ahead(work)
assert len(built) == 4
check_compiled(work)
"""


def test_a_failed_build_is_tried_again_and_leaves_no_trace():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.check_call([sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[2], env=environment)
