import json

import pytest

from benchmarks import vbench_score

SCORES = {
    "subject_consistency": 0.953,
    "background_consistency": 0.9768,
    "temporal_flickering": 0.9875,
    "motion_smoothness": 0.9776,
    "dynamic_degree": 0.4083,
    "aesthetic_quality": 0.6716,
    "imaging_quality": 0.701,
    "object_class": 0.909,
    "multiple_objects": 0.3688,
    "human_action": 0.926,
    "color": 0.8747,
    "spatial_relationship": 0.346,
    "scene": 0.5019,
    "appearance_style": 0.2242,
    "temporal_style": 0.2603,
    "overall_consistency": 0.2704,
}


@pytest.fixture
def results(tmp_path):
    """What VBench leaves after evaluating one dimension at a time."""
    for name, score in SCORES.items():
        details = [{"video_path": "a cat-0.mp4", "video_results": score}]
        (tmp_path / f"{name}_eval_results.json").write_text(json.dumps({name: [score, details]}))
        (tmp_path / f"{name}_full_info.json").write_text("[]")
    return tmp_path


def test_the_scores_are_those_of_vbenchs_own_script():
    """The figures are what scripts/cal_final_score.py, at 45e79ec, gives for SCORES."""
    summary = vbench_score.summarise(SCORES, vbench_score.WEIGHTS["vbench"])
    assert summary == pytest.approx(
        {"Quality": 82.8969135113, "Semantic": 69.7501381006, "Total": 80.2675584292}, abs=1e-9
    )


@pytest.mark.parametrize(("weights", "quality"), [("vbench", 100 / 6.5), ("paper", 200 / 8)])
def test_the_weights_differ_as_documented(weights, quality):
    worst = {name: low for name, (low, _) in (vbench_score.QUALITY | vbench_score.SEMANTIC).items()}
    summary = vbench_score.summarise(worst | {"aesthetic_quality": 1.0}, vbench_score.WEIGHTS[weights])
    assert summary == pytest.approx({"Quality": quality, "Semantic": 0, "Total": 0.8 * quality})


def test_a_folder_of_results_is_scored(results, capsys):
    vbench_score.main([str(results)])
    assert capsys.readouterr().out.split() == ["Quality", "82.90", "Semantic", "69.75", "Total", "80.27"]


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("color", "{}", "no result for color"),
        ("color", '{"color": [87.5, []]}', "gives color as 87.5"),
        ("color", "[1]", "is not one of VBench's"),
        ("again", '{"color": [0.5, []]}', "disagree on color"),
    ],
)
def test_incomplete_or_mixed_results_are_refused(results, capsys, file, text, said):
    (results / f"{file}_eval_results.json").write_text(text)
    with pytest.raises(SystemExit):
        vbench_score.main([str(results)])
    assert said in capsys.readouterr().err
