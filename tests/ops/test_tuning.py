"""The tuner's choices and its cache, with a stand-in for the GPU's clock."""

from types import SimpleNamespace

import pytest
import torch

from freqprior_fast.kernels.launch import compile_ahead, compiling
from freqprior_fast.ops import tuning

LIKE = SimpleNamespace(is_cpu=False, device=torch.device("cuda", 0), dtype=torch.float16)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """A candidate takes as many microseconds as it returns. Gives the list of all that were timed."""
    timed = []
    monkeypatch.setenv("FREQPRIOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
    monkeypatch.setattr(tuning, "microseconds", lambda run: timed.append(run) or run())
    tuning.timings.cache_clear()
    yield timed
    tuning.timings.cache_clear()


def failing(message):
    def run():
        raise RuntimeError(message)

    return run


def test_the_fastest_is_remembered_across_processes_until_there_is_a_new_candidate(timed):
    candidates = {"torch": lambda: 5, "triton a": lambda: 9, "cudnn": lambda: 3}
    assert tuning.run_fastest("problem", LIKE, candidates) == 3
    tuning.timings.cache_clear()
    timed.clear()
    assert tuning.run_fastest("problem", LIKE, candidates) == 3
    assert not timed
    assert tuning.run_fastest("problem", LIKE, candidates | {"triton b": lambda: 2}) == 2


def test_a_damaged_cache_is_measured_again(timed):
    tuning._path(LIKE.device).write_text('{"problem torch.float16": {"tor')
    assert tuning.run_fastest("problem", LIKE, {"torch": lambda: 5, "triton": lambda: 4}) == 4


def test_a_library_that_turns_a_shape_down_is_passed_over(timed):
    assert tuning.run_fastest("problem", LIKE, {"torch": lambda: 5, "cudnn": failing("no plan")}) == 5


@pytest.mark.parametrize(("name", "message"), [("triton", "a fault"), ("cublaslt 0", "ALLOC_FAILED")])
def test_our_faults_and_a_lack_of_memory_are_raised_and_not_remembered(timed, name, message):
    with pytest.raises(RuntimeError, match=message):
        tuning.run_fastest("problem", LIKE, {"torch": lambda: 5, name: failing(message)})
    assert tuning.run_fastest("problem", LIKE, {"torch": lambda: 5, name: lambda: 1}) == 1


def test_deterministic_mode_times_nothing(timed, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert tuning.run_fastest("problem", LIKE, {"torch": lambda: 1, "triton": lambda: 7}) == 7
    assert not timed


def test_compiling_ahead_tries_each_candidate_of_a_new_problem_and_times_none(timed):
    tried = []
    candidates = {
        "torch": lambda: tried.append("torch") or 5,
        "cudnn": failing("no plan"),
        "triton a": lambda: tried.append("a") or 9,
        "triton b": lambda: tried.append("b") or 2,
    }
    compile_ahead(lambda: tuning.run_fastest("problem", LIKE, candidates))
    assert set(tried) == {"torch", "a", "b"} and not timed
    assert tuning.run_fastest("problem", LIKE, candidates) == 2
    tried.clear()
    compile_ahead(lambda: tuning.run_fastest("problem", LIKE, candidates))
    assert tried == ["b"]


def test_a_network_is_rehearsed_once_for_each_shape():
    first_runs, passes = tuning.FirstRuns(kernels=True), []
    for size in (1, 1, 2, 1):
        assert first_runs(torch.ones(size), lambda x: passes.append(compiling.get()) or len(x)) == size
    assert passes == [True, False, False, True, False, False]


def test_kernels_run_again_after_ctrl_c_in_a_rehearsal():
    def interrupted(x):
        raise KeyboardInterrupt

    first_runs = tuning.FirstRuns(kernels=True)
    with pytest.raises(KeyboardInterrupt):
        first_runs(torch.ones(1), interrupted)
    assert first_runs(torch.ones(1), lambda x: compiling.get()) is False
