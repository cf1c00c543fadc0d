import pytest

from benchmarks import run


@pytest.mark.parametrize(
    ("body", "limit", "passed"),
    [("pass", 60, True), ("assert False", 60, False), ("__import__('time').sleep(600)", 1, False)],
)
def test_a_part_passes_fails_or_stops_at_its_limit(monkeypatch, tmp_path, body, limit, passed):
    (tmp_path / "test_one.py").write_text(f"def test_one():\n    {body}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(run, "PARTS", {"main": [["test_one.py"]]})
    assert run.run_part("main", [], limit) is passed
