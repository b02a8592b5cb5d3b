"""Ends processes, and tells from what it sees just before which window each kill hits."""

import enum
import signal
from collections import Counter
from random import Random

from chaos.faults import Fault, Faults
from harness import processes
from harness.stack import Stack
from harness.wait import until


class Window(enum.Enum):
    UNRECORDED = "append to record"
    FINALIZE = "finalize"
    COPY = "copy"
    ROTATION = "rotation"
    OTHER = "other"


class Victim(enum.Enum):
    SIDECAR = "sidecar, SIGKILL"
    POSTGRES = "Postgres, SIGKILL"
    WORKER = "worker, SIGKILL"
    SIDECAR_GENTLY = "sidecar, SIGTERM"
    WORKER_GENTLY = "worker, SIGTERM"


SUDDEN = [Victim.SIDECAR, Victim.POSTGRES, Victim.WORKER]

LANES = [(1, 1), (1, 16), (2, 2), (2, 3), (3, 3), (5, 5)]

PHASES = "SELECT bq_name, phase FROM bq_cdc.sources JOIN bq_cdc.table_progress ON table_id = id"
WORKERS = "SELECT pid FROM pg_stat_activity WHERE backend_type LIKE 'bq_cdc %' ORDER BY backend_type"


class Killer:
    def __init__(
        self, stack: Stack, faults: Faults, random: Random, kills: Counter[tuple[Victim, Window]]
    ) -> None:
        self._stack = stack
        self._faults = faults
        self._random = random
        self._kills = kills

    def kill(self, victim: Victim, held: Fault | None = None) -> Window:
        """`held` is a fault that may be holding a call. What was killed stays down until `revive`."""
        stack = self._stack
        if not stack.sidecar.running:
            raise RuntimeError("the sidecar has ended by itself")
        window = self._observe(held)
        match victim:
            case Victim.SIDECAR:
                stack.sidecar.kill()
            case Victim.SIDECAR_GENTLY:
                processes.send(stack.sidecar.pid, signal.SIGTERM)
                # It drains, and would wait for the held call.
                self._faults.clear()
                until(lambda: not stack.sidecar.running, "the sidecar to drain and exit")
            case Victim.POSTGRES:
                stack.pg.crash()
            case Victim.WORKER:
                backend = stack.value("SELECT pg_backend_pid()")
                until(lambda: self._signal_worker(signal.SIGKILL), "a worker to kill")
                until(lambda: not processes.alive(backend), "the server to restart")
            case Victim.WORKER_GENTLY:
                worker = until(lambda: self._signal_worker(signal.SIGTERM), "a worker to end")
                until(lambda: not processes.alive(worker), f"worker {worker} to obey SIGTERM")
        self._kills[victim, window] += 1
        return window

    def start_sidecar(self, *sidecar_args: str, lanes: tuple[int, int] | None = None) -> None:
        """`lanes` are the least and the most. Left out, they are drawn anew, so tables change their width."""
        least, most = lanes or self._random.choice(LANES)
        self._stack.sidecar.start(f"--min-lanes={least}", f"--max-lanes={most}", *sidecar_args)

    def revive(self, *sidecar_args: str, lanes: tuple[int, int] | None = None) -> None:
        if not self._stack.sidecar.running:
            self.start_sidecar(*sidecar_args, lanes=lanes)
        if not self._stack.pg.running:
            self._stack.pg.start()

    def _signal_worker(self, number: signal.Signals) -> int | None:
        workers = [int(pid) for (pid,) in self._stack.sql(WORKERS)]
        if not workers:
            return None
        pid = self._random.choice(workers)
        # Copiers come and go. One that has stopped is certain to get the signal, so the kill counts.
        processes.send(pid, signal.SIGSTOP)
        until(lambda: processes.stopped(pid) or not processes.alive(pid), f"worker {pid} to stop")
        if not processes.stopped(pid):
            return None
        processes.send(pid, number)
        processes.send(pid, signal.SIGCONT)
        return pid

    def _observe(self, held: Fault | None) -> Window:
        phases = {name: phase for name, phase in self._stack.sql(PHASES)}
        if held and held.table and self._faults.has_fired(held):
            if held.call == "finalize":
                return Window.FINALIZE
            # A copy makes streams, tables and appends too.
            if phases.get(held.table.name) == "streaming":
                if held.call in ("create_stream", "tables.insert", "tables.patch"):
                    return Window.ROTATION
                if (held.call, held.kind) == ("append", "store_and_hang"):
                    return Window.UNRECORDED
        return Window.COPY if "copying" in phases.values() else Window.OTHER
