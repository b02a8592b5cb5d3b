"""`bq_cdc.erase` takes every version of a row out of BigQuery, and nothing else."""

import json
from datetime import timedelta

import pytest
from support import add, bag, events, wait_for_fault
from support.choosing import acting_as, hashed, refusal
from support.compaction import add_history, assert_compacts, compact
from support.faults import HANG, STORE_AND_HANG
from support.forgetting import deletions, erase, erasures, stored, versions, wait_until_erased
from support.project import wait_for_problem

from harness.administrator import Administrator
from harness.emulator import SERVICE_ACCOUNT
from harness.relay import overheard
from harness.wait import until


def people(stack, options=""):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'one'), (2, 'two'), (3, 'SECRET')"
    )
    add_history(stack, options=options)
    stack.sync()


def run(stack, *statements):
    for statement in statements:
        stack.sql(statement)


def assert_current(stack):
    assert bag(stack.bq.query("SELECT * FROM t_current")) == bag(stack.rows("TABLE t"))


def test_a_row_goes_under_all_its_keys_and_in_all_generations_and_no_other_does(stack):
    people(stack)
    Administrator(stack).bq.request(
        "PATCH", f"datasets/{stack.bq.dataset}", json={"maxTimeTravelHours": "48"}
    )
    assert_compacts(stack)
    run(stack, "DELETE FROM t WHERE id = 2", "UPDATE t SET id = 2, v = 'SECRET 2' WHERE id = 3")
    run(stack, "ALTER TABLE t RENAME id TO key", "SELECT bq_cdc.resync('t')", "SELECT bq_cdc.wait_for_sync()")
    run(stack, "ALTER TABLE t ALTER key TYPE text", "SELECT bq_cdc.wait_for_sync()")
    run(
        stack,
        "UPDATE t SET key = 'SECRET key' WHERE key = '2'",
        "INSERT INTO t VALUES ('2', 'heir'), ('3', 'next')",
    )
    assert "still has a row" in refusal(stack, """SELECT bq_cdc.erase('t', '{"key": "SECRET key"}')""")[1]
    stack.sql("""BEGIN; SELECT bq_cdc.erase('t', '{"key": "9"}'); ROLLBACK""")
    stack.sql(
        """DELETE FROM t WHERE key = 'SECRET key'; SELECT bq_cdc.erase('t', '{" KEY ": "SECRET key"}')"""
    )
    wait_until_erased(stack)

    assert "SECRET" not in stored(stack)
    assert sorted(versions(stack)) == ["heir", "next", "one", "one", "one", "two"]
    assert_current(stack)
    (row,) = erasures(stack)
    assert (row["table_name"], row["columns"], row["keys"]) == ("t", ["key"], 1)
    assert row["time_travel_ends_at"] - row["confirmed_at"] == timedelta(days=2)
    assert row["fail_safe_ends_at"] - row["confirmed_at"] == timedelta(days=9)
    assert stack.sql("SELECT keys FROM bq_cdc.erasure_log") == [(None,)]
    assert "SECRET" not in repr([stack.emulator.jobs(), erasures(stack), stack.logs()["sidecar"]])

    stack.bq.delete("t_compacted")
    assert_compacts(stack)
    assert stack.value("SELECT matches FROM bq_cdc.verify('t')") and "SECRET" not in stored(stack)


