"""Holds what users query in BigQuery against what they query in Postgres."""

from harness.stack import Stack
from support import PAIR, bag


def query(stack: Stack, name: str, rest: str = "") -> list[dict[str, object]]:
    return stack.bq.query(f"SELECT * FROM `{stack.bq.project}.{stack.bq.dataset}.{name}` {rest}")


def assert_equal(stack: Stack, table: str, source: str = "TABLE {t}") -> None:
    """The mirror, or the history's `_current`, has the rows of `source`, and nothing is reported but a gap."""
    stack.sync()
    row = stack.table(table)
    name = row["bq_name"] + ("_current" if row["write_mode"] == "append_only" else "")
    assert bag(query(stack, name)) == bag(stack.rows(source.replace("{t}", table)))
    reported = "SELECT problem FROM bq_cdc.problems WHERE subject = %s AND problem !~ 'lacks the changes'"
    found = stack.sql(reported, [table])
    assert found == [], found


def assert_pair_equal(stack: Stack, source: str = "TABLE {t}") -> None:
    for table in PAIR:
        assert_equal(stack, table, source)


def assert_verified(stack: Stack) -> None:
    """Both tables equal their sources, and `verify` agrees."""
    assert_pair_equal(stack)
    assert [stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table]) for table in PAIR] == [True, True]
