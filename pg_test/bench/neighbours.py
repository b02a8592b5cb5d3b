"""How late a quiet mirror's rows arrive while a busy table beside it is in trouble."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from time import monotonic, sleep

from bench.report import Report, Sample
from bench.rig import COLUMNS, Plan, Rig, check, new_rig
from bench.throughput import CONNECTION_MB_PER_S, ROUND_TRIP_MS
from harness import workload
from harness.threads import alongside
from harness.wait import until
from harness.workload import ROWS_PER_TRANSACTION, Mismatch

KEY = "neighbour_latency_ms"
KEYS = [KEY]
MODE = "current_state"
QUIET_ROWS_PER_S = 100
BUSY_ROWS_PER_S = 20_000
# Of `--rows`. By default these are 300 MB of WAL.
BACKLOG_SHARE = 0.55
# Past those of the steady load.
BACKLOG = workload.INSERT.format(first="1000000000 + low", last="1000000000 + high")

QUIET = "CREATE TABLE quiet (id int PRIMARY KEY, created timestamptz DEFAULT now())"
STARTED = "SELECT id::text, (extract(epoch FROM created) * 1000000)::bigint FROM quiet"


def measure(plan: Plan, report: Report) -> None:
    with new_rig(plan, report) as rig:
        for _ in range(plan.runs):
            delays = {name: _worst_delay(rig, plan, trouble) for name, trouble in TROUBLES.items()}
            for name, delay in delays.items():
                report.add(f"{KEY}/{name}", Sample(delay))
            report.add(KEY, Sample(max(delays.values())))
        # It grows with the transaction, and so is no part of the key.
        rig.emulator.settings(round_trip_ms=ROUND_TRIP_MS, connection_mb_per_s=CONNECTION_MB_PER_S)
        report.add(f"{KEY}/is backfilled", Sample(_worst_delay(rig, plan, _backfill)))


@contextmanager
def _repeating(rig: Rig, per_second: float, statement: Callable[[int], str]) -> Iterator[None]:
    """Runs the statements for 0, 1, 2 and so on at this pace, on a connection of their own."""

    def run(stopping: threading.Event) -> None:
        with rig.stack.pg.connect() as connection:
            started = monotonic()
            for number in count():
                connection.execute(statement(number).encode())
                if stopping.wait(started + (number + 1) / per_second - monotonic()):
                    return

    with alongside(run):
        yield


def _hang(rig: Rig, plan: Plan) -> None:
    rig.emulator.inject("append", {"kind": "hang"}, table="orders", times=None)
    sleep(plan.seconds)
    rig.emulator.clear_faults()


def _truncate(rig: Rig, plan: Plan) -> None:
    with _repeating(rig, 1, lambda _: "TRUNCATE orders"):
        sleep(plan.seconds)


def _add_columns(rig: Rig, plan: Plan) -> None:
    with _repeating(rig, 1, lambda number: f"ALTER TABLE orders ADD added_{number} int"):
        sleep(plan.seconds)


def _catch_up(rig: Rig, plan: Plan) -> None:
    rig.stack.sql("SELECT bq_cdc.pause('orders')")
    rig.repeat(BACKLOG, int(plan.rows * BACKLOG_SHARE))
    rig.stack.sql("SELECT bq_cdc.resume('orders')")


def _backfill(rig: Rig, plan: Plan) -> None:
    rig.repeat(BACKLOG, plan.rows, step=plan.rows)


TROUBLES = {"hangs": _hang, "is truncated": _truncate, "gains columns": _add_columns, "catches up": _catch_up}


def _busy_rows(number: int) -> str:
    first = number * ROWS_PER_TRANSACTION
    return workload.INSERT.format(first=first, last=first + ROWS_PER_TRANSACTION - 1)


def _worst_delay(rig: Rig, plan: Plan, trouble: Callable[[Rig, Plan], None]) -> float:
    """In milliseconds, from the beginning of the trouble until the busy table is in step again."""
    rig.new_orders()
    rig.stack.sql(f"DROP TABLE IF EXISTS quiet; {QUIET}")
    rig.restart_sidecar()
    rig.add(MODE)
    rig.add(MODE, "quiet")
    rig.make_room(plan.rows, MODE)
    rig.stack.sql("CHECKPOINT")
    with (
        _repeating(rig, QUIET_ROWS_PER_S, lambda number: f"INSERT INTO quiet VALUES ({number})"),
        _repeating(rig, BUSY_ROWS_PER_S / ROWS_PER_TRANSACTION, _busy_rows),
    ):
        trouble(rig, plan)
        # Not with wait_for_sync, which wakes the decoder and would hurry the quiet table's rows.
        end = rig.stack.value("SELECT pg_current_wal_lsn()::text")
        has_passed = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots"
        until(lambda: rig.stack.value(has_passed, [end]), "the busy table", workload.SYNC_TIMEOUT_S)
    rig.sync()
    rig.note_memory("a neighbour in trouble")
    arrived: dict[str, int] = {}
    for at, keys in rig.emulator.arrivals(rig.destination("quiet"), "id"):
        arrived |= {key: at for key in keys if key not in arrived}
    started = dict(rig.stack.sql(STARTED))
    if arrived.keys() != started.keys():
        raise Mismatch("the quiet table's rows in BigQuery are not those in Postgres")
    check("orders", rig.emulator.digest(rig.destination(), COLUMNS), workload.source_digest(rig.stack))
    worst = max(arrived[key] - rig.clock_ahead_us - at for key, at in started.items()) / 1000
    rig.remove()
    rig.remove("quiet")
    return float(worst)
