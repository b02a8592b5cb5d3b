"""The rows of partitions that `keep_detached` has kept stay in the views, and only `drop_data` deletes them."""

import psycopg
import pytest
from support import events, on_pair
from support.compaction import base, compact
from support.faults import switch_to

TREE = """
    CREATE TYPE {t}_kind AS ENUM ('a');
    CREATE TABLE {t} (id int PRIMARY KEY, v text, kind {t}_kind DEFAULT 'a') PARTITION BY RANGE (id);
    CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (0) TO (10);
    CREATE TABLE {t}_2 PARTITION OF {t} FOR VALUES FROM (10) TO (20);
    CREATE TABLE {t}_3 PARTITION OF {t} FOR VALUES FROM (20) TO (30);
    INSERT INTO {t} SELECT id, 'first' FROM unnest('{1, 2, 3, 11, 12, 21}'::int[]) id
"""
ADD = "SELECT bq_cdc.add_table('mirror'{0}), bq_cdc.add_table('history', 'append_only'{0})"
KEEPS = ", keep_detached => true"
VIEWS = ["mirror", "history_current", "history_as_of(CURRENT_TIMESTAMP())"]
KEPT = [(1, "first"), (2, "changed")]


def prune(stack):
    on_pair(stack, TREE)
    stack.sql(ADD.format(KEEPS))
    stack.sync()
    on_pair(
        stack, "UPDATE {t} SET v = 'changed' WHERE id = 2; DELETE FROM {t} WHERE id = 3; DROP TABLE {t}_1"
    )
    stack.sync()


def assert_shown(stack, expected, column="v"):
    stack.sync()
    assert compact(stack, "history")["error"] is None
    found = [stack.bq.query(f"SELECT * FROM replica.{view}") for view in VIEWS] + [base(stack, "history")]
    assert [sorted((row["id"], row[column]) for row in rows) for rows in found] == [expected] * 4
    for table in ["mirror", "history"]:
        assert stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table])


def first(*ids):
    return [(number, "first") for number in ids]


def test_kept_rows_outlast_new_copies_and_truncates(stack):
    prune(stack)
    on_pair(stack, "DELETE FROM {t} WHERE id = 12; ALTER TYPE {t}_kind RENAME VALUE 'a' TO 'b'")
    assert_shown(stack, KEPT + first(11, 21))
    on_pair(
        stack, "ALTER TABLE {t} DETACH PARTITION {t}_2; TRUNCATE {t}; INSERT INTO {t} VALUES (22, 'first')"
    )
    assert_shown(stack, KEPT + first(11, 22))
    on_pair(
        stack,
        "CREATE TABLE {t}_new PARTITION OF {t} FOR VALUES FROM (0) TO (10); INSERT INTO {t} VALUES (2, 'back')",
    )
    assert_shown(stack, [(1, "first"), (2, "back"), *first(11, 22)])
    on_pair(
        stack, "UPDATE {t}_2 SET id = 13; ALTER TABLE {t} ATTACH PARTITION {t}_2 FOR VALUES FROM (10) TO (20)"
    )
    assert_shown(stack, [(1, "first"), (2, "back"), *first(13, 22)])


def test_a_partition_that_leaves_between_two_truncates_keeps_the_rows_that_it_had_then(stack):
    prune(stack)
    on_pair(
        stack,
        "TRUNCATE {t}; INSERT INTO {t} VALUES (15, 'first'); ALTER TABLE {t} DETACH PARTITION {t}_2; TRUNCATE {t}",
    )
    assert_shown(stack, KEPT + first(15))


def test_a_mirror_that_has_found_kept_rows_takes_old_rows_for_a_new_filter(stack):
    prune(stack)
    stack.sql("SELECT bq_cdc.remove_table('mirror', force => true); DELETE FROM bq_cdc.left_out")
    stack.sql("SELECT bq_cdc.add_table('mirror')")
    stack.sync()
    narrow = "SELECT bq_cdc.alter_table('mirror', row_filter => 'id > 1'{})"
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="needs old_rows"):
        stack.sql(narrow.format(""))
    stack.sql(narrow.format(", old_rows => 'delete'"))
    stack.sync()
    assert sorted(row["id"] for row in stack.bq.query("SELECT id FROM replica.mirror")) == [11, 12, 21]


@pytest.mark.parametrize("options", ["", KEEPS])
def test_kept_rows_outlast_a_removal(stack, options):
    prune(stack)
    on_pair(stack, "ALTER TABLE {t} RENAME v TO word; SELECT bq_cdc.resync('{t}')")
    stack.sync()
    on_pair(stack, "SELECT bq_cdc.remove_table('{t}')")
    stack.sync()
    on_pair(stack, "DROP TABLE {t}_2; UPDATE {t} SET id = 22")
    for _ in range(2):
        stack.sql(ADD.format(options))
        assert_shown(stack, KEPT + first(11, 12, 22), "word")
        on_pair(stack, "SELECT bq_cdc.remove_table('{t}')")
    on_pair(stack, "SELECT bq_cdc.remove_table('{t}', drop_data => true)")
    stack.sync()
    assert stack.bq.tables() == []


def restore(stack, make_postgres):
    settings = {
        "shared_preload_libraries": "bq_cdc",
        "wal_level": "logical",
        "bq_cdc.socket": stack.sidecar.socket,
    }
    restored = make_postgres(settings)
    restored.run("psql", "--set=ON_ERROR_STOP=1", input=stack.pg.run("pg_dump"))
    stack.pg.stop()
    switch_to(stack, restored)


def test_a_partition_that_leaves_before_a_restored_server_takes_over_is_a_gap(stack, make_postgres):
    prune(stack)
    restore(stack, make_postgres)
    on_pair(stack, "DROP TABLE {t}_2")
    stack.sql("SELECT bq_cdc.take_over()")
    assert_shown(stack, KEPT + first(21))
    assert sum("fewer partitions" in gap for gap in events(stack, "gap")) == 2


def test_kept_rows_outlast_a_restore_and_deleted_ones_do_not_come_back(stack, make_postgres):
    prune(stack)
    restore(stack, make_postgres)
    on_pair(stack, "DELETE FROM {t} WHERE id = 12")
    stack.sql("SELECT bq_cdc.take_over()")
    assert_shown(stack, KEPT + first(11, 21))
    on_pair(stack, "SELECT bq_cdc.resync('{t}')")
    assert_shown(stack, KEPT + first(11, 21))
    assert "goes on showing" in events(stack, "kept")[0]


def test_a_table_without_kept_rows_is_deleted_when_its_mirror_is_added_again(stack):
    on_pair(stack, TREE)
    for _ in range(2):
        stack.sql(f"SELECT bq_cdc.add_table('mirror'{KEEPS})")
        stack.sync()
        stack.sql("SELECT bq_cdc.remove_table('mirror')")
    assert len([name for name in stack.bq.tables() if name.startswith("mirror__g")]) == 1
