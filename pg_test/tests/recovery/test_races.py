"""Orders of events that are rare by themselves, each forced."""

import signal

import pytest
from support import (
    add,
    assert_in_step,
    changes,
    events,
    generation,
    is_copied,
    wait_for_fault,
    wait_for_state,
)
from support.faults import (
    ABSENT_STANDBY,
    HANG,
    PATIENT,
    ROWS,
    SMALL_RANGES,
    fill,
    freeze_asleep,
    held_copy,
    invisible_commit,
    wait_for_rows,
    waits_for,
    worker,
)

from harness import processes
from harness.stack import MODES
from harness.wait import until

LARGE = "(SELECT string_agg(md5(g::text || '{}'), '') FROM generate_series(1, 500) g)"


def wait_until_blocked_by(stack, connection):
    blocked = "SELECT 1 FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
    until(lambda: stack.value(blocked, [connection.info.backend_pid]), "the slot's creation to wait")


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_commit_that_is_older_than_the_slot_but_not_yet_visible_is_in_the_copy(make_stack, mode):
    stack = make_stack(ABSENT_STANDBY)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    # Postgres waits for two rounds of running transactions, and not for one that begins in the second.
    with stack.pg.connect() as first, stack.pg.connect() as second:
        first.execute("BEGIN; SELECT pg_current_xact_id()")
        add(stack, "t", mode, sync=False)
        wait_until_blocked_by(stack, first)
        second.execute("BEGIN; SELECT pg_current_xact_id()")
        first.execute("COMMIT")
        wait_until_blocked_by(stack, second)
        with invisible_commit(stack, "INSERT INTO t VALUES (1)"):
            committed = stack.value("SELECT pg_current_wal_flush_lsn()")
            second.execute("COMMIT")
            start = until(lambda: stack.value("SELECT confirmed_flush_lsn FROM pg_replication_slots"), "it")
            assert stack.value("SELECT %s::pg_lsn >= %s::pg_lsn", [start, committed])
            assert not stack.value("SELECT bq_cdc.wait_for_sync('1 s')")
            assert events(stack, "copy_started") == []
    assert_in_step(stack, "t")


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_commit_that_is_written_before_a_snapshot_but_not_visible_in_it_is_a_change(make_stack, mode):
    stack = make_stack(ABSENT_STANDBY)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t", mode)
    with invisible_commit(stack, "INSERT INTO t VALUES (2)"):
        stack.sql("SELECT bq_cdc.resync('t')")
        until(lambda: len(events(stack, "copy_started")) == 2, "the new snapshot")
        until(lambda: stack.table("t")["copied_rows"] == 1, "the new copy")
    assert_in_step(stack, "t")
    if mode == "append_only":
        (row,) = [row for row in stack.history("t") if row["id"] == 2]
        assert (generation(row), is_copied(row)) == (1, False)


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_commit_that_a_snapshot_sees_before_the_decoder_does_is_not_applied_twice(stack, mode):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", mode)
    decoder = freeze_asleep(stack, "bq_cdc decoder")
    stack.sql("INSERT INTO t VALUES (1), (2); DELETE FROM t WHERE id = 2")
    stack.sql("SELECT bq_cdc.resync('t')")
    until(lambda: stack.table("t")["copied_rows"] == 1, "the new copy")
    stack.sql("INSERT INTO t VALUES (3)")
    processes.send(decoder, signal.SIGCONT)
    assert_in_step(stack, "t")
    if mode == "append_only":
        history = [(generation(row), row["_etl_change_type"], row["id"]) for row in stack.history("t")]
        assert [row for row in history if row[2]] == [
            (0, "INSERT", 1),
            (0, "INSERT", 2),
            (0, "DELETE", 2),
            (1, "INSERT", 1),
            (1, "INSERT", 3),
        ]


@pytest.mark.parametrize("mode", MODES)
def test_a_transaction_that_is_open_when_its_table_is_added_arrives_whole(make_stack, mode):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    stack.sql("CREATE TABLE earlier (id int PRIMARY KEY)")
    add(stack, "earlier")
    fill(stack)
    with stack.pg.connect() as slow:
        slow.execute("BEGIN; INSERT INTO t VALUES (0); UPDATE t SET v = 'new' WHERE id = 5")
        slow.execute(f"SAVEPOINT s; DELETE FROM t WHERE id IN (6, {ROWS})")
        with held_copy(stack):
            add(stack, "t", mode, sync=False)
        slow.execute("COMMIT")
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")


