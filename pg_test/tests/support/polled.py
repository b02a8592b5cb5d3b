"""What the tests of sources without WAL share."""

from harness.wait import until
from support import source_columns

# No read comes by itself, so each is one that the test has asked for.
NEVER = "31 days"


def add(stack, relation, capture="poll", sync=True, **options):
    options = {"every": NEVER, **({"cursor_column": "updated_at"} if capture == "poll" else {}), **options}
    arguments = "".join(f", {name} => %({name})s" for name in options)
    stack.sql(f"SELECT bq_cdc.add_table('{relation}', capture => '{capture}'{arguments})", options)
    if sync:
        stack.sync()


def alter(stack, relation, arguments):
    stack.sql(f"SELECT bq_cdc.alter_table('{relation}', {arguments})")


def create(stack, table="t", rows=3, kind="TABLE"):
    stack.sql(f"CREATE {kind} {table} (id int PRIMARY KEY, v text, updated_at timestamptz DEFAULT now())")
    stack.sql(f"INSERT INTO {table} SELECT g, 'v' || g, '2024-01-01' FROM generate_series(1, {rows}) g")


def values(stack, relation, sync=True):
    """By id, the column v as a query on the table's name in BigQuery gives it."""
    if sync:
        stack.sync()
    rows = [source_columns(row) for row in stack.mirror(relation)]
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row["v"] for row in rows}


def flagged(stack):
    return dict(stack.sql("SELECT reason, count FROM bq_cdc.flagged_values"))


def failure(stack, relation, words):
    """Asks for reads until the table shows an error with these words."""

    def showing():
        stack.sql("SELECT bq_cdc.wait_for_sync('0.3 s')")
        row = stack.table(relation)
        return row if row["state"] == "error" and words in row["last_error"] else None

    return until(showing, f"{relation} to fail with {words!r}")
