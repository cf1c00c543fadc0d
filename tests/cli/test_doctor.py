import re
from itertools import islice

import pytest
import torch

import freqprior_fast as fp
from freqprior_fast.cli import doctor


def verdicts(out):
    return dict(re.findall(r"^  (\S.*?) +(ok|FAILED|unavailable) +\S", out, re.MULTILINE))


def test_every_path_is_checked_or_explained(cli):
    result = cli("doctor")
    assert result.status == 0, result.out
    assert re.search(rf"^torch +{re.escape(torch.__version__.split('+')[0])}", result.out, re.MULTILINE)
    found = verdicts(result.out)
    assert len(found) == 8
    for name, verdict in found.items():
        if name != "refinement: cuda":  # the extension is optional
            needs_gpu = name.startswith("video") and not name.endswith("torch")
            assert verdict == ("unavailable" if needs_gpu and not torch.cuda.is_available() else "ok"), name


@pytest.mark.parametrize("fault", [lambda z: z * 1.001, lambda z: z * torch.nan, lambda z: z[9]])
def test_a_wrong_or_crashing_path_fails_and_the_others_are_still_checked(cli, monkeypatch, fault):
    refine, checks = fp.refine, doctor._checks

    def broken(z, *, backend, **options):
        return (fault if backend == "triton" else torch.clone)(refine(z, backend="torch", **options))

    monkeypatch.setattr(fp, "refine", broken)
    monkeypatch.setattr(doctor, "_checks", lambda device: islice(checks(device), 3))
    result = cli("doctor")
    found = verdicts(result.out)
    assert (result.status, found["refinement: triton"], found["refinement: torch"]) == (1, "FAILED", "ok")
