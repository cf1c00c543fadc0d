"""The results files: one for each device, with a row for each case and rival. A new run replaces its rows."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent / "results"
Row = dict[str, Any]


def device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.machine()} CPU, {torch.get_num_threads()} threads"


def record(folder: Path, row: Row) -> None:
    """Write `row` at once, so that a run that is cut short keeps what it has measured."""
    device = device_name()
    path = folder / (re.sub(r"\W+", "-", device).lower() + ".json")
    rows = json.loads(path.read_text())["rows"] if path.exists() else []
    by_name = {(each["case"], each["rival"]): each for each in [*rows, row]}
    versions = {name: version(name) for name in ("torch", "triton", "diffusers", "transformers")}
    versions |= {"python": platform.python_version(), "cuda": str(torch.version.cuda)}
    head = json.dumps({"device": device, "versions": versions})[:-1]
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(head + ', "rows": [\n' + ",\n".join(map(json.dumps, by_name.values())) + "\n]}\n")
    draft.replace(path)
