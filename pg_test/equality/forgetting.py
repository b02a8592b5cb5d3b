"""Two histories in which every version has a value of its own, so that it can be told which must be there and which not."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from equality.oracle import Difference, bag, compare
from harness.bigquery import BigQueryError, literal
from harness.stack import Stack
from harness.wait import until

PERIOD = timedelta(seconds=40)
OPTIONS = {
    "people": "compact_every => '20 s', partition_by => 'day'",
    "recent": f"compact_every => '1 day', deletes => 'soft', retain => '{PERIOD}'",
}
# People pass these keys on to one another.
SHARED_KEYS = 8
PATIENCE = 240


@dataclass
class Version:
    mark: str
    person: int
    # The transaction that replaced or deleted it committed between these.
    ended: tuple[datetime, datetime] | None = None


class Registry:
    def __init__(self, stack: Stack, numbers: random.Random) -> None:
        self.stack, self.numbers = stack, numbers
        self.versions: list[Version] = []
        # By key, each present version.
        self.present: dict[int, Version] = {}
        self.erased: set[int] = set()
        for table, options in OPTIONS.items():
            stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, person int, day date, mark text)")
            stack.sql(f"SELECT bq_cdc.add_table('{table}', 'append_only', {options})")

    def now(self) -> datetime:
        time: datetime = self.stack.value("SELECT clock_timestamp()")
        return time

    def write(self, statement: str, old: int | None, new: int | None) -> None:
        """One transaction on both tables, which takes a person from one key to another."""
        ended = None if old is None else self.present.pop(old)
        version = Version(f"mark-{len(self.versions)}-", ended.person if ended else len(self.versions))
        if new is not None:
            self.present[new] = version
            self.versions.append(version)
        values = f"{new}, {version.person}, current_date - {self.numbers.randrange(4)}, '{version.mark}'"
        before = self.now()
        self.stack.sql(
            ";".join(statement.replace("$t", table).replace("$values", values) for table in OPTIONS)
        )
        if ended:
            ended.ended = (before, self.now())

    def step(self) -> str:
        key, other = self.numbers.randrange(SHARED_KEYS), self.numbers.randrange(SHARED_KEYS)
        update, chance = (
            "UPDATE $t SET (id, person, day, mark) = ROW($values) WHERE id = {}".format,
            self.numbers.random(),
        )
        if key not in self.present:
            self.write("INSERT INTO $t VALUES ($values)", None, key)
        elif chance < 0.75:
            self.write(update(key), key, key if other in self.present else other)
        elif chance < 0.85:
            self.write(f"DELETE FROM $t WHERE id = {key}", key, None)
        elif chance < 0.88:
            self.stack.sql("SELECT bq_cdc.resync(%s)", [self.numbers.choice([*OPTIONS])])
        else:
            # A key that nobody else has had, since the request is for all who had it.
            person = self.present[key].person
            self.write(update(key), key, last := SHARED_KEYS + person)
            named = json.dumps(self.numbers.choice([{"id": last}, {"person": person}]))
            self.write(f"DELETE FROM $t WHERE id = {last}; SELECT bq_cdc.erase('$t', '{named}')", last, None)
            self.erased.add(person)
            return "erasures"
        return "writes to marked rows"

    def check_current(self, table: str) -> None:
        rows = [
            row
            for row in self.stack.bq.query(f"SELECT * FROM {table}_current")
            if not row.get("_etl_deleted")
        ]
        if difference := compare(f"{table}_current", bag(self.stack.rows(f"TABLE {table}")), bag(rows)):
            raise Difference(difference)

    def leftovers(self, table: str, cutoff: datetime | None) -> list[str]:
        """The marks that the table's objects have of erased people, and of versions that had ended by the cutoff."""
        try:
            stored = repr([self.stack.bq.list_rows(table + suffix) for suffix in ("", "_compacted")])
        except BigQueryError as error:
            return [str(error)]
        return [
            version.mark
            for version in self.versions
            if version.mark in stored
            and (version.person in self.erased or (cutoff and version.ended and version.ended[1] < cutoff))
        ]

    def check(self) -> None:
        pending = "SELECT * FROM bq_cdc.erasures WHERE state <> 'done'"
        # A job comes once in each period.
        cutoff, since = self.now() - 2 * PERIOD, self.now() - PERIOD / 4
        try:
            until(lambda: not self.stack.sql(pending), "the erasures", PATIENCE)
            if found := [
                mark for table in OPTIONS for mark in self.leftovers(table, None) if mark.startswith("mark")
            ]:
                raise Difference(f"erasures are confirmed, and BigQuery still has {found}")
            until(lambda: not self.leftovers("recent", cutoff), "old versions to go", PATIENCE)
        except TimeoutError as error:
            raise Difference(f"{error}: {self.stack.sql('TABLE bq_cdc.problems')}") from error
        for table in OPTIONS:
            self.check_current(table)
            self.check_others(table)
        self.check_period(since)

    def check_others(self, table: str) -> None:
        """Each version of everyone else was written once, and is still there unless it is past the period."""
        rows = self.stack.bq.list_rows(table)
        written = Counter(row["mark"] for row in rows if "/" not in row["_etl_sort_keys"][2])
        marks, horizon = {row["mark"] for row in rows}, self.now() - PERIOD
        for version in self.versions:
            may_go = table == "recent" and version.ended and version.ended[0] <= horizon
            if written[version.mark] > 1 or not (
                version.mark in marks or version.person in self.erased or may_go
            ):
                raise Difference(f"{table} has {version} {written[version.mark]} times")

    def check_period(self, since: datetime) -> None:
        """Just before some version ended, `_as_of` has it."""
        ended = [
            it for it in self.versions if it.ended and it.ended[0] > since and it.person not in self.erased
        ]
        for version in ended[-1:]:
            time = version.ended[0] if version.ended else since
            try:
                marks = [
                    row["mark"]
                    for row in self.stack.bq.query(f"SELECT mark FROM recent_as_of({literal(time)})")
                ]
            except BigQueryError:
                if time < self.now() - PERIOD:
                    return
                raise
            if marks.count(version.mark) != 1 and time > self.now() - PERIOD:
                raise Difference(f"recent_as_of({time}) has {marks}, and not {version}")
