import unicodedata
from pathlib import Path

import pytest

from freqprior_fast.cli import jobs

PROMPTS = ["a café at night", "A panda, cooking.", "熊猫在做饭"]
CLEAN = "\n".join(PROMPTS) + "\n"
AWKWARD = ["../../up", "/etc/x", "..", ".", "a/b", "a\\b", "a b", "A B", "-rf", "CON", "$(id)", "?", "!"]
AWKWARD += ["long " * 200 + "one", "long " * 200 + "two", "𠜎" * 300]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(CLEAN.encode(), id="clean"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r").encode(), id="CR"),
        pytest.param(CLEAN.strip().encode(), id="no last newline"),
        pytest.param(("\n" + CLEAN.replace("\n", " \t\n\n \u00a0\n  ")).encode(), id="blanks"),
        pytest.param(CLEAN.replace(" ", "\u00a0").encode(), id="no-break spaces"),
        pytest.param(unicodedata.normalize("NFD", CLEAN).encode(), id="decomposed accents"),
        pytest.param(CLEAN.encode("utf-8-sig") * 2, id="joined and repeated"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_prompts(tmp_path, data):
    (tmp_path / "p.txt").write_bytes(data)
    assert jobs.read_prompts(tmp_path / "p.txt") == PROMPTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a cat\na café\n".encode("cp1252"), "line 2.*save the file as UTF-8"),
        (b"a cat\n\0\0\0", "line 2"),
        (b" \r\n\n", "holds no prompt"),
        (b"", "holds no prompt"),
        (b"x" * 101, "larger than"),
    ],
)
def test_an_unreadable_file_is_refused(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(jobs, "MAX_FILE_BYTES", 100)
    (tmp_path / "p.txt").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        jobs.read_prompts(tmp_path / "p.txt")


def test_any_prompt_gets_a_plain_name_of_its_own():
    names = [job.name for job in jobs.plan(AWKWARD, 11, 0, "mp4", vbench=False)]
    assert len({name.casefold() for name in names}) == 11 * len(AWKWARD)
    for name in names:
        assert Path(name).name == name
        assert name[0].isalnum()
        assert len(name.encode()) <= 255


def test_a_video_does_not_depend_on_the_rest_of_the_run():
    small = jobs.plan(PROMPTS[1:], 2, 7, "mp4", vbench=False)
    large = jobs.plan(PROMPTS[::-1], 5, 7, "mp4", vbench=False)
    assert set(small) < set(large)
    other_seed = jobs.plan(PROMPTS, 5, 8, "mp4", vbench=False)
    assert len({job.seed for job in large + other_seed}) == 30


def test_names_and_seeds_are_those_that_existing_folders_hold():
    assert jobs.plan(["A cat."], 2, 0, "mp4", vbench=False)[1] == jobs.Job(
        "A cat.", 2965811999, "a-cat-60a52d10f5e272ea-1.mp4"
    )


@pytest.mark.parametrize("count", [1, 2, 5, 12])
def test_workers_share_the_videos_evenly_with_no_overlap(count):
    everything = jobs.plan(PROMPTS, 3, 0, "mp4", vbench=False)
    shares = [jobs.Worker(rank, count).share(everything) for rank in range(count)]
    assert sorted(job.name for share in shares for job in share) == sorted(job.name for job in everything)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
