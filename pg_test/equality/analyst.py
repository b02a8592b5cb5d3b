"""Uses `_bq_cdc_sync`, the change feed, versions and soft deletes as an analyst would, and holds them against Postgres."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Any

from equality import oracle
from equality.oracle import Bag, Difference
from equality.subjects import Subject
from harness.bigquery import literal
from harness.stack import Stack
from harness.wait import until

Row = dict[str, Any]
PATIENCE = 180


def times(stack: Stack) -> dict[str, datetime]:
    has_view = stack.bq.table("_bq_cdc_sync") is not None
    rows = stack.bq.query("SELECT * FROM _bq_cdc_sync WHERE synced_through IS NOT NULL") if has_view else []
    return {row["bq_name"]: row["synced_through"] for row in rows}


def times_past_now(stack: Stack, subjects: list[Subject]) -> dict[str, datetime]:
    now = stack.value("SELECT clock_timestamp()")

    def past() -> dict[str, datetime] | None:
        found = times(stack)
        return found if all(found.get(subject.name, now) > now for subject in subjects) else None

    try:
        return until(past, "_bq_cdc_sync", PATIENCE)
    except TimeoutError as error:
        raise Difference(f"_bq_cdc_sync stays before {now}: {times(stack)}") from error


class Beacon:
    """A mirror whose rows are each known to have been committed by some time."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.committed_by: list[datetime] = []
        self.latest: dict[str, datetime] = {}
        stack.sql("CREATE TABLE beacon (id int PRIMARY KEY); SELECT bq_cdc.add_table('beacon')")

    def flash(self) -> None:
        self.stack.sql("INSERT INTO beacon VALUES (%s)", [len(self.committed_by)])
        self.committed_by.append(self.stack.value("SELECT clock_timestamp()"))

    def check(self) -> dict[str, datetime]:
        """No time is ahead of the rows, or before an earlier one. Gives them."""
        found = times(self.stack)
        if fallen := [name for name, time in self.latest.items() if name not in found or found[name] < time]:
            raise Difference(f"synced_through of {fallen} has gone back from {self.latest} to {found}")
        self.latest = found
        if "beacon" in found:
            due = {id for id, time in enumerate(self.committed_by) if time <= found["beacon"]}
            if missing := due - {row["id"] for row in self.stack.physical("beacon")}:
                raise Difference(f"synced_through is {found['beacon']}, and the beacon lacks {missing}")
        return found


class Follower:
    """Keeps a copy of some columns of a history by its change feed alone."""

    def __init__(self, stack: Stack, subject: Subject, columns: str) -> None:
        self.stack, self.subject, self.columns = stack, subject, columns
        self.after: datetime | None = None
        self.rows: Bag = Counter()

    def follow(self, through: datetime | None) -> None:
        if through is None or through == self.after:
            return
        call = f"{self.subject.name}_changes({literal(self.after)}, {literal(through)})"
        changes = self.stack.bq.query(f"SELECT {self.columns} FROM {call}")
        if self.subject.has_key:
            ids = [row["id"] for row in changes]
            if len(set(ids)) < len(ids):
                raise Difference(f"{call} gives a key twice: {changes}")
            self.rows = Counter(row for row in self.rows if dict(row)["id"] not in ids)
        else:
            self.rows.subtract(oracle.bag(row for row in changes if row["_etl_deleted"]))
        self.rows.update(oracle.bag(row for row in changes if not row["_etl_deleted"]))
        if -self.rows:
            raise Difference(f"{call} deletes rows that were never given: {-self.rows}")
        self.after = through

    def check(self) -> None:
        expected = oracle.source(self.stack, self.subject)
        if self.columns != "*":
            expected = oracle.bag({"id": dict(row)["id"]} for row in expected.elements())
        if difference := oracle.compare(f"the follower of {self.subject.name}", expected, +self.rows):
            raise Difference(difference)


def check_versions(stack: Stack, subject: Subject) -> None:
    """The present versions are the source, and none goes on where another with its values has ended."""
    name = f"{subject.name}_versions"
    rows = stack.bq.query(f"SELECT * EXCEPT (valid_from, valid_to) FROM {name}")
    current = oracle.bag(row for row in rows if row["_etl_is_current"])
    if difference := oracle.compare(name, oracle.source(stack, subject), current):
        raise Difference(difference)
    spans = defaultdict(list)
    for row in rows:
        spans[(*oracle.bag([row]), str(row["_etl_exact"]))].append(
            (row["_etl_effective_from"], row["_etl_effective_to"])
        )
    for values, own in spans.items():
        lasting = [span for span in own if span[0] != span[1]]
        if {begin for begin, _ in lasting} & {end for _, end in lasting}:
            raise Difference(f"{name} has a version of {values} that changes nothing: {own}")


def check_soft_deletes(stack: Stack, subject: Subject) -> None:
    """Every key that has ever had a version has one row, and the compacted table has the same."""
    if stack.value("SELECT deletes FROM bq_cdc.options WHERE table_name = %s", [subject.name]) != "soft":
        return

    def read(suffix: str) -> list[Row]:
        rows = stack.bq.query(f"SELECT * FROM {subject.name}{suffix} ORDER BY id")
        return [{name: value for name, value in row.items() if name != "_etl_key"} for row in rows]

    current, compacted = read("_current"), read("_compacted")
    keys = sorted({row["id"] for row in read("_versions")})
    if [row["id"] for row in current] != keys or compacted != current:
        odd = [pair for pair in zip(current, compacted, strict=False) if pair[0] != pair[1]]
        raise Difference(f"the soft deletes of {subject.name} differ: {odd[:2]}, for the keys {keys}")
