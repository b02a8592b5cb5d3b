"""Replication beside a running application: how late rows arrive, and what the application loses."""

import math
import re
from time import perf_counter

from bench.report import Report, Sample
from bench.rig import Plan, Rig, check, new_rig
from harness import workload
from harness.stack import MODES
from harness.wait import until
from harness.workload import Mismatch

LATENCY, PGBENCH = "latency_p99_ms", "pgbench_tps"
KEYS = [LATENCY, PGBENCH]
TRANSACTIONS_PER_S = 1000
ACCOUNTS_PER_SCALE = 100_000

# A transaction starts before it commits, so its `now()` can only overstate the latency.
ONE_ROW = (
    "WITH next AS (SELECT nextval('ids') AS n)"
    + workload.INSERT.format(first="(SELECT n FROM next)", last="(SELECT n FROM next)")
    + ";"
)
STARTED = "SELECT id::text, (extract(epoch FROM created) * 1000000)::bigint FROM orders"

# Each table's write mode, and the columns that hold values.
PGBENCH_TABLES = {
    "pgbench_accounts": ("current_state", ["aid", "bid", "abalance"]),
    "pgbench_branches": ("current_state", ["bid", "bbalance"]),
    "pgbench_tellers": ("current_state", ["tid", "bid", "tbalance"]),
    "pgbench_history": ("append_only", ["tid", "bid", "aid", "delta"]),
}


def measure(plan: Plan, report: Report) -> None:
    with new_rig(plan, report) as rig:
        if report.wants(LATENCY):
            rig.stack.sql("CREATE SEQUENCE ids")
            for _ in range(plan.runs):
                report.add(LATENCY, Sample(max(_latency(rig, mode, plan.seconds) for mode in MODES)))
        if report.wants(PGBENCH):
            scale = max(plan.rows // 2 // ACCOUNTS_PER_SCALE, 1)
            rig.stack.pg.run("pgbench", "--initialize", "--quiet", f"--scale={scale}")
            for run in range(plan.runs):
                # They take turns to go first, because the tables age.
                order = (False, True) if run % 2 == 0 else (True, False)
                rates = {replicated: _tps(rig, replicated, plan.seconds) for replicated in order}
                report.add(PGBENCH, Sample.ratio(rates[True], rates[False], "tps"))


def _pgbench(rig: Rig, seconds: int, *options: str) -> tuple[int, float]:
    """The transactions made, and how many a second."""
    output = rig.stack.pg.run(
        "pgbench", "--no-vacuum", "--client=4", "--jobs=2", f"--time={seconds}", *options
    )
    found = re.search(r"actually processed: (\d+).*^tps = ([\d.]+)", output, re.DOTALL | re.MULTILINE)
    if found is None:
        raise RuntimeError(f"pgbench gave no rate:\n{output}")
    return int(found[1]), float(found[2])


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(len(values) * share) - 1]


def _latency(rig: Rig, mode: str, seconds: int) -> float:
    rig.new_orders()
    rig.restart_sidecar()
    rig.add(mode)
    rig.stack.sql("CHECKPOINT")
    destination = rig.destination()
    script = rig.stack.directory / "one_row.sql"
    script.write_text(ONE_ROW)

    def received() -> int:
        return int(rig.emulator.stats()["tables"].get(destination, {}).get("rows", 0))

    before = received()
    with rig.timed(f"latency {mode}"):
        rows, rate = _pgbench(rig, seconds, f"--rate={TRANSACTIONS_PER_S}", f"--file={script}")
        # Not with wait_for_sync, which wakes the decoder and would hurry the last rows.
        until(lambda: received() >= before + rows, "the last rows")
    rig.sync()
    arrived = {key: at for at, keys in rig.emulator.arrivals(destination, "id") for key in keys}
    rig.verify_appended(workload.source_digest(rig.stack))
    delays = [(arrived[key] - rig.clock_ahead_us - started) / 1000 for key, started in rig.stack.sql(STARTED)]
    if min(delays) < 0:
        raise Mismatch("a row arrived before it was written; was the clock set back?")
    rig.remove()
    rig.report.add(f"{LATENCY}/{mode}", Sample(percentile(delays, 0.99), rate, TRANSACTIONS_PER_S, "tps"))
    rig.report.add(f"{LATENCY}/{mode}, p50", Sample(percentile(delays, 0.5)))
    return percentile(delays, 0.99)


def _tps(rig: Rig, replicated: bool, seconds: int) -> float:
    rig.stack.sql("TRUNCATE pgbench_history")
    rig.stack.sql(f"VACUUM {', '.join(PGBENCH_TABLES)}")
    rig.restart_sidecar()
    if replicated:
        for table, (mode, _) in PGBENCH_TABLES.items():
            rig.add(mode, table)
    rig.stack.sql("CHECKPOINT")
    with rig.timed("pgbench" if replicated else "pgbench, baseline"):
        transactions, rate = _pgbench(rig, seconds)
        ended = perf_counter()
        rig.sync()
        # Replication that has fallen behind has put off part of its cost, so catching up counts.
        catching_up = perf_counter() - ended if replicated else 0
    if replicated:
        for table, (_, columns) in PGBENCH_TABLES.items():
            found = rig.emulator.digest(rig.destination(table), columns)
            check(table, found, workload.source_digest(rig.stack, table, columns), len(columns))
            rig.remove(table)
    return transactions / (transactions / rate + catching_up)