def test_a_childs_rows_go_by_their_parent_in_one_job_and_one_that_goes_on_keeps_its_present(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, user_id int, v text);
                 INSERT INTO t SELECT g, g % 5, CASE WHEN g % 5 > 1 THEN 'SECRET' ELSE 'kept' END FROM generate_series(1, 20) g;
                 CREATE TABLE log (user_id int, v text); ALTER TABLE log REPLICA IDENTITY FULL;
                 INSERT INTO log VALUES (3, 'SECRET'), (3, 'SECRET'), (1, 'kept'), (1, 'kept')""")
    add_history(stack)
    add_history(stack, "log")
    stack.sync()
    stack.sql("SELECT bq_cdc.pause()")
    run(stack, "UPDATE t SET user_id = NULL, v = 'orphan' WHERE id = 3", "DELETE FROM t WHERE user_id > 1")
    stack.sql("DELETE FROM log WHERE user_id = 3")
    erase(stack, [{"user_id": 2}, {"user_id": "3"}])
    erase(stack, {"user_id": 4})
    erase(stack, {"user_id": 3}, "log")
    # These come back before the request is carried out.
    stack.sql("INSERT INTO t VALUES (4, 4, 'again'); INSERT INTO log VALUES (3, 'again')")
    assert {row["state"] for row in erasures(stack)} == {"pending"}
    stack.sql("SELECT bq_cdc.resume()")
    wait_until_erased(stack)
    assert "SECRET" not in stored(stack)
    assert sorted(versions(stack)) == ["again", *["kept"] * 8, "orphan"]
    assert sorted(versions(stack, table="log")) == ["again", "kept", "kept"]
    assert len(deletions(stack)) == 2
    assert_current(stack)


def test_a_hashed_key_is_given_in_clear_and_leaves_in_clear_only_if_bigquery_has_it_so(stack):
    mask = """mask => '{"email": "sha256"}'"""
    for table in "tu":
        stack.sql(f"CREATE TABLE {table} (email text PRIMARY KEY, v text)")
        stack.sql(f"INSERT INTO {table} VALUES ('{table}@SECRET', 'gone'), ('other', 'kept')")
    add_history(stack, "t", mask)
    add_history(stack, "u")
    stack.sync()
    stack.sql(f"SELECT bq_cdc.alter_table('u', {mask}, old_rows => 'keep')")
    stack.sync()
    stack.sql("DELETE FROM t WHERE v = 'gone'; DELETE FROM u WHERE v = 'gone'")
    with overheard(stack) as heard:
        for table in "tu":
            erase(stack, {"email": f"{table}@SECRET"}, table)
        wait_until_erased(stack)
    in_hex = {table: f"{table}@SECRET".encode().hex().encode() in b"".join(heard) for table in "tu"}
    assert in_hex == {"t": False, "u": True}
    assert versions(stack, "email") == [hashed(stack, "other")]
    assert versions(stack, "email", "u") == ["other", hashed(stack, "other")]


def test_soft_deleted_and_kept_rows_leave_the_compacted_table_and_a_place_that_was_left(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                 CREATE TABLE old PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE new PARTITION OF t DEFAULT;
                 INSERT INTO t VALUES (1, 'SECRET'), (2, 'kept'), (11, 'SECRET'), (12, 'soft'), (13, 'live')""")
    add_history(stack, options="deletes => 'soft', keep_detached => true, bq_name => 'before'")
    compact(stack)
    stack.sql("SELECT bq_cdc.alter_table('t', bq_name => 't')")
    stack.sync()
    stack.sql("DROP TABLE old; DELETE FROM t WHERE id IN (11, 12)")
    compact(stack)
    erase(stack, [{"id": 1}, {"id": 11}])
    wait_until_erased(stack)
    assert "SECRET" not in stored(stack)
    for name in ("t_current", "t_compacted"):
        rows = stack.bq.query(f"SELECT v, _etl_deleted FROM {name} ORDER BY id")
        assert [tuple(row.values()) for row in rows] == [("kept", False), ("soft", True), ("live", False)]
    assert len(stack.bq.list_rows("before_compacted")) == 3


def test_a_place_that_was_left_loses_the_row_under_the_keys_and_values_that_it_had_there(stack):
    people(stack, "bq_name => 'before'")
    compact(stack)
    stack.sql("SELECT bq_cdc.alter_table('t', bq_name => 't')")
    stack.sync()
    run(
        stack,
        "ALTER TABLE t ADD u int",
        "UPDATE t SET id = 4, u = 7 WHERE id = 3",
        "DELETE FROM t WHERE id = 4",
    )
    erase(stack, {"u": 7})
    wait_until_erased(stack)
    assert "SECRET" not in stored(stack) and len(stack.bq.list_rows("before_compacted")) == 2


def test_a_request_is_for_its_own_history_and_not_for_one_that_had_the_tables_name(stack):
    people(stack, "bq_name => 'other'")
    run(
        stack,
        "DELETE FROM t",
        "ALTER TABLE t RENAME TO other",
        "SELECT bq_cdc.alter_table('other', bq_name => 'another')",
    )
    people(stack)
    stack.sql("DELETE FROM t WHERE id = 3")
    erase(stack, {"id": 3})
    wait_until_erased(stack)
    assert "SECRET" not in versions(stack) and "SECRET" in repr(stack.bq.list_rows("other"))


def test_a_row_that_cannot_be_traced_fails_its_request_which_can_be_withdrawn(stack):
    people(stack)
    stack.sql("""SELECT bq_cdc.alter_table('t', mask => '{"id": "sha256"}', old_rows => 'keep')""")
    stack.sync()
    run(stack, "UPDATE t SET id = 4 WHERE id = 3", "DELETE FROM t WHERE id IN (2, 4)")
    request = erase(stack, {"id": 4})
    wait_for_problem(stack, "had another key")
    stack.sql("SELECT bq_cdc.cancel_erasure(%s)", [request])
    assert "No erasure" in refusal(stack, "SELECT bq_cdc.cancel_erasure(%s)", [request])[1]
    erase(stack, {"id": 2})
    until(lambda: [row["state"] for row in erasures(stack)] == ["withdrawn", "done"], "the second request")
    assert "two" not in versions(stack) and stack.sql("TABLE bq_cdc.problems") == []


