"""A stack with default settings, and the steps that the measurements share."""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from bench import usage
from bench.report import Report
from harness import workload, workspace
from harness.stack import Stack
from harness.wait import until
from harness.workload import Digest, Mismatch

KEEP_MEMORY = {"MIMALLOC_PURGE_DELAY": "-1"}
STORED_BYTES_PER_ROW = {"current_state": 300, "append_only": 640}
COLUMNS = list(workload.DIGESTED)

STREAM_BASELINE = """
SET LOCAL work_mem = '2GB';
SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
    'baseline', NULL, NULL, 'proto_version', '1', 'publication_names', 'baseline', 'binary', 'true')"""
RETAINED_WAL = """
SELECT current_setting('data_directory') || '/pg_wal/' || name FROM pg_ls_waldir()
WHERE name BETWEEN (SELECT pg_walfile_name(min(restart_lsn)) FROM pg_replication_slots)
               AND pg_walfile_name(pg_current_wal_lsn()) ORDER BY name"""
COPY_BASELINE = "COPY orders TO STDOUT (FORMAT binary)"
FROM_MODEL = "INSERT INTO orders SELECT * FROM model WHERE id BETWEEN low AND high"


@dataclass(frozen=True)
class Plan:
    """What the command line asks for."""

    rows: int
    runs: int
    large_runs: int
    tables: int
    seconds: int
    mode: str
    sidecar_args: Sequence[str]
    settings: Mapping[str, str]


@dataclass
class Timing:
    """Filled in when the timed block ends."""

    seconds: float = 0
    cpu: usage.Cpu = field(default_factory=dict)
    bytes_sent: int = 0


