"""append_only: BigQuery has each change once, in order."""

import re
from datetime import timedelta

import pytest
from support import add, assert_in_step, changes, generation

pytestmark = pytest.mark.live

ZERO = "0" * 16


def history(stack, table, *columns):
    stack.sync()
    return changes(stack.history(table), *columns)


def test_changes_follow_the_copy_with_key_only_old_images(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text NOT NULL); INSERT INTO t VALUES (1, 'a')")
    add(stack, "t", "append_only")
    stack.sql("INSERT INTO t VALUES (2, 'b'); UPDATE t SET v = 'c' WHERE id = 2")
    stack.sql("UPDATE t SET id = 3 WHERE id = 2; DELETE FROM t WHERE id = 1; TRUNCATE t")
    assert history(stack, "t", "id", "v") == [
        ("INSERT", 1, "a"),
        ("INSERT", 2, "b"),
        ("UPDATE-INSERT", 2, "c"),
        ("UPDATE-DELETE", 2, None),
        ("UPDATE-INSERT", 3, "c"),
        ("DELETE", 1, None),
        ("TRUNCATE", None, None),
    ]


def test_the_own_columns_have_their_documented_form(make_stack):
    stack = make_stack({"track_commit_timestamp": "on"})
    stack.sql("CREATE TABLE other (id int); CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    added_at = stack.value("SELECT now()")
    add(stack, "t", "append_only")
    stack.sql("INSERT INTO other VALUES (1); UPDATE t SET id = 2")
    stack.sync()
    copied, old, new = stack.history("t")

    assert re.fullmatch(f"{ZERO}/{ZERO}/[0-9a-f]{{16}}", copied["_etl_change_sequence_number"])
    assert copied["_etl_sort_keys"][:2] == [ZERO, copied["_etl_change_sequence_number"]]
    assert copied["_etl_sort_keys"][2].startswith("copy/")
    assert timedelta(0) < copied["_etl_source_timestamp"] - added_at < timedelta(minutes=1)
    assert [row["_etl_copy_complete"] for row in (copied, old, new)] == [None, None, None]
    assert stack.complete_generations("t") == [0]

    commit = new["_etl_change_sequence_number"][:16]
    committed_at = stack.value("SELECT pg_xact_commit_timestamp(xmin) FROM t")
    for part, row in enumerate([old, new]):
        # The insert into the other table has ordinal zero.
        assert row["_etl_change_sequence_number"] == f"{commit}/{1:016x}/{part:016x}"
        assert row["_etl_sort_keys"] == [ZERO, f"{commit}/{1:016x}", f"{part:016x}"]
        assert row["_etl_source_timestamp"] == committed_at

    table = stack.bq.table("t")
    assert table["timePartitioning"]["field"] == "_etl_source_timestamp"
    assert all(field.get("mode") != "REQUIRED" for field in table["schema"]["fields"])


def test_a_keyless_table_keeps_twins_and_whole_old_rows(stack):
    stack.sql("CREATE TABLE t (a int, b text); ALTER TABLE t REPLICA IDENTITY FULL")
    stack.sql("INSERT INTO t VALUES (1, 'x'), (1, 'x')")
    add(stack, "t", "append_only")
    assert stack.notices == []
    stack.sql("UPDATE t SET b = 'y' WHERE ctid = '(0,1)'; DELETE FROM t WHERE b = 'x'")
    assert history(stack, "t", "a", "b") == [
        ("INSERT", 1, "x"),
        ("INSERT", 1, "x"),
        ("UPDATE-DELETE", 1, "x"),
        ("UPDATE-INSERT", 1, "y"),
        ("DELETE", 1, "x"),
    ]
    assert len({row["_etl_uuid"] for row in stack.history("t")}) == 5


def test_without_a_replica_identity_there_is_a_warning_and_the_application_still_writes(stack):
    stack.sql("CREATE TABLE t (a int); INSERT INTO t VALUES (1)")
    add(stack, "t", "append_only")
    (warning,) = stack.notices
    assert warning.severity == "WARNING" and "will stop the table" in warning.message_primary
    assert warning.message_hint.endswith("ALTER TABLE public.t REPLICA IDENTITY FULL;")
    assert stack.sql("UPDATE t SET a = 2; DELETE FROM t RETURNING a") == [(2,)]


def test_changes_are_in_commit_order(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", "append_only")
    with stack.pg.connect() as slow:
        slow.execute("BEGIN; INSERT INTO t VALUES (1)")
        stack.sql("INSERT INTO t VALUES (2)")
        stack.sync()
        stack.sidecar.stop()
        stack.sidecar.start()
        slow.execute("COMMIT")
    assert history(stack, "t", "id") == [("INSERT", 2), ("INSERT", 1)]


def test_adding_a_table_again_continues_its_history_with_a_new_generation(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t", "append_only")
    stack.sql("SELECT bq_cdc.remove_table('t'); UPDATE t SET id = 2")
    add(stack, "t", "append_only")
    assert history(stack, "t", "id") == [("INSERT", 1), ("RESYNC", None), ("INSERT", 2)]
    assert [generation(row) for row in stack.history("t")] == [0, 1, 1]
    assert_in_step(stack, "t")
