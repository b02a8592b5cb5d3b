"""A busy table on several connections, and many tables on few."""

import pytest
from support import add, assert_in_step, events, wait_for_fault, wait_for_state
from support.faults import (
    DENIED,
    FOUR_DAYS,
    HANG,
    MARKER,
    PATIENT,
    SMALL_RANGES,
    STORE_AND_HANG,
    appended,
    fill,
)

from harness.stack import MODES
from harness.wait import until

FOUR_LANES = ["--min-lanes", "4", *PATIENT]


def insert(stack, first, last, table="t"):
    stack.sql(f"INSERT INTO {table} SELECT g, 'v' FROM generate_series({first}, {last}) g")


def widths(stack):
    return [width for (width,) in stack.sql("SELECT width FROM bq_cdc.lanes ORDER BY lane")]


def start(make_stack, mode="append_only", arguments=FOUR_LANES):
    stack = make_stack(sidecar_args=arguments)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    add(stack, "t", mode)
    return stack


@pytest.mark.parametrize("mode", MODES)
def test_a_table_spreads_over_more_connections_when_one_is_too_slow(make_stack, mode):
    stack = start(make_stack, mode, PATIENT)
    stack.emulator.settings(round_trip_ms=50, connection_mb_per_s=2)
    stack.sql("ALTER TABLE t ALTER v SET STORAGE EXTERNAL")
    stack.sql("INSERT INTO t SELECT g, repeat('x', 20000) FROM generate_series(1, 600) g")
    assert_in_step(stack, "t")
    assert min(widths(stack)) >= 4
    assert stack.emulator.stats()["peak_connections"] >= 4
    assert stack.value("SELECT inserts FROM bq_cdc.table_progress") == 600


@pytest.mark.parametrize("expired", [False, True])
def test_each_lane_recovers_its_own_count(make_stack, expired):
    stack = start(make_stack)
    insert(stack, 1, 40)
    stack.sync()
    # Of the four lanes, two store their rows without an answer, and two store nothing.
    stack.emulator.inject("append", STORE_AND_HANG, times=2)
    stack.emulator.inject("append", HANG, times=2)
    insert(stack, 41, 80)
    until(lambda: sum(fault["fired"] for fault in stack.emulator.faults()) == 4, "every lane to be held")
    until(lambda: appended(stack) > 55, "two lanes to store their rows")
    stack.sidecar.kill()
    if expired:
        stack.emulator.advance(FOUR_DAYS)
    stack.sidecar.start()
    assert_in_step(stack, "t")
    stack.emulator.clear_faults()
    assert appended(stack) - MARKER == stack.value("SELECT inserts FROM bq_cdc.table_progress") == 80
    recovered = events(stack, "stream_recovered")
    assert sorted(": 0 rows" in detail for detail in recovered) == [False, False, True, True]
    assert all(detail.startswith("Asked") == expired for detail in recovered)


def test_the_number_of_lanes_changes_only_after_the_replay(make_stack):
    stack = start(make_stack, arguments=PATIENT)
    for number, lanes in enumerate([3, 5, 1], start=1):
        stack.emulator.inject("append", STORE_AND_HANG)
        insert(stack, 100 * number, 100 * number + 49)
        wait_for_fault(stack)
        stack.sidecar.kill()
        stack.emulator.clear_faults()
        stack.sidecar.start("--min-lanes", str(lanes), "--max-lanes", str(lanes))
        insert(stack, 100 * number + 50, 100 * number + 99)
        assert_in_step(stack, "t")
        assert widths(stack) == [lanes] * lanes


