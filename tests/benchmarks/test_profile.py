import json
from contextlib import contextmanager

import nvtx

from benchmarks import profile


def test_a_trace_holds_one_warm_video(tmp_path, capsys):
    profile.main(["demo", "--steps", "2", "--trace", str(tmp_path / "trace.json")])
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    printed = capsys.readouterr().out
    assert "Self CPU" in printed and "fused denoiser" in printed and "4 denoiser calls" in printed


def test_the_capture_range_holds_the_second_video_alone(monkeypatch):
    events, video = [], profile.video

    @contextmanager
    def annotate(name, domain):
        events.append(f"{name}@{domain}")
        yield

    monkeypatch.setattr(nvtx, "annotate", annotate)
    monkeypatch.setattr(
        profile, "video", lambda *args, **kwargs: (video(*args, **kwargs), events.append("done"))
    )
    profile.main(["demo", "--steps", "2"])
    first, _ = (index for index, event in enumerate(events) if event == "done")
    assert events.index("video@freqprior") == first + 1
    assert "step 1@freqprior" in events[first:]
