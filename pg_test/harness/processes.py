"""Processes by id, through /proc."""

import contextlib
import os
import re
import signal
import socket
from pathlib import Path

MB = 1 << 20


def _stat(pid: int) -> list[str]:
    """The fields after the command's name, which may itself hold spaces. Empty if the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def alive(pid: int) -> bool:
    """A zombie counts as dead: in a container, nobody may ever reap it."""
    return birth(pid) is not None


def stopped(pid: int) -> bool:
    return _stat(pid)[:1] == ["T"]


def birth(pid: int) -> str | None:
    """When a live process started. It tells the process from a later one with the same id."""
    fields = _stat(pid)
    return fields[19] if fields and fields[0] not in "ZX" else None


def program(pid: int) -> str | None:
    try:
        return Path(f"/proc/{pid}/comm").read_text().strip() if alive(pid) else None
    except OSError:
        return None


def _all() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children(parent: int) -> list[int]:
    return [pid for pid in _all() if _stat(pid)[1:2] == [str(parent)]]


def send(pid: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def memory(pid: int, field: str) -> int:
    """A field of the kernel's status of the process, in bytes."""
    found = re.search(rf"^{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    if found is None:
        raise RuntimeError(f"process {pid} has ended during the measurement")
    return int(found[1]) * 1024


def peak_memory(pid: int) -> int:
    return memory(pid, "VmHWM")


def cpu_of_ended_children(pid: int) -> float:
    """In seconds."""
    fields = _stat(pid)
    if not fields:
        raise RuntimeError(f"process {pid} has ended during the measurement")
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
