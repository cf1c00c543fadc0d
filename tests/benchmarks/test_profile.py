import json

from benchmarks import profile


def test_a_trace_holds_one_warm_video(tmp_path, capsys):
    profile.main(["demo", "--steps", "2", "--trace", str(tmp_path / "trace.json")])
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    printed = capsys.readouterr().out
    assert "Self CPU" in printed and "fused denoiser" in printed and "4 denoiser calls" in printed
