"""The copy: parallel, resumable, beside the changes, and never half shown."""

from datetime import timedelta

import pytest
from support import (
    add,
    assert_in_step,
    bag,
    events,
    is_copied,
    wait_for_fault,
    wait_for_state,
    workers,
)
from support.faults import (
    FOUR_DAYS,
    HANG,
    MARKER,
    PATIENT,
    ROWS,
    SMALL_RANGES,
    STORE_AND_HANG,
    appended,
    fill,
    held_copy,
    terminate,
    wait_for_rows,
    worker,
)

from harness.stack import MODES
from harness.wait import until

# In rows, rounded up.
TWO_RANGES = 500


@pytest.fixture
def stack(make_stack):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    return stack


def hold_at_a_third(stack, mode):
    with held_copy(stack):
        add(stack, "t", mode, sync=False)
    until(lambda: stack.table("t")["copied_rows"] == appended(stack), "the progress to be recorded")


def complete_generations(stack):
    return stack.complete_generations("t")


@pytest.mark.parametrize("mode", MODES)
def test_one_table_is_copied_by_several_copiers_at_once(stack, mode):
    stack.pg.configure(bq_cdc__max_copiers=3)
    stack.emulator.inject("append", HANG, times=None)
    add(stack, "t", mode, sync=False)
    wait_for_fault(stack, 3)
    assert len(workers(stack, "copier")) == 3
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert appended(stack) == ROWS + (0 if mode == "current_state" else MARKER)
    until(lambda: not workers(stack, "copier"), "the copiers to leave")


def test_tables_share_a_bounded_pool_of_copiers(stack):
    stack.pg.configure(bq_cdc__max_copiers=2)
    tables = ["a", "b", "c", "d"]
    for table in tables:
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)")
    stack.emulator.inject("append", HANG, times=None)
    stack.sql("SELECT bq_cdc.add_table(name::regclass) FROM unnest(%s::text[]) name", [tables])
    wait_for_fault(stack, 2)
    assert len(workers(stack, "copier")) == 2
    assert sorted(stack.table(table)["state"] for table in tables) == ["copying"] * 2 + ["pending"] * 2
    stack.emulator.clear_faults()
    for table in tables:
        assert_in_step(stack, table)


@pytest.mark.parametrize("mode", MODES)
def test_a_running_copy_shows_rows_percent_and_time_left(stack, mode):
    hold_at_a_third(stack, mode)
    row = stack.table("t")
    assert row["state"] == stack.status()["state"] == "copying"
    assert 0 < row["copied_rows"] < ROWS
    assert abs(float(row["progress"]) - 100 * row["copied_rows"] / ROWS) < 5
    assert timedelta(0) <= row["time_left"] < timedelta(minutes=10)
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0')")

    stack.emulator.clear_faults()
    stack.sync()
    row = stack.table("t")
    assert (row["copied_rows"], row["progress"], row["time_left"]) == (ROWS, 100, None)


@pytest.mark.parametrize("mode", MODES)
def test_changes_stream_during_the_copy_and_win_over_copied_rows(stack, mode):
    hold_at_a_third(stack, mode)
    before, held = appended(stack), appended(stack) + 1
    # Rows that BigQuery has, rows in the held append, and rows that are not read yet.
    stack.sql(f"UPDATE t SET v = 'changed' WHERE id IN (1, {held}, {ROWS})")
    stack.sql(f"DELETE FROM t WHERE id IN (2, {held + 1}, {ROWS - 1}); INSERT INTO t VALUES (0, 'new')")
    written = stack.value("SELECT pg_current_wal_lsn()")
    follows = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots"
    until(lambda: stack.value(follows, [written]), "the slot to pass the changes")
    assert appended(stack) == before + 7
    assert stack.table("t")["state"] == "copying"
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("victim", ["sidecar", "pause"])
def test_a_copy_goes_on_where_it_stopped(stack, mode, victim):
    stack.emulator.inject("append", STORE_AND_HANG, skip=5)
    add(stack, "t", mode, sync=False)
    in_a_range = stack.value("SELECT count(*) FROM t WHERE ctid < '(4,0)'")
    until(lambda: appended(stack) == 6 * in_a_range, "six ranges to be stored")
    until(lambda: stack.table("t")["copied_rows"] == 5 * in_a_range, "five of them to be recorded")
    if victim == "sidecar":
        stack.sidecar.kill()
        stack.sidecar.start()
    else:
        stack.sql("SELECT bq_cdc.pause('t')")
        until(lambda: events(stack, "paused"), "the pause to take effect")
        stack.emulator.clear_faults()
        stack.sql("SELECT bq_cdc.resume('t')")
    assert_in_step(stack, "t")
    assert (stack.table("t")["generation"], stack.table("t")["copied_rows"]) == (0, ROWS)
    assert appended(stack) <= ROWS + (in_a_range if mode == "current_state" else MARKER)


@pytest.mark.parametrize("appends", [0, 1, 3], ids=["marker", "first_range", "later_range"])
def test_a_history_whose_copy_stream_has_expired_asks_the_table_where_it_stopped(stack, appends):
    stack.sql("DELETE FROM t WHERE id > 700")
    add(stack, "t", "append_only")
    stack.emulator.inject("append", STORE_AND_HANG, skip=appends)
    stack.sql("SELECT bq_cdc.resync('t')")
    wait_for_fault(stack)
    stack.sidecar.kill()
    stack.emulator.clear_faults()
    until(lambda: not stack.emulator.stats()["open_connections"], "the dead sidecar's connections to end")
    stack.emulator.advance(FOUR_DAYS)
    stack.sidecar.start()
    assert_in_step(stack, "t")
    assert complete_generations(stack) == [0, 1]
    assert any(said.startswith("Asked the table") for said in events(stack, "stream_recovered"))


