"""A table or a row in trouble stops nothing else."""

import pytest
from support import add, assert_in_step, changes, current, events, wait_for_state
from support.faults import DENIED, MARKER, OUTAGE, appended, wait_for_error, wait_for_rows

from harness.stack import MODES
from harness.wait import until

POISON = {"kind": "refuse_rows", "containing": "poison"}


def two_tables(stack, mode):
    for table, write_mode in (("sick", mode), ("well", "append_only")):
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v text); INSERT INTO {table} VALUES (1)")
        add(stack, table, write_mode, sync=False)
    stack.sync()
    return stack


def insert_into_both(stack, id):
    stack.sql(f"INSERT INTO sick VALUES ({id}); INSERT INTO well VALUES ({id})")


def assert_caught_up_without_a_copy(stack):
    for table in ("sick", "well"):
        assert_in_step(stack, table)
        assert stack.table(table)["generation"] == 0


def flags(stack):
    return stack.sql("SELECT table_name, column_name, reason, count FROM bq_cdc.flagged_values")


@pytest.mark.parametrize("mode", MODES)
def test_a_denied_table_stops_alone_says_why_and_catches_up(stack, mode):
    two_tables(stack, mode)
    stack.emulator.inject("append", DENIED, table=".sick", times=None)
    insert_into_both(stack, 2)
    row = wait_for_state(stack, "sick", "error")
    assert "denied for the test" in row["last_error"] and "roles/bigquery.dataEditor" in row["hint"]
    assert stack.status()["last_error"].startswith("sick: ")
    insert_into_both(stack, 3)
    wait_for_rows(stack, "well", 3)
    assert stack.table("well")["state"] == "streaming"

    # What the table has missed must still be in the WAL after everything has started over.
    stack.pg.restart()
    stack.emulator.clear_faults()
    assert_caught_up_without_a_copy(stack)


def test_a_failing_table_does_not_keep_the_memory_that_others_need(make_stack):
    stack = two_tables(make_stack(sidecar_args=["--memory-mb", "1"]), "append_only")
    stack.emulator.inject("append", DENIED, table=".sick", times=None)
    stack.sql("INSERT INTO sick SELECT g, repeat('x', 1000) FROM generate_series(2, 3000) g")
    stack.sql("INSERT INTO well VALUES (2)")
    wait_for_rows(stack, "well", 2)
    stack.emulator.clear_faults()
    assert_caught_up_without_a_copy(stack)


@pytest.mark.parametrize("mode", MODES)
def test_a_table_that_was_deleted_in_bigquery_is_made_and_copied_again(stack, mode):
    two_tables(stack, mode)
    deleted = stack.table("sick")["bq_table"]
    stack.bq.delete(deleted)
    insert_into_both(stack, 2)
    assert_in_step(stack, "sick")
    assert_in_step(stack, "well")
    assert events(stack, "gap") == [f"The BigQuery table {deleted} was deleted."]
    assert stack.table("well")["generation"] == 0


def test_a_table_that_bq_cdc_did_not_make_is_left_alone_until_it_is_gone(stack):
    two_tables(stack, "current_state")
    reference = {"projectId": stack.bq.project, "datasetId": stack.bq.dataset, "tableId": "taken"}
    definition = {"tableReference": reference, "schema": {"fields": [{"name": "id", "type": "INT64"}]}}
    stack.bq.request("POST", f"datasets/{stack.bq.dataset}/tables", json=definition)
    stack.sql("CREATE TABLE taken (id int PRIMARY KEY); INSERT INTO taken VALUES (1)")
    add(stack, "taken", "append_only", sync=False)
    assert "was not made by bq_cdc" in wait_for_state(stack, "taken", "error")["last_error"]
    insert_into_both(stack, 2)
    wait_for_rows(stack, "well", 2)
    assert stack.bq.list_rows("taken") == []
    stack.bq.delete("taken")
    assert_in_step(stack, "taken")


@pytest.mark.parametrize("mode", MODES)
def test_a_refused_row_becomes_a_placeholder_and_delays_no_other(stack, mode):
    stack.emulator.inject("append", POISON, times=None)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'poison')")
    add(stack, "t", mode)
    stack.sql("INSERT INTO t VALUES (3, 'poison'), (4, 'b')")
    stack.sync()
    rows = sorted(current(stack, "t"), key=lambda row: row["id"])
    assert [(row["id"], row["v"]) for row in rows] == [(1, "a"), (2, None), (3, None), (4, "b")]
    assert [row["_etl_exact"] for row in rows[1:3]] == [{"_etl_row": "refused"}] * 2
    assert flags(stack) == [("t", None, "refused", 2)]
    assert events(stack, "error") == []