def test_a_copy_sends_no_asynchronous_commit_that_a_crash_could_undo(make_stack):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    with held_copy(stack):
        add(stack, "t", sync=False)
    # With these stopped, only the copier can flush the WAL.
    for flusher in ("walwriter", "background writer", "bq_cdc recorder"):
        freeze_asleep(stack, flusher)
    stack.sql("SET synchronous_commit = off")
    stack.sql(f"UPDATE t SET v = 'asynchronous' WHERE id = {ROWS}")
    assert stack.value("SELECT pg_current_wal_flush_lsn() < pg_current_wal_insert_lsn()")
    stack.emulator.clear_faults()
    wait_for_rows(stack, "t", ROWS)
    assert [row["v"] for row in stack.physical("t") if row["id"] == ROWS] == ["asynchronous"]

    stack.pg.crash()
    stack.pg.start()
    assert stack.value(f"SELECT v FROM t WHERE id = {ROWS}") == "asynchronous"
    assert_in_step(stack, "t")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "rewrite",
    [
        "VACUUM FULL t",
        "ALTER TABLE t ALTER v TYPE text USING v || 'y'",
        "TRUNCATE t; INSERT INTO t VALUES (7)",
    ],
    ids=["vacuum_full", "alter", "truncate"],
)
def test_a_table_that_is_rewritten_during_its_copy_is_copied_again(make_stack, mode, rewrite):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    # The holes make VACUUM FULL move rows into blocks that have been copied.
    stack.sql("DELETE FROM t WHERE id % 3 = 0")
    with held_copy(stack):
        add(stack, "t", mode, sync=False)
    stack.sql(rewrite)
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 1


@pytest.mark.live
def test_a_copy_waits_out_a_lock_without_holding_up_other_tables(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY)")
    add(stack, "t", "append_only")
    add(stack, "other")
    with stack.pg.connect() as migration:
        migration.execute("BEGIN; LOCK t; INSERT INTO t VALUES (1)")
        stack.sql("SELECT bq_cdc.resync('t')")
        worker(stack, "bq_cdc copier")
        stack.sql("INSERT INTO other VALUES (1)")
        wait_for_rows(stack, "other", 1)
        wait_for_state(stack, "t", "pending")
        migration.execute("COMMIT")
    assert_in_step(stack, "t")


@pytest.fixture
def toasted(stack):
    """An update that left a large value alone is in the WAL, and is not decoded yet."""
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, n int, large text) WITH (autovacuum_enabled = off)")
    stack.sql(f"INSERT INTO t VALUES (1, 0, {LARGE.format('first')})")
    add(stack, "t", "append_only")
    stack.sidecar.stop()
    stack.sql("UPDATE t SET n = 1")
    return stack


@pytest.mark.live
def test_an_unchanged_large_value_whose_chunks_are_pruned_is_marked_and_stalls_nothing(toasted):
    stack = toasted
    stack.sql(f"UPDATE t SET n = 2, large = {LARGE.format('second')}")
    stack.sql("VACUUM t")
    stack.sidecar.start()
    assert_in_step(stack, "t")
    update = stack.history("t")[1]
    assert (update["n"], update["large"], update["_etl_unchanged"]) == (1, None, ["large"])


@pytest.mark.live
@pytest.mark.parametrize("rewrite", ["VACUUM FULL t", "CLUSTER t USING t_pkey", "REINDEX TABLE t"])
def test_an_unchanged_large_value_is_found_after_its_files_were_replaced(toasted, rewrite):
    stack = toasted
    stack.sql(rewrite)
    stack.sidecar.start()
    stack.sync()
    large = stack.value("SELECT large FROM t")
    assert changes(stack.history("t"), "n", "large") == [("INSERT", 0, large), ("UPDATE-INSERT", 1, large)]


@pytest.mark.live
def test_an_unchanged_large_value_is_found_after_a_rewrite_that_the_decoder_waited_for(toasted):
    stack = toasted
    with stack.pg.connect() as rewriter:
        rewriter.execute("BEGIN; CLUSTER t USING t_pkey")
        stack.sidecar.start()
        decoder = worker(stack, "bq_cdc decoder")
        assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')")
        assert waits_for(stack, decoder) != "relation", "a queued lock would hold up others"
        rewriter.execute("COMMIT")
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0


def test_a_complete_table_stays_while_a_lost_patch_may_still_move_the_view_to_it(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t")
    stack.emulator.inject("tables.patch", HANG)
    stack.sql("SELECT bq_cdc.resync('t')")
    wait_for_fault(stack)
    target = stack.table("t")["bq_table"]
    stack.sidecar.kill()
    stack.emulator.inject("append", HANG)
    stack.sql("SELECT bq_cdc.resync('t')")
    stack.sidecar.start()
    wait_for_fault(stack)
    assert target in stack.bq.tables()
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert stack.bq.tables() == ["t", stack.table("t")["bq_table"]]
