import itertools
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.demo import fit as fitting
from benchmarks.demo import train
from benchmarks.demo.architecture import build_pipeline
from freqprior_fast import demo
from tests.support import DEVICE


@pytest.fixture
def ticks(monkeypatch):
    """A clock that gains a second at each reading, so that no test depends on the machine's speed."""
    clock = SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(fitting, "time", clock)
    monkeypatch.setattr(train, "time", clock)


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_fit_finds_a_known_map_from_fresh_batches(ticks, graph):
    torch.manual_seed(0)
    model, want = torch.nn.Linear(8, 1, bias=False).to(DEVICE), torch.randn(8, device=DEVICE)

    def loss():
        x = torch.randn(2, 8, device=DEVICE)  # one batch alone cannot determine the map
        return (model(x)[:, 0] - x @ want).square().mean()

    fitting.fit(model, loss, peak_rate=0.05, deadline=1200, graph=graph)
    torch.testing.assert_close(model.weight[0], want, atol=0.01, rtol=0)


def test_fit_stops_at_a_loss_that_is_not_finite(ticks):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(FloatingPointError, match="lower the learning rate"):
        fitting.fit(model, lambda: model.weight.sum() * torch.nan, peak_rate=1, deadline=9, graph=False)


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors), f"{op} takes a tensor from the host"
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["vae", "unet"])
def test_a_captured_loss_exchanges_nothing_with_the_host(name):
    pipe = demo.load().to("meta")  # reading a value raises there
    pipe.text_encoder.forward = lambda ids: [torch.empty(*ids.shape, 32, device="meta")]
    loss = train.RECIPES[name].loss(pipe, 2)
    with NoHostTensors():
        loss().backward()
    assert all(parameter.grad is not None for parameter in getattr(pipe, name).parameters())


def test_the_shipped_model_has_the_scripts_architecture():
    built, shipped = build_pipeline(), demo.load()
    assert built.tokenizer.get_vocab() == shipped.tokenizer.get_vocab()
    for name in train.RECIPES:
        getattr(built, name).load_state_dict(getattr(shipped, name).state_dict())


def test_a_resumed_run_changes_only_the_parts_named(ticks, tmp_path):
    options = ["--seconds", "6", "--parts", "unet", "--samples", "1"]
    train.main([*options, "--resume", str(demo.FOLDER), "--output", str(tmp_path)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.zip", "samples.png"]
    with Image.open(tmp_path / "samples.png") as sheet:
        assert sheet.size == (8 * 64, 64)

    shutil.unpack_archive(tmp_path / "model.zip", tmp_path / "model")
    assert not any(str(demo.FOLDER) in path.read_text("utf-8") for path in tmp_path.rglob("*.json"))
    before, after = demo.load(), demo.load(tmp_path / "model")
    for name in train.RECIPES:
        pairs = zip(getattr(before, name).parameters(), getattr(after, name).parameters(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs) == (name != "unet")
