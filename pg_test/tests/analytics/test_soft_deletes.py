"""With `deletes => 'soft'`, a history's present rows include those that were deleted."""

import pytest
from support import error_of
from support.compaction import base, compact, jobs
from support.project import wait_for_problem

from harness.administrator import RATE_WINDOW_S


def present(stack, statements=""):
    """By id, what `_current` and `_compacted` agree on after these transactions."""
    for statement in filter(None, statements.split("|")):
        stack.sql(statement)
    stack.emulator.advance(RATE_WINDOW_S)
    assert compact(stack)["error"] is None
    rows = sorted(stack.bq.query("SELECT * FROM t_current"), key=lambda row: row["id"])
    compacted = [{name: row[name] for name in row if name != "_etl_key"} for row in base(stack)]
    assert sorted(compacted, key=lambda row: row["id"]) == rows
    return {row["id"]: row for row in rows}


def shown(rows):
    return [(id, row["v"], row["_etl_deleted"]) for id, row in rows.items()]


def test_deleted_rows_keep_their_last_values_and_their_times(stack):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"
    )
    first = present(stack, "SELECT bq_cdc.add_table('t', 'append_only', deletes => ' Soft')")
    second = present(
        stack,
        """DELETE FROM t WHERE id = 1 | UPDATE t SET id = 4 WHERE id = 2 | UPDATE t SET v = v
           | INSERT INTO t VALUES (5, 'e'); UPDATE t SET v = 'f' WHERE id = 5; DELETE FROM t WHERE id = 5""",
    )
    assert shown(second) == [(1, "a", True), (2, "b", True), (3, "c", False), (4, "b", False), (5, "f", True)]
    assert second[3] == first[3] and second[1]["_etl_changed_at"] > first[1]["_etl_changed_at"]
    assert "WHEN MATCHED" in jobs(stack)[-1]["sql"], "it was a merge"
    assert present(stack, "SELECT bq_cdc.resync('t')") == second
    assert stack.value("SELECT matches FROM bq_cdc.verify('t')")
    # The key has another stored form from here on.
    assert present(stack, "ALTER TABLE t ALTER id TYPE numeric(9)") == second
    assert shown(present(stack, "INSERT INTO t VALUES (1, 'back')"))[0] == (1, "back", False)
    assert all(row["_etl_deleted"] for row in present(stack, "TRUNCATE t").values())


def test_the_option_changes_without_a_new_copy(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    present(stack, "SELECT bq_cdc.add_table('t', 'append_only')")
    assert list(present(stack, "DELETE FROM t WHERE id = 1")) == [2]
    soft = present(stack, "SELECT bq_cdc.alter_table('t', deletes => 'soft')")
    assert shown(soft) == [(1, "a", True), (2, "b", False)]
    hard = present(stack, "SELECT bq_cdc.alter_table('t', deletes => 'hard')")
    assert hard == {2: {"id": 2, "v": "b", "_etl_exact": None}} and stack.table("t")["generation"] == 0


def test_it_is_refused_for_a_mirror_and_without_a_key(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE log (id int)")
    assert "append_only" in error_of(stack, "SELECT bq_cdc.add_table('t', deletes => 'soft')").message_hint
    error = error_of(stack, "SELECT bq_cdc.add_table('log', 'append_only', deletes => 'soft')")
    assert "needs a key" in error.message_detail


@pytest.mark.parametrize(
    ("lose", "regain"),
    [
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", "ALTER TABLE t ADD PRIMARY KEY (id)"),
        ("CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t)", "DROP TABLE child"),
    ],
)
def test_a_table_that_loses_its_key_shows_no_row_as_deleted(stack, lose, regain):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    stack.sql("INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    stack.sql("SELECT bq_cdc.add_table('t', 'append_only', deletes => 'soft')")
    stack.sync()
    stack.sql("UPDATE t SET v = 'c' WHERE id = 1; DELETE FROM t WHERE id = 2")
    stack.sql(lose)
    stack.sync()
    wait_for_problem(stack, "neither deleted rows")
    assert stack.bq.query("SELECT * FROM t_current") == [{"id": 1, "v": "c", "_etl_exact": None}]
    stack.sql(regain)
    stack.sql("INSERT INTO t VALUES (3, 'd')")
    stack.sync()
    rows = stack.bq.query("SELECT id, _etl_deleted FROM t_current ORDER BY id")
    assert [tuple(row.values()) for row in rows] == [(1, False), (2, True), (3, False)]
    assert stack.sql("TABLE bq_cdc.problems") == []


def test_it_is_refused_for_a_table_with_children(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t)")
    error = error_of(stack, "SELECT bq_cdc.add_table('t', 'append_only', deletes => 'soft')")
    assert "unique in the whole table" in error.message_detail