def test_a_copy_hands_its_streams_on_and_marks_its_end_last(make_stack):
    stack = make_stack(SMALL_RANGES, sidecar_args=FOUR_LANES)
    fill(stack)
    add(stack, "t", "append_only")
    insert(stack, 3001, 3100)
    assert_in_step(stack, "t")
    assert stack.emulator.stats()["streams_created"] == 4

    stack.sql("CREATE TABLE small AS SELECT g AS id FROM generate_series(1, 40) g")
    before = appended(stack)
    stack.emulator.inject("append", HANG)
    add(stack, "small", "append_only", sync=False)
    until(lambda: appended(stack) >= before + 29, "the other three lanes to store their rows")
    assert stack.complete_generations("small") == []
    stack.emulator.clear_faults()
    assert_in_step(stack, "small")


def test_a_copy_on_several_lanes_resumes_when_its_streams_cannot_be_counted(make_stack):
    stack = make_stack(SMALL_RANGES, sidecar_args=FOUR_LANES)
    fill(stack)
    stack.emulator.inject("append", STORE_AND_HANG, skip=9)
    add(stack, "t", "append_only", sync=False)
    wait_for_fault(stack)
    stack.sidecar.kill()
    stack.emulator.clear_faults()
    stack.emulator.advance(FOUR_DAYS)
    stack.sidecar.start()
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0
    assert any(
        detail.startswith("Asked") and ": 0 rows" not in detail
        for detail in events(stack, "stream_recovered")
    )


def test_a_missing_lane_is_an_error(make_stack):
    stack = start(make_stack)
    stack.sidecar.stop()
    stack.sql("DELETE FROM bq_cdc.lanes WHERE lane % 100 = 3")
    stack.sidecar.start()
    until(lambda: "bq_cdc.lanes are missing" in (stack.table("t")["last_error"] or ""), "the error")


@pytest.mark.parametrize("mode", MODES)
def test_compressed_rows_arrive_whole(make_stack, mode):
    stack = start(make_stack, mode, ["--gzip"])
    insert(stack, 1, 1)
    stack.sync()
    insert(stack, 2, 3000)
    assert_in_step(stack, "t")


def test_many_mirrors_share_connections_and_one_that_fails_stops_no_other(make_stack):
    stack = make_stack({"bq_cdc.max_copiers": 8})
    tables = [f"t{number}" for number in range(44)]
    for table in tables:
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v text); SELECT bq_cdc.add_table('{table}')")
    stack.sync()
    for group in (tables[:32], tables[32:]):
        stack.sql(";".join(f"INSERT INTO {table} VALUES (1)" for table in group))
        stack.sync()
    assert stack.emulator.stats()["open_connections"] == 33

    stack.sql("ALTER TABLE t40 ADD extra int; INSERT INTO t40 VALUES (9, 'v', 9)")
    assert_in_step(stack, "t40")

    stack.emulator.inject("append", DENIED, table="t35_", times=None)
    stack.sql(";".join(f"INSERT INTO {table} VALUES (2)" for table in tables))
    wait_for_state(stack, "t35", "error")
    stack.emulator.clear_faults()
    for table in tables[30:]:
        assert_in_step(stack, table)
    assert stack.sql("SELECT DISTINCT table_name FROM bq_cdc.events WHERE event = 'error'") == [("t35",)]


def test_a_deleted_row_stays_out_of_a_mirror_whose_slowest_lane_is_sent_days_later(make_stack):
    """BigQuery remembers a delete for two days, after which an earlier upsert would bring its row back."""
    stack = start(make_stack, "current_state")
    stack.emulator.inject("append", HANG)
    stack.sql("BEGIN")
    insert(stack, 1, 41)
    stack.sql("DELETE FROM t WHERE id > 1; COMMIT")
    counts = "SELECT inserts, deletes FROM bq_cdc.traffic"
    until(lambda: stack.sql(counts)[0][1] >= 29, "the three other lanes to be recorded")
    stack.sidecar.kill()
    stack.emulator.clear_faults()
    stack.emulator.advance(FOUR_DAYS)
    stack.sidecar.start()
    assert_in_step(stack, "t")
    assert stack.sql(counts) == [(41, 40)]