class Rig:
    def __init__(self, stack: Stack, report: Report) -> None:
        assert stack.emulator is not None
        self.stack = stack
        self.emulator = stack.emulator
        self.report = report
        #: How far the emulator's clock is ahead of the machine's.
        self.clock_ahead_us = 0
        self.emulator.settings(defer_decoding=True)
        stack.start()
        self._commit_quickly()

    def _commit_quickly(self) -> None:
        """Only for this connection, which prepares what is measured."""
        self.stack.sql("SET synchronous_commit = off")

    def start_postgres(self) -> None:
        self.stack.pg.start()
        self._commit_quickly()

    def sync(self) -> None:
        self.stack.sync(workload.SYNC_TIMEOUT_S)

    def note_memory(self, case: str) -> None:
        """The peak is the process's, so it covers everything since the sidecar started."""
        if self.stack.sidecar.running:
            self.report.peak(case, usage.peak_rss_mb(self.stack.sidecar.pid))

    def stop_sidecar(self) -> None:
        self.note_memory("setting up")
        self.stack.sidecar.stop()

    def restart_sidecar(self) -> None:
        self.stop_sidecar()
        self.stack.sidecar.start()
        until(lambda: self.stack.status()["sidecar"] == "connected", "Postgres to connect to the sidecar")

    def repeat(self, statement: str, rows: int, step: int = workload.ROWS_PER_TRANSACTION) -> None:
        """Runs the statement for each `step` of the numbers 1 to `rows`, given as `low` and `high`."""
        self.stack.sql(f"""
            DO $$ DECLARE high int; BEGIN FOR low IN 1..{rows} BY {step} LOOP
                high := least(low + {step - 1}, {rows}); {statement}; COMMIT;
            END LOOP; END $$""")

    def make_model(self, rows: int) -> Digest:
        """The workload's rows, made once. Inserting them from here writes the same WAL in half the time."""
        self.stack.sql(workload.CREATE.replace("TABLE orders", "UNLOGGED TABLE model"))
        self.repeat(workload.INSERT.format(first="low", last="high").replace("orders", "model"), rows)
        self.stack.sql("ANALYZE model")
        return workload.source_digest(self.stack, "model")

    def make_room(self, rows: int, mode: str) -> None:
        """On a virtual machine, new pages for the emulator's rows can cost more than all of bq_cdc's work."""
        self.emulator.warm(rows * STORED_BYTES_PER_ROW[mode] >> 20)

    def new_orders(self) -> None:
        self.stack.sql("DROP TABLE IF EXISTS orders")
        self.stack.sql(workload.CREATE)

    def add(self, mode: str, table: str = "orders") -> None:
        self.stack.sql("SELECT bq_cdc.add_table(%s, %s, bq_name => %s)", [table, mode, f"{table}_{mode}"])
        self.sync()

    def remove(self, table: str = "orders") -> None:
        self.stack.sql("SELECT bq_cdc.remove_table(%s, drop_data => true)", [table])
        until(lambda: not self.stack.sql("SELECT FROM bq_cdc.errands"), "the table to be deleted")
        self.sync()
        # Past BigQuery's limit on changes to one name, which the next run uses again.
        self.emulator.advance(60)
        self.clock_ahead_us += 60_000_000

    def destinations(self) -> dict[str, str]:
        """Each physical table's full name. It must be the first, or rows were copied rather than streamed."""
        if self.stack.value("SELECT max((state->>'generation')::bigint) FROM bq_cdc.table_state") != 0:
            raise Mismatch("a table was copied again during a measurement; is the disk nearly full?")
        dataset = f"{self.stack.bq.project}.{self.stack.bq.dataset}"
        found = self.stack.sql("SELECT table_name, bq_table FROM bq_cdc.tables")
        return {table: f"{dataset}.{physical}" for table, physical in found}

    def destination(self, table: str = "orders") -> str:
        return self.destinations()[table]

    def verify_appended(self, expected: Digest) -> None:
        """Checks that each row came exactly once since the last call, and frees the rows."""
        check("orders", self.emulator.drain(self.destination(), COLUMNS), expected)

    @contextmanager
    def timed(self, case: str) -> Iterator[Timing]:
        timing, sent = Timing(), self._bytes_sent()
        before = usage.so_far(self.stack)
        started = perf_counter()
        yield timing
        timing.seconds = perf_counter() - started
        timing.cpu = usage.since(before, self.stack)
        timing.bytes_sent = self._bytes_sent() - sent
        self.note_memory(case)
        self.report.case(case, {"elapsed": timing.seconds, **timing.cpu})

    def _bytes_sent(self) -> int:
        return sum(table["bytes"] for table in self.emulator.stats()["tables"].values())

    def settle_wal(self) -> None:
        """Makes a checkpoint and reads the slots' WAL, or the oldest of a backlog may have left the page cache."""
        self.stack.sql("CHECKPOINT")
        for (path,) in self.stack.sql(RETAINED_WAL):
            Path(path).read_bytes()

    def open_baseline(self) -> None:
        self.stack.sql("CREATE PUBLICATION baseline FOR TABLE orders")
        self.stack.sql("SELECT pg_create_logical_replication_slot('baseline', 'pgoutput')")

    def stream_baseline(self, case: str, rows: int) -> Timing:
        """Times pgoutput on all that was written since `open_baseline`."""
        self.settle_wal()
        with self.timed(f"{case}, baseline") as timing:
            messages = self.stack.value(STREAM_BASELINE)
        if messages < rows:
            raise Mismatch(f"the baseline decoded {messages} messages for {rows} rows")
        self.stack.sql("SELECT pg_drop_replication_slot('baseline'); DROP PUBLICATION baseline")
        return timing

    def copy_baseline(self, case: str) -> Timing:
        with self.timed(f"{case}, baseline") as timing:
            self.stack.pg.run("psql", "--output=/dev/null", "--command", COPY_BASELINE)
        return timing

    def begin_backlog(self, mode: str) -> None:
        """Replicates a new, empty `orders`, and stops the sidecar."""
        self.new_orders()
        self.add(mode)
        self.stop_sidecar()

    def stream(self, case: str) -> Timing:
        """Times the backlog from the start of the sidecar until all of it is acknowledged and recorded."""
        self.settle_wal()
        with self.timed(case) as timing:
            self.stack.sidecar.start()
            self.sync()
        return timing

    def copy(self, case: str, mode: str) -> Timing:
        self.restart_sidecar()
        with self.timed(case) as timing:
            self.add(mode)
        return timing


def check(what: str, found: Digest, expected: Digest, width: int = len(COLUMNS)) -> None:
    if not workload.is_equal(found, expected, width):
        raise Mismatch(f"BigQuery has the count and checksum {found} for {what}, but Postgres has {expected}")


def total(*digests: Digest) -> Digest:
    return sum(rows for rows, _ in digests), sum(checksum for _, checksum in digests)


@contextmanager
def new_rig(plan: Plan, report: Report) -> Iterator[Rig]:
    directory = workspace.new_directory("bench")
    settings = {"shared_buffers": "2GB", **plan.settings}
    try:
        with closing(
            Stack(directory, settings, sidecar_args=plan.sidecar_args, emulator_env=KEEP_MEMORY)
        ) as stack:
            try:
                yield Rig(stack, report)
                if crashes := stack.crashes():
                    raise Mismatch("\n".join(["a process crashed:", *crashes]))
            except Exception:
                for name, log in stack.logs().items():
                    print(f"--- {name} log", *log.splitlines()[-30:], sep="\n", file=sys.stderr)
                raise
    finally:
        shutil.rmtree(directory)