@pytest.mark.parametrize("mode", MODES)
def test_a_row_whose_key_is_refused_is_held(stack, mode):
    stack.sql("CREATE TABLE t (id text PRIMARY KEY)")
    add(stack, "t", mode)
    stack.emulator.inject("append", POISON, times=None)
    stack.sql("INSERT INTO t VALUES ('poison'), ('fine')")
    assert "holds its changes" in wait_for_state(stack, "t", "error")["hint"]
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert flags(stack) == []


@pytest.mark.parametrize("mode", MODES)
def test_a_row_that_is_refused_after_an_outage_does_not_stall_its_table(stack, mode):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    add(stack, "t", mode)
    stack.emulator.inject("append", OUTAGE, times=None)
    stack.sql("INSERT INTO t VALUES (1, 'poison'), (2, 'fine')")
    wait_for_error(stack, "down for the test")
    # Nothing may be sent between the two changes of the faults.
    stack.sidecar.freeze()
    stack.emulator.clear_faults()
    stack.emulator.inject("append", POISON, times=None)
    stack.sidecar.thaw()
    stack.sync(timeout=30)
    assert sorted((row["id"], row["v"]) for row in current(stack, "t")) == [(1, None), (2, "fine")]


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_value_too_large_for_a_request_is_left_out_and_counted(stack, mode):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, repeat('x', 25 << 20))")
    add(stack, "t", mode)
    stack.sql("INSERT INTO t VALUES (2, repeat('x', 25 << 20)), (3, 'small')")
    stack.sync()
    rows = sorted(current(stack, "t"), key=lambda row: row["id"])
    assert [row["v"] for row in rows] == [None, None, "small"]
    assert [row["_etl_exact"] for row in rows[:2]] == [{"v": {"omitted_bytes": 25 << 20}}] * 2
    assert flags(stack) == [("t", "v", "too_large", 2)]


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_paused_table_gets_nothing_until_it_is_resumed(stack, mode):
    two_tables(stack, mode)
    stack.sql("SELECT bq_cdc.pause('sick'); INSERT INTO sick VALUES (2)")
    insert_into_both(stack, 3)
    wait_for_rows(stack, "well", 2)
    stack.sidecar.kill()
    stack.sidecar.start()
    insert_into_both(stack, 4)
    wait_for_rows(stack, "well", 3)
    assert len(stack.physical("sick")) == 1
    assert (stack.table("sick")["state"], stack.status()["state"]) == ("paused", "streaming")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0')")
    assert "sick (paused)" in stack.notices[-1].message_detail

    stack.sql("SELECT bq_cdc.resume('sick')")
    assert_caught_up_without_a_copy(stack)


def test_everything_can_be_paused_and_resumed_at_once(stack):
    two_tables(stack, "current_state")
    stack.sql("SELECT bq_cdc.pause()")
    insert_into_both(stack, 2)
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')")
    assert (stack.status()["state"], appended(stack)) == ("paused", 2 + MARKER)
    stack.sql("SELECT bq_cdc.resume()")
    assert_caught_up_without_a_copy(stack)
    assert events(stack, "paused") and events(stack, "resumed")


@pytest.mark.live
def test_pausing_and_resuming_under_load_repeats_nothing_in_any_table(stack):
    two_tables(stack, "append_only")
    for id in range(2, 62):
        insert_into_both(stack, id)
        stack.sql(f"SELECT bq_cdc.{'pause' if id % 4 < 2 else 'resume'}('sick')")
        if id % 15 == 0:
            wait_for_rows(stack, "well", id)
    stack.sql("SELECT bq_cdc.resume()")
    stack.sync()
    for table in ("sick", "well"):
        assert changes(stack.history(table), "id") == [("INSERT", id) for id in range(1, 62)]


@pytest.mark.live
def test_resync_copies_one_table_again_and_the_events_say_why(stack):
    two_tables(stack, "append_only")
    stack.sql("BEGIN; SELECT bq_cdc.resync('well'); SELECT bq_cdc.pause(); ROLLBACK")
    stack.sql("SELECT bq_cdc.resync('sick')")
    assert_in_step(stack, "sick")
    assert changes(stack.history("sick"), "id") == [("INSERT", 1), ("RESYNC", None), ("INSERT", 1)]
    assert stack.table("well")["generation"] == 0
    assert stack.sql("SELECT event, detail FROM bq_cdc.events WHERE table_name = 'sick'")[-3:] == [
        ("recopy", "bq_cdc.resync or another call asked for a new copy."),
        ("copy_started", "Generation 1 began."),
        ("copy_complete", "1 rows were copied."),
    ]


@pytest.mark.live
def test_the_event_log_keeps_only_the_newest_thousand_and_ten_for_each_table(stack):
    stack.sql("INSERT INTO bq_cdc.event_log (event, detail) SELECT 'old', g FROM generate_series(1, 1500) g")
    two_tables(stack, "current_state")
    until(lambda: len(events(stack, "copy_complete")) == 2, "the newest events")
    assert stack.value("SELECT count(*) FROM bq_cdc.events") == 1020
    assert events(stack, "old")[-1] == "1500"
