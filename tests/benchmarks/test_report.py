import json

from benchmarks import report, results


def test_the_docs_show_the_committed_results():
    assert [path.name for path, text in report.pages().items() if path.read_text() != text] == []


def test_a_new_run_replaces_its_own_rows_only(tmp_path):
    for rival, median in [("reference", 9.0), ("ours", 5.0), ("ours", 4.0)]:
        results.record(tmp_path, {"case": "video animatediff", "rival": rival, "median": median})
    [path] = tmp_path.iterdir()
    lines = report.targets([report.Results(**json.loads(path.read_text()) | {"device": "H100"})]).splitlines()
    assert "| AnimateDiff against the reference | 2.30x | 2.25x | **missed** |" in lines
    assert "| ModelScope against the reference | 2.80x | not measured |  |" in lines
