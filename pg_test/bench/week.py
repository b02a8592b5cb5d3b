"""What a week of one table costs as a mirror and as a compacted history, by the emulator's model of the bill."""

import random
import time
from datetime import UTC, datetime

from bench.report import Report, Sample
from bench.rig import Plan, Rig, new_rig
from harness.calendar import DAY_S, restart_ahead
from harness.workload import Mismatch

KEYS = ["upkeep_saving", "bill_saving"]
DAYS_HELD = 365
# Of the whole week, which a benchmark of fewer rows shortens in proportion.
ROWS, DAYS_MEASURED, INTERVALS = 2_000_000, 7, 96
# Intervals have an insert and an update in turn, and each has these queries of the dashboard.
QUERIES_IN_AN_INTERVAL = 3

TABLE = """CREATE TABLE {t} (id bigint PRIMARY KEY, customer_id bigint, status text, total numeric(10, 2), address text,
                             created_at timestamptz, updated_at timestamptz)"""
# The order with the id n is from interval 2n, counted from the first day that the table holds.
INSERT = """INSERT INTO {t} SELECT n, n * 7919 % 5000, 'new', n % 1000 / 4.0, md5(n::text) || ' Main Street', at, at
             FROM generate_series({first}, {last}) n,
             LATERAL (SELECT to_timestamp({origin} + n::bigint * 2 * {seconds})) made (at)"""
UPDATE = "UPDATE {t} SET status = 'paid', updated_at = now() WHERE id = {id}"
DASHBOARD = "SELECT status, COUNT(*) AS orders, SUM(total) AS total FROM {t} WHERE created_at >= '{day}' GROUP BY 1 ORDER BY 1"
VIEWS = {"mirror": "mirror", "history": "history_current"}


class Week:
    def __init__(self, rig: Rig, intervals: int) -> None:
        self.intervals, self.seconds = intervals, DAY_S // intervals
        self.rig, self.stack, self.numbers = rig, rig.stack, random.Random(0)
        self.origin = (int(time.time()) // DAY_S + 1 - DAYS_HELD) * DAY_S
        self.queries = dict.fromkeys(VIEWS, 0)

    def on_both(self, statement: str, **values: object) -> None:
        self.stack.sql(
            ";".join(
                statement.format(t=table, origin=self.origin, seconds=self.seconds, **values)
                for table in VIEWS
            )
        )

    def begin(self) -> None:
        self.on_both(f"{TABLE}; {INSERT}", first=0, last=DAYS_HELD * self.intervals // 2 - 1)
        self.stack.sql("""SELECT bq_cdc.add_table('mirror', partition_by => 'created_at', max_staleness => '15 min'),
                                 bq_cdc.add_table('history', 'append_only', partition_by => 'created_at',
                                                  compact_every => '1 day')""")
        self.rig.sync()
        self.compact()

    def compact(self) -> None:
        if error := self.stack.value("SELECT error FROM bq_cdc.compact('history')"):
            raise Mismatch(f"a compaction failed: {error}")

    def interval(self, number: int) -> None:
        day = self.origin + number // self.intervals * DAY_S
        if number % self.intervals == 0:
            restart_ahead(self.stack.pg, day - int(time.time()) + 60)
        newest = number // 2
        oldest = newest - 7 * self.intervals // 2 if self.numbers.random() < 0.99 else 0
        change = UPDATE if number % 2 else INSERT
        self.on_both(change, first=newest, last=newest, id=self.numbers.randrange(oldest, newest))
        self.rig.sync()
        # A query reads whole days of the history, so a compaction at noon costs the average of all times of day.
        if number % self.intervals == self.intervals // 2:
            self.compact()
        for table, view in VIEWS.items():
            query = DASHBOARD.format(t=view, day=datetime.fromtimestamp(day, UTC).isoformat())
            self.queries[table] += QUERIES_IN_AN_INTERVAL * self.stack.bq.bytes_processed(query)
            is_checked = number % self.intervals == self.intervals - 1
            if is_checked and self.stack.bq.query(query) != self.stack.rows(query.replace(view, table)):
                raise Mismatch(f"the dashboard of the {table} differs from Postgres")
        self.rig.emulator.advance(self.seconds)

    def upkeep(self) -> dict[str, int]:
        """Of the jobs, those of the sidecar name the compacted table."""
        jobs = [job for job in self.rig.emulator.jobs() if "history_compacted" in job["sql"]]
        parts = {"mirror": self.rig.emulator.bill()["merges"], "history": jobs}
        return {table: sum(part["bytes_processed"] or 0 for part in own) for table, own in parts.items()}


def measure(plan: Plan, report: Report) -> None:
    """The bytes are the same in every run, so there is one. Until the first noon, the history's tail has its copy."""
    share = min(plan.rows / ROWS, 1)
    days, intervals = max(int(DAYS_MEASURED * share), 1), 2 * max(int(INTERVALS * share / 2), 1)
    with new_rig(plan, report) as rig:
        rig.emulator.settings(defer_decoding=False)
        week, first = Week(rig, intervals), DAYS_HELD * intervals
        week.begin()
        for number in range(first, first + intervals):
            week.interval(number)
        before, week.queries = week.upkeep(), dict.fromkeys(VIEWS, 0)
        for number in range(first + intervals, first + (1 + days) * intervals):
            week.interval(number)
        upkeep = {table: spent - before[table] for table, spent in week.upkeep().items()}
        bills = {table: spent + week.queries[table] for table, spent in upkeep.items()}
        for key, spent in zip(KEYS, (upkeep, bills), strict=True):
            report.add(key, Sample.ratio(spent["mirror"] / 1e6, spent["history"] / 1e6, "MB"))
