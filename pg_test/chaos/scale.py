"""Measures the WAL that a large copy retains, and the memory that a large transaction takes."""

import argparse
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from harness import command, processes, workload, workspace
from harness.processes import MB
from harness.stack import MODES, Stack
from harness.threads import alongside

SAMPLE_EVERY_S = 0.05

RETAINED = "SELECT coalesce(max(pg_current_wal_insert_lsn() - restart_lsn), 0) FROM pg_replication_slots"
DECODER = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'bq_cdc decoder'"


@contextmanager
def fresh_stack() -> Iterator[Stack]:
    directory = workspace.new_directory("scale")
    try:
        with closing(Stack(directory)) as stack:
            assert stack.emulator is not None
            stack.emulator.settings(defer_decoding=True)
            stack.start()
            stack.sql(workload.CREATE)
            yield stack
    finally:
        shutil.rmtree(directory)


@contextmanager
def peak(read: Callable[[], int]) -> Iterator[Callable[[], int]]:
    """Samples in the background. What it yields gives the highest value, once the block has ended."""

    def sample(done: threading.Event) -> int:
        highest = read()
        while not done.wait(SAMPLE_EVERY_S):
            highest = max(highest, read())
        return max(highest, read())

    with alongside(sample) as sampling:
        yield sampling.result


def verify(stack: Stack) -> None:
    if stack.table("orders")["generation"] != 0:
        raise workload.Mismatch("the table was copied again; is the disk nearly full?")
    workload.verify(stack, workload.source_digest(stack))


def retained_wal(mode: str, rows: int, rate: int) -> str:
    """Copies the rows while a tenth as many are inserted, at `rate` rows a second."""
    inserts, step = rows // 10, workload.ROWS_PER_TRANSACTION
    with fresh_stack() as stack, stack.pg.connect() as observer:
        workload.write(stack, rows)
        stack.sql("VACUUM orders")
        stack.sql("CHECKPOINT")
        start, started = stack.value("SELECT pg_current_wal_insert_lsn()"), time.monotonic()
        with peak(lambda: int(observer.execute(RETAINED).fetchall()[0][0])) as retained:
            stack.sql("SELECT bq_cdc.add_table('orders', %s)", [mode])
            during_copy = 0
            for done in range(0, inserts, step):
                time.sleep(max(started + done / rate - time.monotonic(), 0))
                last = min(done + step, inserts)
                stack.sql(workload.INSERT.format(first=rows + done + 1, last=rows + last))
                if stack.table("orders")["state"] == "copying":
                    during_copy += last - done
            stack.sync(workload.SYNC_TIMEOUT_S)
        seconds = time.monotonic() - started
        written = int(stack.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [start]))
        verify(stack)
    return (
        f"{mode}: copied {rows:,} rows under {inserts:,} inserts ({during_copy:,} during the copy) "
        f"in {seconds:.0f} s; peak retained WAL {retained() / MB:.0f} MB of {written / MB:.0f} MB written"
    )


def transaction_memory(mode: str, rows: int) -> str:
    with fresh_stack() as stack:
        stack.sql("SELECT bq_cdc.add_table('orders', %s)", [mode])
        stack.sync()
        decoder = stack.value(DECODER)
        # The rest of a server process's resident memory is shared buffers and the program's files.
        with peak(lambda: processes.memory(decoder, "RssAnon")) as private:
            stack.sql(workload.INSERT.format(first=1, last=rows))
            stack.sync(workload.SYNC_TIMEOUT_S)
        sidecar = processes.peak_memory(stack.sidecar.pid)
        verify(stack)
    return (
        f"{mode}: one transaction of {rows:,} rows; peak private memory of the decoder "
        f"{private() / MB:.0f} MB, peak RSS of the sidecar {sidecar / MB:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="chaos.scale", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rate", type=int, default=100_000, help="inserts a second during the copy")
    parser.add_argument("--mode", choices=MODES, help="default: both")
    parser.add_argument("--only", choices=["wal", "memory"])
    arguments = parser.parse_args()
    if arguments.rows < 1000 or arguments.rate < 1:
        parser.error("--rows must be at least 1000, and --rate at least 1")
    try:
        for mode in [arguments.mode] if arguments.mode else MODES:
            if arguments.only != "memory":
                print(retained_wal(mode, arguments.rows, arguments.rate), flush=True)
            if arguments.only != "wal":
                for share in (1000, 10, 1):
                    print(transaction_memory(mode, arguments.rows // share), flush=True)
    except workload.Mismatch as mismatch:
        sys.exit(f"error: {mismatch}")


if __name__ == "__main__":
    command.run(main)
