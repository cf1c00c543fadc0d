"""What is answered before any model loads, and the file of a single video."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from freqprior_fast.cli import video

ONE = ["generate", "a cat", "--model", "demo", "--format", "gif"]


def test_help_dry_runs_and_mistakes_import_nothing_heavy():
    script = """
import contextlib, sys
from freqprior_fast.cli import main
for words in ("--help", "generate --help", "covariance --help", "doctor --help", "generate x --dry-run",
              "generate x --ratio 2", "generate x -o no/such/x.gif", "covariance --plot no/such/x.png"):
    with contextlib.suppress(SystemExit):
        main(words.split())
print(sorted({"torch", "numpy", "diffusers", "av", "PIL", "matplotlib"} & set(sys.modules)))
"""
    root = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, check=True
    )
    assert "--videos-per-prompt" in result.stdout
    assert result.stdout.endswith("\n[]\n")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--ratio 1.5", "ratio is 1.5; pass a finite number in [0, 1]"),
        ("--iterations -1", "iterations is -1"),
        ("--spatial nan", "spatial is nan"),
        ("--method best", "method is 'best'; pass one of"),
        ("--method gaussian,mixed", "add --compare"),
        ("--sigma 0.9", "pass --method gaussian"),
        ("--alpha 2 --method gaussian", "pass --method mixed or progressive"),
        ("--height 100", "got '100'; pass a positive multiple of 8"),
        ("--steps 0", "got '0'; pass an integer of at least 1"),
        ("--guidance inf", "got 'inf'"),
        ("--seed -1", "from 0 to 4294967295"),
        ("--device tpu", "--device is 'tpu'; this machine has cpu"),
        ("--compare --vbench", "drop --compare or --vbench"),
        ("--motion-adapter x", "drop --motion-adapter"),
        ("--prompts p.txt", "not allowed with"),
        ("--videos-per-prompt 2000000", "at most 1,000,000"),
        ("--videos-per-prompt 2 -o cat.gif", "pass a folder"),
        ("--videos-per-prompt 2 -o file/out", "cannot write 'file/out'"),
        ("-o cat.avi", "ends in .gif"),
        ("-o missing/cat.gif", "cannot write 'missing/cat.gif': No such file"),
        ("-o file/cat.gif", "cannot write 'file/cat.gif'"),
        ("-o folder.gif", "not a plain file"),
        pytest.param(f"-o {'x' * 300}.gif", "File name too long", id="long name"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(cli, fake, words, said):
    Path("file").touch()
    Path("folder.gif").mkdir()
    result = cli(*ONE, *words.split())
    assert result.status in (1, 2)
    assert said in result.err
    assert (fake.loads, sorted(os.listdir())) == (0, ["file", "folder.gif"])


def test_a_missing_prompt_or_file_is_named(cli):
    assert "PROMPT --prompts is required" in cli("generate").err
    assert "the prompt is empty" in cli("generate", " ").err
    assert "cannot read the prompts in 'p.txt'" in cli("generate", "--prompts", "p.txt").err


def test_a_rank_outside_the_world_is_refused(cli, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert "start the run with torchrun" in cli(*ONE).err


def test_a_missing_encoder_is_named_before_the_model_loads(cli, fake, monkeypatch):
    monkeypatch.setattr(video, "find_spec", lambda _: None)
    assert "pip install av" in cli("generate", "a cat", "--model", "demo").err
    assert fake.loads == 0


def test_the_default_name_never_replaces_a_video(cli, fake):
    assert [cli(*ONE, "--seed", seed).out for seed in "12"] == ["a-cat.gif\n", "a-cat-2.gif\n"]
    assert fake.made == [("a cat", 1), ("a cat", 2)]
    assert sorted(os.listdir()) == ["a-cat-2.gif", "a-cat.gif"]


def test_a_link_is_written_through(cli, fake):
    Path("link.gif").symlink_to("real.gif")
    cli(*ONE, "-o", "link.gif")
    assert Path("link.gif").is_symlink()
    assert Path("real.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize("stage", ["generating", "writing"])
def test_a_failed_run_leaves_the_old_file_and_nothing_else(cli, fake, monkeypatch, stage):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(*((fake, "before_each") if stage == "generating" else (os, "fsync")), fail)
    Path("cat.gif").write_text("old")
    assert cli(*ONE, "-o", "cat.gif").status == 1
    assert (os.listdir(), Path("cat.gif").read_text()) == (["cat.gif"], "old")
