"""What processes have used, read from Linux."""

import ctypes
import re
import time
from collections import defaultdict
from pathlib import Path

from harness import processes
from harness.processes import MB
from harness.stack import Stack

WORKER = re.compile(rb"bq_cdc (decoder|copier|recorder)")

Cpu = dict[str, float]


def cpu_seconds(pid: int) -> float:
    """Of all the process's threads, and zero if it is gone. /proc would round to hundredths."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) != 0:
        return 0
    try:
        return time.clock_gettime(clock.value)
    except OSError:
        return 0


def peak_rss_mb(pid: int) -> float:
    return processes.peak_memory(pid) / MB


def _role(pid: int) -> str:
    try:
        worker = WORKER.search(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        worker = None
    return worker[1].decode() if worker else "backends"


def _postgres(postmaster: int) -> Cpu:
    while True:
        ended, children = processes.cpu_of_ended_children(postmaster), processes.children(postmaster)
        used = defaultdict(float, backends=cpu_seconds(postmaster))
        for pid in children:
            used[_role(pid)] += cpu_seconds(pid)
        # A child that ends meanwhile would count twice or not at all.
        if (ended, children) == (processes.cpu_of_ended_children(postmaster), processes.children(postmaster)):
            # An ended process no longer says what it was: a copier, or the backend of psql or pgbench.
            used["copiers and ended"] = used.pop("copier", 0) + ended
            return {role: used[role] for role in ("decoder", "copiers and ended", "recorder", "backends")}


def so_far(stack: Stack) -> Cpu:
    """CPU seconds by kind of process. `postgres` is the sum of the four kinds before it."""
    assert stack.emulator is not None
    server = _postgres(stack.pg.pid)
    return server | {
        "postgres": sum(server.values()),
        "sidecar": cpu_seconds(stack.sidecar.pid) if stack.sidecar.running else 0,
        "emulator": cpu_seconds(stack.emulator.pid),
    }


def since(before: Cpu, stack: Stack) -> Cpu:
    return {name: max(seconds - before[name], 0) for name, seconds in so_far(stack).items()}
