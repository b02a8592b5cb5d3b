"""Steps that give a name to another table or column, and steps that change a table's options."""

from equality.subjects import KEYS, PARTITION_KEYS, Subject, bounds
from equality.turn import Turn, Weights

# Every table has these, whatever the other steps do.
LISTED = "id, day, updated_at"


def _suffixes(subject: Subject) -> list[str]:
    """Of the table itself and of its partitions."""
    return ["", *(f"_{first}" for first in range(0, KEYS, PARTITION_KEYS) if subject.is_partitioned)]


def _rename(subject: Subject, old: str, new: str) -> str:
    return "; ".join(
        f"ALTER TABLE {old}{suffix} RENAME TO {new}{suffix}; "
        f"ALTER INDEX IF EXISTS {old}{suffix}_pkey RENAME TO {new}{suffix}_pkey"
        for suffix in _suffixes(subject)
    )


def _build(subject: Subject, name: str, model: str, lacking: int) -> str:
    """A copy that lacks some rows, so that BigQuery differs if it stays with the model."""
    statements = [
        f"CREATE TABLE {name} (LIKE {model} INCLUDING DEFAULTS)"
        + (" PARTITION BY RANGE (id)" if subject.is_partitioned else ""),
        *(
            f"CREATE TABLE {name}{suffix} PARTITION OF {name} {bounds(int(suffix[1:]))}"
            for suffix in _suffixes(subject)[1:]
        ),
        f"ALTER TABLE {name} ADD PRIMARY KEY (id)"
        if subject.has_key
        else "; ".join(f"ALTER TABLE {name}{suffix} REPLICA IDENTITY FULL" for suffix in _suffixes(subject)),
        f"INSERT INTO {name} SELECT * FROM {model} WHERE id % 5 <> {lacking % 5} ON CONFLICT DO NOTHING",
    ]
    return "; ".join(statements)


def retire(subject: Subject) -> str:
    t = subject.name
    return f"DROP TABLE IF EXISTS {t}_old CASCADE; {_rename(subject, t, t + '_old')}"


def succeed(subject: Subject, lacking: int) -> str:
    """After `retire`, as a log is rotated."""
    return _build(subject, subject.name, f"{subject.name}_old", lacking)


def swap_table(turn: Turn) -> str:
    subject, t = turn.subject, turn.t
    return f"{_build(subject, t + '_new', t, turn.key)}; {retire(subject)}; {_rename(subject, t + '_new', t)}"


def move_table_away(turn: Turn) -> str:
    moves = "; ".join(f"ALTER TABLE {turn.t}{suffix} SET SCHEMA attic" for suffix in _suffixes(turn.subject))
    return f"""CREATE SCHEMA IF NOT EXISTS attic; DROP TABLE IF EXISTS attic.{turn.t} CASCADE; {moves};
               {_build(turn.subject, turn.t, "attic." + turn.t, turn.key)}"""


def recreate_table(turn: Turn) -> str:
    return f"""CREATE TABLE saved (LIKE {turn.t} INCLUDING DEFAULTS); INSERT INTO saved TABLE {turn.t};
               DROP TABLE {turn.t} CASCADE; {_build(turn.subject, turn.t, "saved", turn.key)}; DROP TABLE saved"""


def replace_column(turn: Turn) -> str:
    """`day` is in layouts, `updated_at` is a cursor, and both are in lists of columns."""
    name, definition, value = turn.numbers.choice(
        [
            ("day", "date", "day + 1"),
            ("updated_at", "timestamptz DEFAULT now()", "updated_at - interval '1 day'"),
        ]
    )
    alter = f"ALTER TABLE {turn.t}"
    exchange = turn.numbers.choice(
        [
            f"{alter} DROP {name}; {alter} RENAME next TO {name}",
            f"{alter} RENAME {name} TO former; {alter} RENAME next TO {name}; {alter} DROP former",
        ]
    )
    return f"{alter} ADD next {definition}; UPDATE {turn.t} SET next = {value}; {exchange}"


def _alter(turn: Turn, arguments: str, expected: str = "") -> str:
    note = f"; UPDATE expected SET {expected} WHERE name = '{turn.t}'" if expected else ""
    return f"SELECT bq_cdc.alter_table('{turn.t}', {arguments}, old_rows => 'keep'){note}"


def change_layout(turn: Turn) -> str:
    choices = ["reset => '{cluster_by, partition_by}'"]
    if turn.subject.has_key:
        choices += [
            "cluster_by => '{day, id}'",
            "partition_by => 'year(day)'",
            "partition_by => 'month(updated_at)'",
        ]
    return _alter(turn, turn.numbers.choice(choices))


def change_views(turn: Turn) -> str:
    choices = ["types => 'native'", "types => 'standard'"]
    if turn.subject.is_history and turn.subject.has_key:
        choices += ["deletes => 'soft'", "deletes => 'hard'"]
    return _alter(turn, turn.numbers.choice(choices))


def change_filter(turn: Turn) -> str:
    """Without a key, a filter would stop the table at each change of its replica identity."""
    row_filter = turn.numbers.choice(
        ["true", "wanted(id)", f"id <> {turn.key}"] if turn.subject.has_key else ["true"]
    )
    return _alter(turn, f"row_filter => '{row_filter}'", f"row_filter = '{row_filter}'")


def change_columns(turn: Turn) -> str:
    if turn.numbers.random() < 0.5:
        return _alter(turn, "reset => '{columns, exclude_columns}'", "columns = '*'")
    return _alter(turn, f"columns => '{{{LISTED}}}'", f"columns = '{LISTED}'")


WEIGHTS: Weights = {
    swap_table: 0.7,
    move_table_away: 0.4,
    recreate_table: 0.7,
    replace_column: 2,
    change_layout: 1,
    change_views: 1,
    change_filter: 1,
    change_columns: 1.5,
}
