import os
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from freqprior_fast.cli import main, models, renderer


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)

    def run(*words):
        capsys.readouterr()
        try:
            status = main([os.fspath(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def fake(monkeypatch):
    """Replaces the model, for tests of what surrounds it. Its frames are noise from the seed."""
    state = SimpleNamespace(loads=0, made=[], fingerprint="first", before_each=lambda: None)

    def load(*_):
        state.loads += 1
        return SimpleNamespace(set_progress_bar_config=lambda **_: None)

    def render(prompt, seed):
        state.before_each()
        state.made.append((prompt, seed))
        return np.random.default_rng(seed).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)

    monkeypatch.setattr(models, "load", load)
    monkeypatch.setattr(models, "fingerprint", lambda _: state.fingerprint)
    monkeypatch.setattr(renderer, "Renderer", lambda *_, **__: SimpleNamespace(render=render, summary=""))
    return state
