"""One stack under load, with the means to disturb it and to check it."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

from chaos import audit, oracle, workload
from chaos.faults import Fault, Faults
from chaos.kills import Killer, Victim
from chaos.model import Image, Table, image
from chaos.tally import ASKED, NARROWED, SKIPPED, WIDENED, Tally
from harness.stack import Stack

SETTINGS = {
    **audit.SETTINGS,
    # Processes die here, not the machine, so what they have written survives.
    "fsync": "off",
    "max_worker_processes": 16,
    "logical_decoding_work_mem": "64kB",
    "max_prepared_transactions": workload.WRITERS,
    # A commit that asks for this standby stays written but invisible until it is cancelled.
    "synchronous_standby_names": "absent",
    "synchronous_commit": "local",
    "log_line_prefix": "%m [%p] <%b> ",
    "bq_cdc.copy_range_size": 4,
}
# How long the write path takes to notice that a table has replaced another.
UNNOTICED_MS = 60_000
# Each round draws how its BigQuery behaves.
BEHAVIOURS: dict[str, list[object]] = {
    "round_trip_ms": [5, 10, 30],
    "second_connection": ["evict", "refuse"],
    "schema_lag_ms": [0, 200],
    "denied_after_create_ms": [0, 100],
    "lost_rows_after_recreate_ms": [UNNOTICED_MS],
}

SERVER_ERROR = re.compile(r"^.*(?:> ERROR|<bq_cdc [^>]*> FATAL): .*$", re.MULTILINE)
# A worker obeys SIGTERM, or a snapshot's keeper dies just as another copier imports it.
CAUSED_BY_A_KILL = re.compile(
    r"FATAL: .* due to administrator command"
    r"|copier> ERROR: +(invalid snapshot identifier|snapshot .* does not exist|could not import)"
)
# The stored lanes of a table's changes. A lane's hundreds are its track.
LANES = """
SELECT l.* FROM bq_cdc.lanes l
JOIN bq_cdc.table_state s USING (table_id) JOIN bq_cdc.sources t ON t.id = table_id
WHERE t.bq_name = %s AND l.lane / 100 = (s.state#>>'{run,lane}')::bigint ORDER BY l.lane"""
RECOVERED = re.compile(r"(\d+) rows were stored but not recorded")


class Difference(Exception):
    """A promise was broken."""


class Arena:
    def __init__(self, stack: Stack, random: Random, tally: Tally) -> None:
        assert stack.emulator is not None
        self.stack = stack
        self.emulator = stack.emulator
        self.random = random
        self.tally = tally
        self.faults = Faults(self.emulator, random, tally.faults)
        self.killer = Killer(stack, self.faults, random, tally.kills)
        self.workload = workload.Workload(stack.pg, random)
        self.tables: list[Table] = []
        self._last_event = 0
        self._allowed_gap: tuple[str, str] | None = None
        self._widths: dict[Table, int] = {}

        self.emulator.settings(**{name: random.choice(values) for name, values in BEHAVIOURS.items()})
        self.killer.start_sidecar()
        stack.start(start_sidecar=False)
        self._audit = audit.Audit(stack)
        for table in workload.TABLES:
            stack.sql(workload.create(table))
            self._audit.watch(table)
            stack.sql(workload.fill(table))

    def note(self, text: str) -> None:
        """Keeps a log to read beside the server's and the sidecar's."""
        now = time.time()
        with (self.stack.directory / "chaos.log").open("a") as log:
            print(f"{time.strftime('%T', time.gmtime(now))}.{int(now % 1 * 1000):03} {text}", file=log)

    def add(self, table: Table) -> None:
        mode = "append_only" if table.is_history else "current_state"
        self.stack.sql("SELECT bq_cdc.add_table(%s, %s)", [table.name, mode])
        self.tables.append(table)

    def remove(self, table: Table, *options: str) -> None:
        self.stack.sql(f"SELECT bq_cdc.remove_table({', '.join(['%s', *options])})", [table.name])
        self.tables.remove(table)

    @contextmanager
    def expecting_gap(self, table: Table, words: str = "") -> Iterator[None]:
        """Lets the table have a gap event that has these words."""
        self.read_events()
        self._allowed_gap = (table.name, words)
        yield
        self.read_events()
        self._allowed_gap = None

    @contextmanager
    def noticing_replacements(self, sooner: bool) -> Iterator[None]:
        self.emulator.settings(lost_rows_after_recreate_ms=1000 if sooner else UNNOTICED_MS)
        yield
        self.emulator.advance(UNNOTICED_MS / 1000)
        self.emulator.settings(lost_rows_after_recreate_ms=UNNOTICED_MS)

    def pick(self, is_history: bool | None = None) -> Table:
        table = self.random.choice([each for each in self.tables if is_history in (None, each.is_history)])
        self.note(f"  on {table.name}")
        return table

    def state(self, table: Table) -> dict[str, Any]:
        return self.stack.table(table.name)

    def lanes(self, table: Table) -> list[dict[str, Any]]:
        return self.stack.rows(LANES, [table.name])

    def note_widths(self) -> None:
        for table in self.tables:
            if width := len(self.lanes(table)):
                before, self._widths[table] = self._widths.get(table, width), width
                if width != before:
                    self.note(f"    {table.name} went from {before} lanes to {width}")
                    self.tally.counts[WIDENED if width > before else NARROWED] += 1

    def kill(self, victim: Victim, held: Fault | None = None) -> None:
        window = self.killer.kill(victim, held)
        self.note(f"  killed {victim.value} in the window '{window.value}', holding {held}")

    def settle(self) -> None:
        """Waits until BigQuery is in step, and compares the mirrors.

        Later changes wipe out what is wrong with a mirror, and a copy or a TRUNCATE all of it. So this is
        done often, and always before those two.
        """
        # Catching up comes first, so that it happens under load.
        self.stack.sync()
        # Those that are left would fail our own reading.
        self.faults.clear()
        with self.workload.paused():
            self.stack.sync()
            self._check_mirrors()

    def _is_allowed_gap(self, table: str | None, detail: str) -> bool:
        if table is None or self._allowed_gap is None:
            return False
        name, words = self._allowed_gap
        return table.removeprefix("public.") == name and words in detail

    def read_events(self) -> None:
        """Called often, because the log keeps only its last entries."""
        events = "SELECT id, table_name, event, detail FROM bq_cdc.event_log WHERE id > %s ORDER BY id"
        for number, table, event, detail in self.stack.sql(events, [self._last_event]):
            self._last_event = number
            self.note(f"    event of {table}: {event}: {detail}")
            if event == "gap" and not self._is_allowed_gap(table, detail):
                raise Difference(f"{table}: a gap was recorded: {detail}")
            if event == "stream_recovered" and (rows := RECOVERED.search(detail)):
                self.tally.counts[SKIPPED] += int(rows[1])
                self.tally.counts[ASKED] += detail.startswith("Asked")
        _raise_any(self.workload.failures())

    def check(self) -> None:
        """Ends the workload, and compares everything."""
        stack = self.stack
        self.workload.stop()
        self.faults.clear()
        stack.sync()
        self.read_events()
        errors = [line for line in SERVER_ERROR.findall(stack.pg.log()) if not CAUSED_BY_A_KILL.search(line)]
        _raise_any(stack.crashes() + errors)
        self._check_tables(self.tables)

    def check_table(self, table: Table) -> None:
        """The writers must be paused, and BigQuery in step."""
        self._check_tables([table])

    def _check_tables(self, tables: list[Table]) -> None:
        committed, differences = self._audit.read(), []
        for table in tables:
            transactions = committed[table.name]
            if oracle.replay(transactions) != self._source(table):
                differences.append(f"{table.name}: the audit itself does not add up to the source")
            if table.is_history:
                state = self.state(table)
                rows = self.stack.bq.list_rows(state["bq_table"])
                verdict = oracle.check_history(table, transactions, rows, state["generation"])
                differences += [f"{table.name}: {difference}" for difference in verdict.differences]
                self.tally.counts += verdict.compared
        _raise_any(differences)
        self._check_mirrors()
        for table in self._mirrors():
            if table in tables:
                self._check_view(table)

    def _mirrors(self) -> list[Table]:
        return [table for table in self.tables if not table.is_history]

    def _source(self, table: Table) -> Counter[Image]:
        return Counter(map(image, self.stack.rows(f"SELECT * FROM {table.name}")))

    def _check_mirrors(self) -> None:
        for table in self._mirrors():
            self.check_mirror(table, self.state(table)["bq_table"])

    def check_mirror(self, table: Table, physical: str) -> None:
        differences = oracle.check_rows(table, self._source(table), self.stack.bq.list_rows(physical))
        _raise_any(f"{table.name}: {difference}" for difference in differences)
        self.tally.counts["comparisons of a mirror"] += 1

    def _check_view(self, table: Table) -> None:
        behind = Counter(map(image, self.stack.physical(table.name)))
        if Counter(map(image, self.stack.mirror(table.name))) != behind:
            raise Difference(f"{table.name}: the view does not show {self.state(table)['bq_table']}")


def _raise_any(differences: Iterable[str]) -> None:
    if found := list(differences):
        raise Difference("\n".join(found))
