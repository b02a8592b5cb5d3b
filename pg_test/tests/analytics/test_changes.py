"""Consecutive windows of `<name>_changes` miss nothing and repeat nothing."""

import re
from datetime import timedelta

import pytest
from support import add
from support.analytics import FRESH, now, synced

from harness.bigquery import BigQueryError, literal
from harness.wait import until


@pytest.fixture
def stack(make_stack):
    return make_stack(sidecar_args=FRESH)


class Feed:
    def __init__(self, stack):
        self.stack, self.after = stack, None

    def body(self):
        return self.stack.bq.request("GET", f"datasets/{self.stack.bq.dataset}/routines/t_changes")[
            "definitionBody"
        ]

    def is_plain(self):
        """Whether the next window reads only its own partitions."""
        (since,) = set(re.findall(r"_etl_after >= TIMESTAMP_MICROS\((\d+)\)", self.body()))
        return self.after.timestamp() * 1e6 >= int(since)

    def until_plain(self):
        until(lambda: self.next() == [] and self.is_plain(), "a plain window")

    def next(self, statements="", columns="id, v"):
        """Each change as a sign, followed by the columns. A deleted row has only the first."""
        for statement in filter(None, statements.split(";")):
            self.stack.sql(statement)
        self.stack.sync()
        after, self.after = self.after, synced(self.stack)
        rows = self.stack.bq.query(
            f"SELECT _etl_deleted, _etl_changed_at, {columns} FROM t_changes({literal(after)}, {literal(self.after)})"
        )
        rows = [tuple(row.values()) for row in rows]
        assert all((after or row[1] - timedelta(1)) < row[1] <= self.after for row in rows)
        return sorted(("-", row[2]) if row[0] else ("+", *row[2:]) for row in rows)


def test_a_keyed_table_through_renames_truncates_and_new_copies(stack):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"
    )
    add(stack, "t", "append_only")
    feed = Feed(stack)
    assert feed.next() == [("+", 1, "a"), ("+", 2, "b"), ("+", 3, "c")]
    feed.until_plain()
    steps = "UPDATE t SET v = 'x' WHERE id = 1; UPDATE t SET v = 'y' WHERE id = 1; DELETE FROM t WHERE id = 2"
    assert feed.next(steps + "; UPDATE t SET id = 4 WHERE id = 3") == [
        ("+", 1, "y"),
        ("+", 4, "c"),
        ("-", 2),
        ("-", 3),
    ]
    assert feed.next("ALTER TABLE t RENAME v TO w; INSERT INTO t VALUES (5, 'e')", "id, w") == [("+", 5, "e")]
    assert feed.is_plain()
    assert feed.next("TRUNCATE t; INSERT INTO t VALUES (1, 'y'), (4, 'new')", "id, w") == [
        ("+", 4, "new"),
        ("-", 5),
    ]
    assert feed.next("SELECT bq_cdc.resync('t')", "id, w") == []
    assert feed.next("ALTER TABLE t ALTER w TYPE text USING replace(w, 'y', 'z')", "id, w") == [("+", 1, "z")]
    # The key's stored form changes.
    assert feed.next("ALTER TABLE t ALTER id TYPE numeric(9)", "id, w") == []
    with pytest.raises(BigQueryError, match="synced_through"):
        stack.bq.query(f"SELECT * FROM t_changes({literal(feed.after)}, NULL)")


