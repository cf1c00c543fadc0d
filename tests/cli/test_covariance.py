import pytest
from matplotlib.figure import Figure
from PIL import Image


def table(out):
    """{(shape, filter): {prior: figure}}"""
    (_, _, *priors), *rows = (line.split() for line in out.splitlines()[2:])
    return {(shape, kind): dict(zip(priors, cells, strict=True)) for shape, kind, *cells in rows}


def test_the_default_is_the_papers_table_1(cli):
    rows = table(cli("covariance").out)
    assert {key: (row["mixed"], row["freeinit"], row["freqprior"]) for key, row in rows.items()} == {
        ("16x20x20", "butterworth"): ("154.9193", "3.8230", "0.0000"),
        ("16x20x20", "gaussian"): ("154.9193", "8.5878", "0.0000"),
        ("16x30x30", "butterworth"): ("232.3790", "5.7001", "0.0000"),
        ("16x30x30", "gaussian"): ("232.3790", "12.8817", "0.0000"),
        ("16x40x40", "butterworth"): ("309.8387", "7.6026", "0.0000"),
        ("16x40x40", "gaussian"): ("309.8387", "17.1756", "0.0000"),
    }


def test_any_shape_filter_and_alpha(cli):
    """Two frames correlated by α² / (1 + α²) = 0.8 have an error of 0.8 · √(2 · H · W)."""
    result = cli("covariance", "--shape", "2", "1", "2", "--low-pass", "ideal", "--alpha", "2")
    row = table(result.out)["2x1x2", "ideal"]
    assert (row["mixed"], row["freeinit"]) == ("1.6000", "0.0000")


def test_the_plot_shows_freeinit_losing_half_its_power_at_the_cut_off(cli, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    result = cli("covariance", "--shape", "16", "9", "8", "--low-pass", "butterworth", "--plot", "power.png")
    assert result.status == 0
    assert Image.open("power.png").format == "PNG"
    temporal, spatial = figures[0].axes
    for plot in (temporal, spatial):
        power = {line.get_label(): dict(line.get_xydata().tolist()) for line in plot.lines}
        assert [power["freeinit"][u] for u in (0, 0.25, 1)] == pytest.approx([1, 0.5, 1], abs=1e-4)
        assert set(power["freqprior"].values()) == {1}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--plot power.doc", "pass a .png, .svg or .pdf"),
        ("--plot missing/power.png", "cannot write"),
        ("--shape 16 0 4", "got '0'"),
        ("--shape 9999 9999 9999", "at most"),
        ("--ratio 2", "ratio is 2.0"),
    ],
)
def test_mistakes_are_named(cli, words, said):
    result = cli("covariance", *words.split())
    assert (result.status > 0, result.out) == (True, "")
    assert said in result.err
