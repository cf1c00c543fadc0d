"""With no GPU, Triton's kernels run in its interpreter, and tests marked `gpu` are skipped."""

import os
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # the suite runs one worker a core
# Float32 results are compared at 1e-5, which TF32 convolutions miss on every path.
torch.backends.cudnn.allow_tf32 = False

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def loops_in_the_interpreter():
    """Triton 3.6's interpreter calls int() on a loop bound of shape (1,), which NumPy 2.4 refuses."""
    if torch.cuda.is_available() or not find_spec("triton") or not version("triton").startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_and_mend


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