def test_identical_rows_of_a_table_without_a_key_are_counted(stack):
    stack.sql("CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    stack.sql("INSERT INTO t VALUES (1, 'a'), (1, 'a'), (2, 'b')")
    add(stack, "t", "append_only")
    feed = Feed(stack)
    assert feed.next() == [("+", 1, "a"), ("+", 1, "a"), ("+", 2, "b")]
    feed.until_plain()
    assert feed.next("UPDATE t SET v = v; DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (1, 'a')") == [
        ("-", 1)
    ]
    assert feed.next("INSERT INTO t VALUES (2, 'b'); SELECT bq_cdc.resync('t')") == [("+", 2, "b")]


def test_repairs_and_values_that_an_update_left_out(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, n int, v text) PARTITION BY LIST (id);
                 ALTER TABLE t ALTER v SET STORAGE EXTERNAL;
                 CREATE TABLE one PARTITION OF t FOR VALUES IN (1); CREATE TABLE two PARTITION OF t FOR VALUES IN (2);
                 CREATE TABLE three (LIKE t INCLUDING ALL); INSERT INTO three VALUES (3, 0, 'c');
                 INSERT INTO t VALUES (1, 0, repeat('x', 9000)), (2, 0, 'b')""")
    add(stack, "t", "append_only")
    feed = Feed(stack)
    feed.next()
    feed.until_plain()
    steps = "DROP TABLE two; ALTER TABLE t ATTACH PARTITION three FOR VALUES IN (3)"
    assert feed.next(steps) == [("+", 3, "c"), ("-", 2)] and feed.is_plain()

    stack.sql("SELECT bq_cdc.pause('t')")
    stack.sql("UPDATE t SET n = 1 WHERE id = 1")
    between = now(stack)
    stack.sql("UPDATE t SET v = 'short' WHERE id = 1")
    stack.sidecar.stop()
    stack.sql("VACUUM one")
    stack.sidecar.start()
    after = feed.after
    assert feed.next("SELECT bq_cdc.resume('t')") == [("+", 1, "short")]
    assert stack.value("SELECT reason FROM bq_cdc.flagged_values") == "unchanged_value_gone"
    rows = stack.bq.query(
        f"SELECT n, LENGTH(v) AS length FROM t_changes({literal(after)}, {literal(between)})"
    )
    assert rows == [{"n": 1, "length": 9000}]


def changed(stack, after, through, columns="id"):
    return stack.bq.query(f"SELECT {columns} FROM t_changes({literal(after)}, {literal(through)}) ORDER BY 1")


@pytest.mark.parametrize("is_dropped", [True, False])
def test_a_window_that_begins_in_a_deleted_history_fails(stack, is_dropped):
    long_ago = now(stack) - timedelta(days=400)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    add(stack, "t", "append_only")
    first = synced(stack)
    assert len(changed(stack, long_ago, first)) == 2
    if is_dropped:
        stack.sql("DELETE FROM t WHERE id = 2; SELECT bq_cdc.remove_table('t', drop_data => true)")
        add(stack, "t", "append_only")
    else:
        stack.bq.query("DROP TABLE t")
        stack.sql("DELETE FROM t WHERE id = 2")
        until(lambda: stack.table("t")["generation"] > 0, "a new copy")
    second = synced(stack)
    with pytest.raises(BigQueryError, match="Load everything again"):
        changed(stack, first, second)
    assert changed(stack, None, second) == [{"id": 1}]
    stack.sql("INSERT INTO t VALUES (3); SELECT bq_cdc.resync('t')")
    stack.sync()
    assert changed(stack, second, synced(stack)) == [{"id": 3}]


def test_a_flagged_value_is_the_same_after_its_column_is_renamed_or_another_dropped(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, due date, z date)")
    stack.sql("INSERT INTO t VALUES (1, 'infinity', NULL), (2, NULL, 'infinity')")
    add(stack, "t", "append_only")
    first = synced(stack)
    stack.sql("ALTER TABLE t RENAME due TO ends; ALTER TABLE t DROP z; SELECT bq_cdc.resync('t')")
    stack.sync()
    assert changed(stack, first, synced(stack)) == []
    assert len(stack.bq.query("SELECT id FROM t_versions")) == 2


def test_keys_with_one_stand_in_are_two_rows(stack):
    stack.sql("CREATE TABLE t (id bigint PRIMARY KEY, v int)")
    stack.sql("INSERT INTO t VALUES (9007199254740992, 1), (9007199254740993, 2)")
    stack.sql("""SELECT bq_cdc.add_table('t', 'append_only', column_types => '{"id": "FLOAT64"}')""")
    assert changed(stack, None, synced(stack), "v") == [{"v": 1}, {"v": 2}]
