"""Which videos a run makes. A video's seed and name depend on its own prompt and index alone."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from freqprior_fast.cli.arguments import SEEDS

MAX_FILE_BYTES = 64 * 2**20
MAX_VIDEOS = 1_000_000
MAX_NAME_BYTES = 255


@dataclass(frozen=True, slots=True)
class Job:
    prompt: str
    seed: int
    name: str


@dataclass(frozen=True)
class Worker:
    """This process's place among those that torchrun started. Workers exchange no messages."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Worker":
        defaults = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        found = {name: os.environ.get(name, default) for name, default in defaults.items()}
        if not all(map(str.isdecimal, found.values())) or int(found["RANK"]) >= int(found["WORLD_SIZE"]):
            raise ValueError(f"the environment has {found}; unset these, or start the run with torchrun")
        return cls(*map(int, found.values()))

    def share(self, jobs: list[Job]) -> list[Job]:
        """Pass every job, finished or not: workers that start at different times must divide one list."""
        return jobs[self.rank :: self.count]


def clean(prompt: str) -> str:
    """Without what editors add unseen: byte-order marks, odd or outer white space, decomposed accents."""
    return unicodedata.normalize("NFC", re.sub(r"\s", " ", prompt.replace("\ufeff", ""))).strip()


def read_prompts(path: Path) -> list[str]:
    """The file's distinct prompts, one a line, in order."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise OSError(f"cannot read the prompts in {str(path)!r}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; split it into several files")
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    for number, line in enumerate(lines, 1):
        if "\ufffd" in line or "\0" in line:
            raise ValueError(f"{path}, line {number}: cannot read {line[:60]!r}; save the file as UTF-8 text")
    prompts = list(dict.fromkeys(filter(None, map(clean, lines))))
    if not prompts:
        raise ValueError(f"{path} holds no prompt; write one on each line")
    return prompts


def _slug(prompt: str) -> str:
    """At most 50 letters, digits and dashes: 200 bytes in any script."""
    return re.sub(r"[\W_]+", "-", prompt.lower())[:50].strip("-") or "video"


def unused_name(prompt: str, extension: str) -> str:
    """A name in the current folder, after the prompt, that no earlier video has."""
    names = (f"{_slug(prompt)}{f'-{n}' if n > 1 else ''}.{extension}" for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _check_vbench_name(prompt: str, name: str) -> None:
    if Path(name).name != name:
        fault = "holds a path separator"
    elif len(os.fsencode(name)) > MAX_NAME_BYTES:
        fault = f"makes a name of more than {MAX_NAME_BYTES} bytes"
    else:
        return
    raise ValueError(
        f"VBench finds a video by its exact prompt, and {prompt[:300]!r} {fault}; reword it, or drop --vbench"
    )


def plan(prompts: list[str], videos_per_prompt: int, seed: int, extension: str, vbench: bool) -> list[Job]:
    """Every video of a run. The seeds and names are part of the folder's stored format."""
    if (total := len(prompts) * videos_per_prompt) > MAX_VIDEOS:
        raise ValueError(f"that is {total:,} videos; ask for at most {MAX_VIDEOS:,} a run")

    def jobs_for(prompt: str) -> Iterable[Job]:
        first_seed = int.from_bytes(hashlib.sha256(f"{seed} {prompt}".encode()).digest()[:4])
        stem = prompt if vbench else f"{_slug(prompt)}-{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"
        for index in range(videos_per_prompt):
            name = f"{stem}-{index}.{extension}"
            if vbench:
                _check_vbench_name(prompt, name)
            yield Job(prompt, (first_seed + index) % SEEDS, name)

    return [job for prompt in prompts for job in jobs_for(prompt)]
