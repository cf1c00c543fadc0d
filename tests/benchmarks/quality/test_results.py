import json

import pytest
import torch

from benchmarks.quality.cases import CASES, FULL_SEARCH, GAUSSIAN, SHORT_SEARCH, Case
from benchmarks.quality.measure import low_frequencies, measure
from benchmarks.quality.statistics import estimate
from benchmarks.quality.tables import markdown
from freqprior_fast import demo
from freqprior_fast.config import Method, Options
from tests.support import DEVICE


def test_the_interval_of_normal_values_is_1_96_standard_errors():
    values = 3 + torch.randn(400, generator=torch.Generator().manual_seed(1))
    mean, half = values.mean().item(), 1.96 * values.std().item() / 20
    assert estimate(values) == pytest.approx(
        {"mean": mean, "low": mean - half, "high": mean + half}, abs=0.01
    )


def test_low_frequencies_keep_a_constant_and_drop_a_checkerboard():
    checkerboard = (-1.0) ** torch.arange(8).expand(1, 1, 8, 8, 8)
    assert low_frequencies(torch.ones(1, 1, 8, 8, 8)).norm() == pytest.approx(512)
    assert low_frequencies(checkerboard).norm() < 0.01


def test_the_cases_are_valid_and_cover_every_prior():
    assert {Options(**case.options).method for case in CASES} == {*Method.__args__}


def test_rows_are_paired_by_seed_and_drawn_as_tables(monkeypatch):
    quick = [Case(case.table, case.name, case.options, steps=3) for case in (GAUSSIAN, FULL_SEARCH)]
    monkeypatch.setattr("benchmarks.quality.measure.GAUSSIAN", quick[0])
    monkeypatch.setattr("benchmarks.quality.measure.FULL_SEARCH", quick[1])
    # With no refinement this is the Gaussian video again, if and only if it has the same seeds.
    unrefined = Case(SHORT_SEARCH, "none", {"iterations": 0}, steps=3)
    path = {"denoiser": "stock", "backend": "torch", "cuda_graph": False}
    rows = list(measure(demo.load().to(DEVICE), [*quick, unrefined], pairs=2, batch=1, path=path))
    gaussian, full, again = rows

    assert [row["denoiser_calls"] for row in rows] == [3, 7, 3]
    assert again["minus_gaussian"]["motion"] == {"mean": 0, "low": 0, "high": 0}
    assert full["minus_gaussian"]["motion"]["mean"] == pytest.approx(
        full["scores"]["motion"]["mean"] - gaussian["scores"]["motion"]["mean"], abs=1e-5
    )
    assert again["distance_to_full_search"]["low_frequencies"]["low"] > 0.1

    results = {"device": "a CPU", "versions": {"torch": "2"}, "pairs": 2, "rows": rows}
    lines = markdown(json.loads(json.dumps(results))).splitlines()
    scores, differences, distances = (line for line in lines if line.startswith("| search_steps: none | 3 |"))
    assert f"| {again['scores']['motion']['mean']:.2f} (" in scores
    assert "| +0.00 (+0.00, +0.00) |" in differences
    assert "**" not in differences
    assert f"| {again['distance_to_full_search']['video']['mean']:.4f} (" in distances
