"""Keeps a background stack running until SIGTERM. Its arguments are STATE_DIRECTORY [PROJECT DATASET].

Postgres and the sidecar are started again when they die. The emulator is not, because it would come back
empty and look like a BigQuery that had lost its data.
"""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from harness import command, destination, processes
from harness.background import Background, replace
from harness.bigquery import GOOGLE
from harness.stack import Stack

# Room for several databases, each with a slot and four workers.
SETTINGS = {"max_worker_processes": 48, "max_replication_slots": 20}
POLL_S = 0.02
RETRY_S = 0.5
# `pg_ctl stop` must see the pid file gone before it returns, and looks ten times a second.
PG_CTL_GRACE_S = 1


class Supervisor:
    def __init__(self, background: Background, stack: Stack) -> None:
        self.background = background
        self.stack = stack
        self.stopping = threading.Event()

    def start(self) -> None:
        stack = self.stack
        if stack.emulator is not None:
            self.background.note("emulator", stack.emulator.pid)
        self.revive_sidecar()
        stack.start(start_sidecar=False)
        self.background.note("postgres", stack.pg.pid)
        # An open connection would hold up a smart shutdown.
        stack.disconnect()
        own = {
            "SIDECAR_PIDFILE": str(self.background.sidecar_pidfile),
            "BQ_REST_URL": stack.destination.rest_endpoint or GOOGLE,
            "BQ_PROJECT": stack.bq.project,
            "BQ_DATASET": stack.bq.dataset,
        }
        self.background.publish(stack.pg.variables | own)

    def watch(self) -> None:
        # A thread each, so that waiting for one does not delay the other.
        revivers = (self.revive_sidecar, self.revive_postgres)
        keepers = [threading.Thread(target=self.keep, args=[revive]) for revive in revivers]
        signal.signal(signal.SIGTERM, lambda *_: self.stopping.set())
        for keeper in keepers:
            keeper.start()
        # Once they have ended, nothing is started behind the back of the clean-up.
        for keeper in keepers:
            keeper.join()
        self.note_other_postmaster()

    def keep(self, revive: Callable[[], None]) -> None:
        while not self.stopping.wait(POLL_S):
            try:
                revive()
            except (OSError, RuntimeError) as error:
                print(str(error).partition("\n")[0], "trying again", flush=True)
                self.stopping.wait(RETRY_S)

    def revive_sidecar(self) -> None:
        sidecar = self.stack.sidecar
        if not sidecar.running:
            sidecar.launch()
            self.background.note("sidecar", sidecar.pid)
            replace(self.background.sidecar_pidfile, f"{sidecar.pid}\n")
            sidecar.wait_until_listening()

    def revive_postgres(self) -> None:
        """A failed start counts as another death. A killed postmaster's children take a moment to leave."""
        server = self.stack.pg
        if server.running or self.stopping.wait(PG_CTL_GRACE_S):
            return
        if not self.note_other_postmaster():
            server.launch()
            self.background.note("postgres", server.pid)

    def note_other_postmaster(self) -> bool:
        """Notes a server that someone else has started on our data, as `pg_ctl restart` does."""
        try:
            pid = int((self.stack.pg.data_dir / "postmaster.pid").read_text().partition("\n")[0])
        except (FileNotFoundError, ValueError):
            return False
        if processes.program(pid) != "postgres":
            return False
        self.background.note("postgres", pid)
        return True


def main() -> None:
    background = Background(Path(sys.argv[1]))
    live = destination.real(*sys.argv[2:]) if sys.argv[2:] else None
    with closing(Stack(background.stack_link.readlink(), SETTINGS, live, fresh=True)) as stack:
        supervisor = Supervisor(background, stack)
        supervisor.start()
        supervisor.watch()


if __name__ == "__main__":
    command.run(main)
