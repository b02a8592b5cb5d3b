"""Writes to a table, and changes to its columns, its partitions and its storage."""

from equality.subjects import FILTER_FUNCTION, KEYS, bounds
from equality.turn import Turn, Weights


def insert(turn: Turn) -> str:
    return f"{turn.insert(turn.t)} ON CONFLICT DO NOTHING"


def update(turn: Turn) -> str:
    changes = [f"{name} = {turn.value(type_name)}" for name, type_name in turn.types.items()]
    change = turn.numbers.choice([*changes, f"day = {turn.day()}"])
    cursor = turn.numbers.choice(["", ", updated_at = now()"])
    return f"UPDATE {turn.t} SET {change}{cursor} WHERE id BETWEEN {turn.key} AND {turn.key + 4}"


def touch(turn: Turn) -> str:
    return f"UPDATE {turn.t} SET id = id WHERE id <= {turn.key}"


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


def resync(turn: Turn) -> str:
    return f"SELECT bq_cdc.resync('{turn.t}')"


# Most DDL takes a new copy, which hides whatever went wrong before it. So it is rare.
WEIGHTS: Weights = {
    insert: 70,
    update: 60,
    touch: 4,
    change_key: 15,
    delete: 20,
    add_column: 5,
    rename_column: 2,
    swap_columns: 1.5,
    rename_label: 1.5,
    truncate: 2,
    drop_column: 1,
    retype_column: 1,
    write_unlogged: 1,
    cluster: 1,
    replace_partition: 4,
    change_identity: 1,
    call: 1,
    replace_function: 0.5,
}
# Those that leave the columns as they are.
OF_ROWS: Weights = {
    insert: 8,
    update: 6,
    touch: 2,
    change_key: 3,
    delete: 4,
    truncate: 1,
    replace_partition: 1,
    resync: 1,
}