@pytest.mark.parametrize("call", ["tables.insert", "tables.patch", "tables.delete"])
def test_a_crash_at_any_step_of_a_new_copy_leaves_a_mirror_right(stack, call):
    stack.sql("CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1)")
    add(stack, "small")
    stack.emulator.inject(call, STORE_AND_HANG)
    stack.sql("SELECT bq_cdc.resync('small')")
    wait_for_fault(stack)
    stack.sidecar.kill()
    stack.sql("UPDATE small SET id = 2")
    stack.sidecar.start()
    assert_in_step(stack, "small")
    physical = stack.table("small")["bq_table"]
    assert (stack.bq.tables(), stack.table("small")["generation"]) == (["small", physical], 1)
    assert physical in stack.bq.table("small")["view"]["query"]


def test_a_mirror_goes_on_where_it_stopped_after_postgres_crashed(stack):
    hold_at_a_third(stack, "current_state")
    stack.pg.crash()
    stack.pg.start()
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0
    assert appended(stack) <= ROWS + TWO_RANGES


@pytest.mark.parametrize("loss", ["crash", "copier", "stall"])
def test_a_history_that_loses_its_snapshot_copies_again_and_marks_only_the_complete_copy(stack, loss):
    hold_at_a_third(stack, "append_only")
    stack.sql("DELETE FROM t WHERE id = 1")
    if loss == "crash":
        stack.pg.crash()
        stack.pg.start()
    elif loss == "copier":
        terminate(stack, worker(stack, "bq_cdc copier"))
    else:
        stack.sidecar.kill()
        stack.pg.configure(bq_cdc__max_copy_stall=1)
        until(lambda: not workers(stack, "copier"), "the copier to give up its snapshot")
        stack.pg.configure(bq_cdc__max_copy_stall=None)
        stack.sidecar.start()
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert complete_generations(stack) == [1]
    assert events(stack, "recopy") == ["Its snapshot was lost."]
    assert [row["id"] for row in stack.history("t") if not is_copied(row)] == [1]


def test_a_history_is_marked_complete_only_once_every_range_is_stored(stack):
    stack.pg.configure(bq_cdc__max_copiers=2)
    with held_copy(stack, after_ranges=0):
        add(stack, "t", "append_only", sync=False)
    until(lambda: appended(stack) >= ROWS - TWO_RANGES, "the other ranges")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')")
    assert complete_generations(stack) == []
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert complete_generations(stack) == [0]


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_is_not_done_until_its_last_append_is_acknowledged(stack, mode):
    stack.sql("CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1)")
    with held_copy(stack, after_ranges=0):
        add(stack, "small", mode, sync=False)
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.2 s')")
    stack.sidecar.kill()
    stack.sidecar.start()
    assert_in_step(stack, "small")


def test_readers_see_the_old_rows_until_a_new_copy_is_complete(stack):
    add(stack, "t")
    old = stack.table("t")["bq_table"]
    with held_copy(stack):
        stack.sql("SELECT bq_cdc.resync('t')")
    assert stack.bq.query("SELECT COUNT(*) AS n FROM t") == [{"n": ROWS}]
    stack.sidecar.kill()
    with held_copy(stack, after_ranges=1):
        stack.sidecar.start()
    stack.sql("DELETE FROM t WHERE id > 10")
    assert stack.bq.query("SELECT COUNT(*) AS n FROM t") == [{"n": ROWS}]

    stack.emulator.clear_faults()
    stack.sync()
    assert bag(stack.mirror("t")) == bag(stack.rows("TABLE t"))
    assert old not in stack.bq.tables()


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_new_copy_of_an_emptied_table_empties_it(stack, mode):
    add(stack, "t", mode)
    # While it is removed, nothing but the copy can tell BigQuery that the rows are gone.
    stack.sql("SELECT bq_cdc.remove_table('t'); DELETE FROM t")
    add(stack, "t", mode)
    assert_in_step(stack, "t")
    if mode == "current_state":
        assert stack.mirror("t") == []


@pytest.mark.parametrize("mode", MODES)
def test_a_small_table_does_not_wait_for_a_long_copy_that_has_every_copier(stack, mode):
    stack.pg.configure(bq_cdc__max_copiers=2, bq_cdc__copy_range_size="8kB")
    stack.emulator.settings(round_trip_ms=700)
    add(stack, "t", mode, sync=False)
    until(lambda: len(workers(stack, "copier")) == 2, "both copiers")
    stack.sql("CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1)")
    add(stack, "small", sync=False)
    wait_for_state(stack, "small", "streaming")
    assert stack.table("t")["progress"] < 90
    stack.emulator.settings(round_trip_ms=0)
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0


def test_a_restart_of_the_sidecar_does_not_cost_a_copy_its_snapshot_while_another_table_waits(stack):
    hold_at_a_third(stack, "append_only")
    stack.sql("CREATE TABLE small (id int PRIMARY KEY); INSERT INTO small VALUES (1)")
    add(stack, "small", sync=False)
    stack.sidecar.kill()
    # The waiting table is ready first.
    stack.emulator.inject("tables.get", HANG, table="replica.t")
    stack.sidecar.start()
    wait_for_fault(stack)
    assert not stack.value("SELECT bq_cdc.wait_for_sync('1 s')")
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0


def test_the_copy_of_a_paused_table_makes_way_for_another(stack):
    hold_at_a_third(stack, "append_only")
    stack.sql("SELECT bq_cdc.pause('t'); CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
    stack.emulator.clear_faults()
    add(stack, "u", sync=False)
    wait_for_state(stack, "u", "streaming")
    wait_for_rows(stack, "u", 1)
    stack.sql("SELECT bq_cdc.resume('t')")
    assert_in_step(stack, "t")
