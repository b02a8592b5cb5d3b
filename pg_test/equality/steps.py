"""What users do to a table. Each step gives SQL, which Postgres may well refuse."""

import random
from collections.abc import Callable

from equality.names import WEIGHTS as NAME_WEIGHTS
from equality.subjects import FILTER_FUNCTION, KEYS, PARTITION_KEYS, Subject, bounds
from harness.postgres import Connection

# By type, an expression of the integer `{n}`.
VALUES = {
    "integer": "{n}",
    "bigint": "{n} * 10000000000",
    "numeric(8,2)": "{n} / 4.0",
    "text": "'t ' || {n}",
    "character(6)": "'c' || {n}",
    "jsonb": "jsonb_build_object('n', {n})",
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


def insert(turn: Turn) -> str:
    values = "".join(f", {turn.value(type_name)}" for type_name in turn.types.values())
    names = "".join(f", {name}" for name in turn.types)
    return f"INSERT INTO {turn.t} (id, day{names}) VALUES ({turn.key}, {turn.day()}{values}) ON CONFLICT DO NOTHING"


def update(turn: Turn) -> str:
    changes = [f"{name} = {turn.value(type_name)}" for name, type_name in turn.types.items()]
    change = turn.numbers.choice([*changes, f"day = {turn.day()}"])
    cursor = turn.numbers.choice(["", ", updated_at = now()"])
    return f"UPDATE {turn.t} SET {change}{cursor} WHERE id BETWEEN {turn.key} AND {turn.key + 4}"


def change_key(turn: Turn) -> str:
    return f"UPDATE {turn.t} SET id = {turn.numbers.randrange(KEYS)} WHERE id = {turn.key}"


def delete(turn: Turn) -> str:
    return f"DELETE FROM {turn.t} WHERE id = {turn.key}"


def truncate(turn: Turn) -> str:
    return f"TRUNCATE {turn.numbers.choice([turn.t, turn.part])}"


def add_column(turn: Turn) -> str:
    type_name = turn.new_type()
    default = turn.numbers.choice(
        ["NULL", turn.value(type_name), turn.value(type_name, "(random() * 9)::int")]
    )
    return f"ALTER TABLE {turn.t} ADD {turn.free_name()} {type_name} DEFAULT {default}"


def drop_column(turn: Turn) -> str:
    return f"ALTER TABLE {turn.t} DROP {turn.column()}"


def rename_column(turn: Turn) -> str:
    return f"ALTER TABLE {turn.t} RENAME {turn.column()} TO {turn.free_name()}"


def swap_columns(turn: Turn) -> str:
    one, other = turn.column(), turn.column()
    renames = [(one, "spare"), (other, one), ("spare", other)]
    return "; ".join(f"ALTER TABLE {turn.t} RENAME {old} TO {new}" for old, new in renames)


def retype_column(turn: Turn) -> str:
    name, type_name = turn.column(), turn.new_type()
    using = turn.numbers.choice(["", f"USING {turn.value(type_name, 'id')}"])
    return f"ALTER TABLE {turn.t} ALTER {name} DROP DEFAULT, ALTER {name} TYPE {type_name} {using}"


def rename_label(turn: Turn) -> str:
    new = "still" if turn.label == "calm" else "calm"
    return f"ALTER TYPE {turn.t}_mood RENAME VALUE '{turn.label}' TO '{new}'"


def write_unlogged(turn: Turn) -> str:
    write = turn.numbers.choice([delete, update, truncate])(turn)
    return f"ALTER TABLE {turn.part} SET UNLOGGED; {write}; ALTER TABLE {turn.part} SET LOGGED"


def cluster(turn: Turn) -> str:
    return f"CLUSTER {turn.part} USING {turn.part}_pkey"


def replace_partition(turn: Turn) -> str:
    t, part = turn.t, turn.part
    rows = turn.numbers.choice(["", f"INSERT INTO {part} (id, day) VALUES ({turn.key}, {turn.day()});"])
    return turn.numbers.choice(
        [
            f"DROP TABLE {part}; CREATE TABLE {part} PARTITION OF {t} {bounds(turn.first)}",
            f"""DROP TABLE {part}; CREATE TABLE {part} (LIKE {t} INCLUDING ALL); {rows}
                ALTER TABLE {t} ATTACH PARTITION {part} {bounds(turn.first)}""",
            f"""ALTER TABLE {t} DETACH PARTITION {part}; DELETE FROM {part} WHERE id = {turn.key};
                ALTER TABLE {t} ATTACH PARTITION {part} {bounds(turn.first)}""",
        ]
    )


def change_identity(turn: Turn) -> str:
    return f"ALTER TABLE {turn.part} REPLICA IDENTITY {turn.numbers.choice(['DEFAULT', 'FULL'])}"


def replace_function(turn: Turn) -> str:
    return FILTER_FUNCTION.format(turn.numbers.randrange(3, 6))


def call(turn: Turn) -> str:
    return f"SELECT bq_cdc.{turn.numbers.choice(['resync', 'pause', 'resume'])}('{turn.t}')"


# Most DDL takes a new copy, which hides whatever went wrong before it. So it is rare.
WEIGHTS: dict[Callable[[Turn], str], float] = {
    insert: 30,
    update: 25,
    change_key: 6,
    delete: 8,
    add_column: 5,
    rename_column: 2,
    swap_columns: 1.5,
    rename_label: 1.5,
    truncate: 1,
    drop_column: 1,
    retype_column: 1,
    write_unlogged: 1,
    cluster: 1,
    replace_partition: 1,
    change_identity: 1,
    call: 1,
    replace_function: 0.5,
    **NAME_WEIGHTS,
}
