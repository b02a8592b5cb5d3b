"""Many tables, ten times the rows, and ten times the rows in one transaction.

BigQuery's quota makes minutes of setting up the many tables, in which the machine is nearly idle. So the work
that is not timed runs meanwhile, and nothing is timed until both have ended.
"""

from contextlib import ExitStack

from bench import usage
from bench.report import RSS, Report, Sample
from bench.rig import COLUMNS, FROM_MODEL, Plan, Rig, check, new_rig, total
from harness import workload
from harness.wait import until
from harness.workload import SYNC_TIMEOUT_S, Digest

MANY, TEN_TIMES, ONE = "many_tables", "ten_times", "large_transaction"
KEYS = [MANY, TEN_TIMES, ONE, RSS]


def measure(plan: Plan, report: Report) -> None:
    with ExitStack() as rigs:
        many = large = None
        if report.wants(MANY):
            many = ManyTables(rigs.enter_context(new_rig(plan, report)), plan)
        if report.wants(TEN_TIMES, ONE, RSS):
            large = Large(rigs.enter_context(new_rig(plan, report)), plan)
            if report.wants(ONE, RSS):
                large.one_transaction()
            if not report.wants(TEN_TIMES, ONE):
                large = None
        if not (many or large):
            return
        if large:
            large.write_backlog()
        single = rigs.enter_context(new_rig(plan, report))
        source = single.make_model(plan.rows)
        single.make_room(plan.rows, plan.mode)
        if many:
            many.finish_setup()

        baselines, large_rates = [], []
        for run in range(max(plan.runs, plan.large_runs if large else 0)):
            baselines.append(_one_table(single, plan.mode, source))
            if large and run < plan.large_runs:
                if run > 0:
                    large.write_backlog()
                large_rates.append(large.stream())
            if large:
                report.add(TEN_TIMES, Sample.ratio(large_rates[-1], baselines[-1]))
            if many and run < plan.runs:
                report.add(MANY, Sample.ratio(many.stream(run), baselines[-1]))


def _one_table(rig: Rig, mode: str, source: Digest) -> float:
    rows = source[0]
    rig.begin_backlog(mode)
    rig.repeat(FROM_MODEL, rows)
    timing = rig.stream("one table")
    rig.verify_appended(source)
    rig.remove()
    return rows / timing.seconds


class Large:
    def __init__(self, rig: Rig, plan: Plan) -> None:
        self._rig = rig
        self._mode = plan.mode
        self._rows = plan.rows * 10
        self._source = rig.make_model(self._rows)
        #: The decoder's CPU seconds for the rows in one transaction.
        self._in_one: float | None = None

    def one_transaction(self) -> None:
        """As a history, whose rows are the larger. Only memory and the decoder's CPU count, so the check runs alongside."""
        rig = self._rig
        rig.begin_backlog("append_only")
        rig.repeat(FROM_MODEL, self._rows, step=self._rows)
        destination, received = rig.destination(), []

        def has_arrived() -> bool:
            done = rig.stack.value("SELECT bq_cdc.wait_for_sync('2 s')")
            received.append(rig.emulator.drain(destination, COLUMNS))
            return bool(done)

        rig.settle_wal()
        with rig.timed("one large transaction") as timing:
            rig.stack.sidecar.start()
            until(has_arrived, "the large transaction", SYNC_TIMEOUT_S)
        check(rig.destination(), total(*received), self._source)
        self._in_one = timing.cpu["decoder"]
        rig.report.add(RSS, Sample(usage.peak_rss_mb(rig.stack.sidecar.pid)))
        rig.remove()

    def write_backlog(self) -> None:
        self._rig.begin_backlog(self._mode)
        self._rig.repeat(FROM_MODEL, self._rows)
        self._rig.make_room(self._rows, self._mode)
        self._rig.stack.sql("CHECKPOINT")

    def stream(self) -> float:
        timing = self._rig.stream(TEN_TIMES)
        self._rig.verify_appended(self._source)
        self._rig.remove()
        if self._in_one is not None:
            self._rig.report.add(ONE, Sample.ratio(self._in_one, timing.cpu["decoder"], "s of CPU"))
        return self._rows / timing.seconds


class ManyTables:
    """The workload's transactions go to the tables in turn. Its server is down while another is timed."""

    def __init__(self, rig: Rig, plan: Plan) -> None:
        self._rig = rig
        self._rows = plan.rows
        self._mode = plan.mode
        self._tables = [f"orders_{number}" for number in range(plan.tables)]
        for table in self._tables:
            rig.stack.sql(workload.CREATE.replace("orders", table))
        rig.stack.sql(
            "SELECT bq_cdc.add_table(t, %s) FROM unnest(%s::regclass[]) t", [plan.mode, self._tables]
        )

    def finish_setup(self) -> None:
        self._rig.sync()
        self._rest()

    def _rest(self) -> None:
        self._rig.stop_sidecar()
        self._rig.stack.pg.stop()

    def stream(self, run: int) -> float:
        rig, step = self._rig, workload.ROWS_PER_TRANSACTION
        rig.start_postgres()
        # A TRUNCATE would make every table anew in BigQuery, so each run adds to the last one's rows.
        before, last = run * self._rows, (run + 1) * self._rows
        for number, first in enumerate(range(before + 1, last + 1, step)):
            insert = workload.INSERT.format(first=first, last=min(first + step - 1, last))
            rig.stack.sql(insert.replace("orders", self._tables[number % len(self._tables)]))
        # Small requests take the emulator far more room.
        rig.make_room(3 * self._rows, self._mode)
        timing = rig.stream(MANY)
        for table, destination in rig.destinations().items():
            expected = workload.source_digest(rig.stack, f"{table} WHERE id > {before}")
            check(table, rig.emulator.drain(destination, COLUMNS), expected)
        stats = rig.emulator.stats()
        for name in ("peak_connections", "streams_created", "quota_refusals"):
            rig.report.fact(f"{MANY}, {name.replace('_', ' ')}", stats[name])
        self._rest()
        return self._rows / timing.seconds
