"""What a step knows of its table, and the random values that it picks."""

import random
from collections.abc import Callable

from equality.subjects import KEYS, PARTITION_KEYS, Subject
from harness.postgres import Connection

# By type, an expression of the integer `{n}`.
VALUES = {
    "integer": "{n}",
    "bigint": "{n} * 10000000000",
    "numeric(8,2)": "{n} / 4.0",
    "text": "'t ' || {n}",
    "character(6)": "'c' || {n}",
    "jsonb": "jsonb_build_object('n', {n})",
    "integer[]": "ARRAY[{n}, 1]",
    "{t}_mood": "(enum_range(NULL::{t}_mood))[1 + {n} % 2]",
}
NAMES = [f"c{number}" for number in range(6)]


class Turn:
    """One step's view of its table."""

    def __init__(self, connection: Connection, subject: Subject, numbers: random.Random) -> None:
        self.subject, self.t, self.numbers = subject, subject.name, numbers
        query = """SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute
                   WHERE attrelid = %s::regclass AND attname ~ '^c[0-9]' ORDER BY attnum"""
        self.types: dict[str, str] = dict(connection.execute(query, [self.t]).fetchall())
        query = "SELECT enumlabel::text FROM pg_enum WHERE enumtypid = %s::regtype ORDER BY enumsortorder"
        self.label: str = connection.execute(query, [f"{self.t}_mood"]).fetchall()[0][0]
        self.oid: int = connection.execute("SELECT %s::regclass::oid", [self.t]).fetchall()[0][0]
        self.key = numbers.randrange(KEYS)
        self.first = self.key - self.key % PARTITION_KEYS
        self.part = f"{self.t}_{self.first}" if subject.is_partitioned else self.t

    def column(self) -> str:
        return self.numbers.choice(list(self.types) or NAMES)

    def free_name(self) -> str:
        return self.numbers.choice([name for name in NAMES if name not in self.types] or NAMES)

    def new_type(self) -> str:
        return self.numbers.choice(list(VALUES)).format(t=self.t)

    def value(self, type_name: str, number: str = "") -> str:
        template = VALUES[type_name.replace(f"{self.t}_", "{t}_")]
        return template.format(t=self.t, n=number or self.numbers.randrange(100))

    def day(self) -> str:
        return f"current_date - {self.numbers.choice([0, 1, 400, 20_000, -900])}"

    def insert(self, table: str) -> str:
        """Of one row into the table, or into one with its columns."""
        values = "".join(f", {self.value(type_name)}" for type_name in self.types.values())
        names = "".join(f", {name}" for name in self.types)
        return f"INSERT INTO {table} (id, day{names}) VALUES ({self.key}, {self.day()}{values})"


# Each step with how often it is taken. A step gives SQL, which Postgres may well refuse.
Weights = dict[Callable[[Turn], str], float]