@pytest.mark.parametrize("fault", [HANG, STORE_AND_HANG], ids=["before", "after"])
def test_a_request_survives_crashes_and_no_replay_repeats_a_row(stack, fault):
    people(stack)
    stack.emulator.inject("job", fault, table="WHEN NOT MATCHED AND s.uuid")
    stack.sql("""DELETE FROM t WHERE id = 3; SELECT bq_cdc.erase('t', '{"id": 3}')""")
    wait_for_fault(stack)
    stack.sql("INSERT INTO t VALUES (4, 'four')")
    stack.sidecar.kill()
    stack.pg.crash()
    stack.emulator.clear_faults()
    # The streams expire, so their rows are counted in the table.
    stack.emulator.advance(4 * 86_400)
    stack.sidecar.start()
    stack.pg.start()
    wait_until_erased(stack)
    stack.sync()
    assert sorted(versions(stack)) == ["four", "one", "two"] and len(deletions(stack)) == 1


def test_a_request_that_cannot_be_done_says_why_and_ends_with_the_tables_data(stack):
    people(stack)
    stack.emulator.deny("bigquery.jobs.create")
    stack.sql("""DELETE FROM t WHERE id = 3; SELECT bq_cdc.erase('t', '{"id": 3}')""")
    assert "jobUser" in wait_for_problem(stack, "an erasure is not done")["hint"]
    assert erasures(stack)[0]["state"] == "failed"
    until(lambda: events(stack, "erasure_failed"), "the event")
    stack.sql("SELECT bq_cdc.remove_table('t')")
    assert "drop_data" in wait_for_problem(stack, "no longer replicated")["hint"]
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    wait_until_erased(stack)
    assert stack.bq.tables() == []


def test_a_key_of_the_wrong_shape_is_an_error_and_only_who_may_read_the_table_may_erase(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql("""CREATE TABLE parent (id int PRIMARY KEY); CREATE ROLE admin; SELECT bq_cdc.grant_admin('admin');
                 CREATE TABLE t (shop int, owner int REFERENCES parent, hidden int, doc jsonb, v int, PRIMARY KEY (shop, owner));
                 SELECT bq_cdc.add_table('t', 'append_only', exclude_columns => '{hidden}'), bq_cdc.add_table('parent')""")
    whole = {"shop": 1, "owner": 1}
    for key, words in [
        ({}, "no object"), ([], "from 1 to"), (3, "no object"), (None, "no object"), ([whole] * 10_001, "from 1 to"),
        ({"shop": 1}, "(shop, owner)"), ({**whole, "v": 1}, "(shop, owner)"), ([whole, {"owner": 1}], "same columns"),
        ({"v": 1, "V": 2}, "each once"), ({"nope": 1}, "does not have"), ({"v": None}, "must be a number"),
        ({"v": [1]}, "must be a number"), ({"v": "1 OR true"}, "invalid input"), ({"v": 1.5}, "invalid input"),
        ({"hidden": 1}, "not sent"), ({"doc": "1"}, "of the type"),
    ]:  # fmt: skip
        assert words in refusal(stack, "SELECT bq_cdc.erase('t', %s)", [json.dumps(key)])[1], key
    assert "mirror" in refusal(stack, """SELECT bq_cdc.erase('parent', '{"id": 1}')""")[1]
    with acting_as(stack, "admin"):
        assert refusal(stack, """SELECT bq_cdc.erase('t', '{"v": 1}')""")[0] == "42501"
    assert erasures(stack) == []
    erase(stack, {"owner": 987654321})
    erase(stack, [{"shop": n, "owner": 1} for n in range(10_000)])
    stack.sql("SET ROLE pg_database_owner")
    assert stack.sql("SELECT keys::text FROM bq_cdc.erasure_log") == [("",), ("",)]


@pytest.mark.parametrize("left", ["mirror", "compacted"])
def test_a_policy_that_hides_the_row_in_a_place_that_was_left_holds_the_request_up(stack, left):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'one'), (3, 'SECRET')")
    if left == "mirror":
        add(stack, "t")
        table = stack.table("t")["bq_table"]
    else:
        add_history(stack)
        compact(stack)
        table = "t_compacted"
    stack.sql("SELECT bq_cdc.remove_table('t')")
    stack.sync()
    if left == "compacted":
        stack.bq.delete("t")
    Administrator(stack).allow(table, "part", "id = 1", SERVICE_ACCOUNT)
    add_history(stack, options="bq_name => 'later'")
    stack.sql("DELETE FROM t WHERE id = 3")
    erase(stack, {"id": 3})
    wait_for_problem(stack, f"row access policies hide rows of {stack.bq.project}.{stack.bq.dataset}.{table}")
