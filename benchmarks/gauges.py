"""What a store holds, and what a process takes."""

import contextlib
import re
from pathlib import Path

import psutil

import shadowloop as sl


def check_steps(store: Path | str, sent: int, config: Path | None = None) -> None:
    """Returns once a query has counted every step that was acknowledged."""
    query = "SELECT coalesce(sum(steps), 0) FROM runs WHERE complete AND source = 'live'"
    stored = sl.open(store, config).sql(query).iloc[0, 0]
    if stored != sent:
        raise RuntimeError(f"the views hold {stored:,} steps, and {sent:,} were sent")


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def resident_mb(pid: int) -> float:
    """With its children's. Pages that they share count for each."""
    return sum(_status_mb(process.pid, "VmRSS") for process in _family(pid))


def peak_mb(pid: int) -> float:
    """The kernel's own record of it, with that of each child that is still running."""
    return sum(_status_mb(process.pid, "VmHWM") for process in _family(pid))


def cpu_s(pid: int) -> float:
    """With its children's."""
    return sum(sum(process.cpu_times()[:4]) for process in _family(pid))


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def _status_mb(pid: int, field: str) -> float:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
        if found := re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return 0.0
