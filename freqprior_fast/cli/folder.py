"""A folder of videos that share their settings, which many workers fill and a later run resumes.

A video is finished when its file exists, so there is no list of progress to fall out of step. The record
holds the settings alone, and is written just before the first video.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from freqprior_fast.cli.files import write_atomically, writing

RECORD_VERSION = 1
STATE = ".freqprior-fast"
RECORD = "settings.json"


class Folder:
    def __init__(self, path: Path, names: Sequence[str], *, vbench: bool, rank: int) -> None:
        """`names` are all the run's videos, other workers' too."""
        self.path, self._names, self._vbench = path, names, vbench
        # VBench takes the extension from whichever entry it lists first, so our files go beside its folder.
        inside, beside = path / STATE, Path(f"{path.resolve()}{STATE}")
        self._state, self._other_state = (beside, inside) if vbench else (inside, beside)
        self._partial = self._state / f"worker-{rank}.part"
        self._lock = FileLock(self._state / "lock")

    def prepare(self) -> None:
        """Create the folder, and raise now what writing a video would raise later."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        self._check_layout()
        with writing(self._state):
            self._state.mkdir(exist_ok=True)
        with writing(self.path), self._lock:
            self._partial.touch()
            probe = self.path / f"{STATE}-{self._partial.stem}{self._extension}"
            try:
                self._partial.replace(probe).unlink()
            except OSError as error:
                raise OSError(f"no file can be moved there from {self._state} ({error.strerror})") from error
        if self._vbench:
            self._try_names()

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse to add videos to ones that differ in any of these settings."""
        with self._lock:
            self._compare(self._read_record(), settings)

    def write(self, name: str, data: bytes, settings: Mapping[str, Any]) -> None:
        with self._lock:
            # Another run may have claimed the folder while this one was loading its model.
            if (recorded := self._read_record()) != settings:
                self._check_layout()
                self._compare(recorded, settings)
                record = json.dumps({"version": RECORD_VERSION, "settings": settings}, indent=2)
                write_atomically(self._state / RECORD, f"{record}\n".encode(), self._partial)
            write_atomically(self.path / name, data, self._partial)

    @property
    def _extension(self) -> str:
        return Path(self._names[0]).suffix

    def _check_layout(self) -> None:
        entries = os.listdir(self.path)
        if self._vbench:
            if strays := [name for name in entries if not name.endswith(self._extension)]:
                raise ValueError(
                    f"{self.path} holds {strays[0]!r}, and VBench needs a folder of {self._extension} files "
                    "alone; move it away, or pass another --output"
                )
        elif (self._other_state / RECORD).exists() and self._holds_videos():
            raise ValueError(f"{self.path} was made with --vbench; pass that again, or another --output")

    def _try_names(self) -> None:
        """Only the file system knows which names it forbids, and which it takes for the same."""
        with TemporaryDirectory(dir=self._state) as scratch:
            for name in self._names:
                try:
                    if name.endswith(f"-0{self._extension}"):
                        Path(scratch, name).touch(exist_ok=False)
                except OSError as error:
                    raise ValueError(
                        f"this file system cannot give {name!r} a file of its own ({error.strerror}); "
                        "reword the prompt, or drop --vbench"
                    ) from error

    def _holds_videos(self) -> bool:
        return any(name.endswith((".mp4", ".gif")) for name in os.listdir(self.path))

    def _read_record(self) -> dict[str, Any] | None:
        path = self._state / RECORD
        if not path.exists():
            return None
        try:
            record = json.loads(path.read_bytes())
            if record["version"] == RECORD_VERSION:
                return dict(record["settings"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged; restore it, or pass another --output") from error
        raise ValueError(
            f"{path} has version {record['version']!r}, and this release reads {RECORD_VERSION}; "
            "resume with the release that wrote it, or pass another --output"
        )

    def _compare(self, recorded: Mapping[str, Any] | None, settings: Mapping[str, Any]) -> None:
        if recorded is None:
            if found := set(os.listdir(self.path)).intersection(self._names):
                raise ValueError(
                    f"{self.path} holds {min(found)!r}, but {self._state / RECORD}, which says how it was "
                    "made, is missing; restore that, or pass another --output"
                )
            return
        changes = [
            f"{name} was {recorded.get(name)!r} and is now {value!r}"
            for name, value in settings.items()
            if recorded.get(name) != value
        ]
        if changes and self._holds_videos():
            raise ValueError(
                f"{self.path} holds videos made with other settings: {', '.join(changes)}; "
                "repeat the earlier settings to resume, or pass another --output"
            )
