"""Processes by id, through /proc."""

import contextlib
import os
import signal
from pathlib import Path


def _stat(pid: int) -> list[str]:
    """The fields after the command's name, which may itself hold spaces. Empty if the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def alive(pid: int) -> bool:
    """A zombie counts as dead: in a container, nobody may ever reap it."""
    return _stat(pid)[:1] not in ([], ["Z"], ["X"])


def stopped(pid: int) -> bool:
    return _stat(pid)[:1] == ["T"]


def _all() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children(parent: int) -> list[int]:
    return [pid for pid in _all() if _stat(pid)[1:2] == [str(parent)]]


def send(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
