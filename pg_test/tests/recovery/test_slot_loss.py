"""A gap is never passed over: it is recorded and copied across, and only by the server that may write."""

import shutil
import signal

import psycopg
import pytest
from support import add, assert_in_step, events, slots
from support.faults import (
    appended,
    freeze_asleep,
    standing_still,
    switch_to,
    wait_for_error,
    worker,
    write_wal,
)

from harness import processes, workspace
from harness.stack import MODES
from harness.wait import until


def start(stack):
    """One table in each mode, named after it."""
    for mode in MODES:
        stack.sql(f"CREATE TABLE {mode} (id int PRIMARY KEY, v text)")
        stack.sql(f"INSERT INTO {mode} VALUES (1, 'first'), (2, 'first')")
        add(stack, mode, mode, sync=False)
    stack.sync()
    return stack


def on_both(stack, statement):
    stack.sql("; ".join(statement.format(mode) for mode in MODES))


def assert_both_in_step(stack):
    for mode in MODES:
        assert_in_step(stack, mode)
    assert stack.table("current_state")["bq_table"] in stack.bq.table("current_state")["view"]["query"]


def stop_and_change(stack):
    """Leaves changes that only the slot knows of, and returns the idle slot's name."""
    stack.sidecar.stop()
    until(lambda: not stack.value("SELECT active FROM pg_replication_slots"), "the decoder to leave")
    on_both(stack, "DELETE FROM {0} WHERE id = 1; INSERT INTO {0} VALUES (3, 'missed')")
    return slots(stack)[0]


def assert_healed(stack, reason):
    stack.sidecar.start()
    assert_both_in_step(stack)
    (gap,) = events(stack, "gap")
    assert reason in gap
    on_both(stack, "UPDATE {} SET v = 'later'")
    assert_both_in_step(stack)


def assert_is_paused(stack):
    status = wait_for_error(stack, "restored, cloned or promoted")
    assert status["state"] == "paused" and "bq_cdc.take_over()" in status["hint"]
    before = appended(stack)
    on_both(stack, "UPDATE {} SET v = 'on the copy' WHERE id = 2")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')")
    assert (appended(stack), slots(stack)) == (before, [])


@pytest.mark.live
@pytest.mark.parametrize(
    ("tampering", "reason"),
    [
        ("pg_drop_replication_slot(%(slot)s)", "dropped"),
        (
            "pg_drop_replication_slot(%(slot)s), pg_create_logical_replication_slot(%(slot)s, 'pgoutput')",
            "replaced",
        ),
        ("pg_replication_slot_advance(%(slot)s, pg_current_wal_lsn())", "advanced"),
    ],
    ids=["dropped", "replaced", "advanced"],
)
def test_a_slot_that_someone_has_tampered_with_is_a_gap(stack, tampering, reason):
    slot = stop_and_change(start(stack))
    # It would otherwise drop the slot while that is still being made.
    recorder = freeze_asleep(stack, "bq_cdc recorder")
    stack.sql(f"SELECT {tampering}", {"slot": slot})
    processes.send(recorder, signal.SIGCONT)
    assert_healed(stack, reason)


@pytest.mark.live
def test_a_slot_that_postgres_has_invalidated_is_a_gap(make_stack):
    stack = start(make_stack({"max_slot_wal_keep_size": 0}))
    stop_and_change(stack)
    for _ in range(2):
        write_wal(stack, 1)
        stack.sql("SELECT pg_switch_wal()")
    stack.sql("CHECKPOINT")
    stack.pg.configure(max_slot_wal_keep_size=None)
    assert_healed(stack, "invalidated")


@pytest.mark.live
def test_nobody_else_can_consume_the_slot(stack):
    slot = stop_and_change(start(stack))
    with pytest.raises(psycopg.Error, match="bq_cdc"):
        stack.sql("SELECT pg_logical_slot_get_binary_changes(%s, NULL, NULL)", [slot])
    stack.sidecar.start()
    assert_both_in_step(stack)
    assert events(stack, "gap") == []


def test_a_promoted_standby_takes_over_when_told_to(stack):
    standby = start(stack).clone(standby=True)
    standby.start()
    standby.stop()
    # BigQuery gets changes that the standby never will, at positions that it will use again.
    write_wal(stack, 2)
    on_both(stack, "UPDATE {0} SET v = 'lost'; INSERT INTO {0} VALUES (9, 'lost')")
    stack.sync()
    stack.pg.crash()
    standby.start()
    switch_to(stack, standby)
    wait_for_error(stack, "standby")
    stack.sql("SELECT pg_promote()")
    assert_is_paused(stack)

    stack.sql("SELECT bq_cdc.take_over()")
    assert_both_in_step(stack)
    on_both(stack, "UPDATE {} SET v = 'promoted'")
    assert_both_in_step(stack)
    assert len(events(stack, "gap")) == 1


def test_a_point_in_time_restore_outranks_the_generations_that_it_never_saw(stack):
    restored = start(stack).clone()
    on_both(stack, "DELETE FROM {0} WHERE id = 1; SELECT bq_cdc.resync('{0}')")
    stack.sync()
    stack.pg.stop()
    (restored.data_dir / "recovery.signal").touch()
    workspace.give_to_server(restored.data_dir / "recovery.signal")
    restored.configure(restore_command="false", recovery_target="immediate", recovery_target_action="promote")
    restored.start()
    switch_to(stack, restored)
    assert_is_paused(stack)

    stack.sql("SELECT bq_cdc.take_over()")
    assert_both_in_step(stack)
    assert [stack.table(mode)["generation"] for mode in MODES] == [2, 2]


@pytest.mark.parametrize("kind", ["clone", "dump"])
def test_a_copy_of_the_database_does_not_write_into_the_tables_of_the_original(stack, make_postgres, kind):
    original = start(stack).pg
    if kind == "clone":
        copy = stack.clone()
        copy.start()
    else:
        settings = {"shared_preload_libraries": "bq_cdc", "wal_level": "logical"}
        copy = make_postgres({**settings, "bq_cdc.socket": stack.sidecar.socket})
        copy.run("psql", "--set=ON_ERROR_STOP=1", input=original.run("pg_dump"))
    switch_to(stack, copy)
    assert_is_paused(stack)
    with pytest.raises(psycopg.Error, match="cannot resume one table"):
        stack.sql("SELECT bq_cdc.resume('append_only')")

    switch_to(stack, original)
    on_both(stack, "INSERT INTO {} VALUES (3, 'original')")
    assert_both_in_step(stack)
    assert [stack.table(mode)["generation"] for mode in MODES] == [0, 0]


def test_the_original_stops_once_a_clone_has_taken_over(stack):
    original, clone = start(stack).pg, stack.clone()
    clone.start()
    switch_to(stack, clone)
    stack.sql("SELECT bq_cdc.take_over()")
    stack.sync()

    switch_to(stack, original)
    on_both(stack, "INSERT INTO {} VALUES (3, 'original')")
    stack.pg.restart()
    taken = "SELECT count(*) FROM bq_cdc.tables WHERE last_error LIKE 'another server has taken over%'"
    until(lambda: stack.value(taken) == 2, "both tables to stop")
    switch_to(stack, clone)
    assert_both_in_step(stack)


@pytest.mark.parametrize("writes", ["after_the_sidecar", "before_the_sidecar"])
@pytest.mark.parametrize("taken", ["stopped", "running"])
def test_a_disk_that_goes_back_to_a_snapshot_is_noticed_by_the_history(stack, taken, writes):
    start(stack)
    on_both(stack, "INSERT INTO {} VALUES (3, 'kept')")
    stack.sync()
    data, snapshot = stack.pg.data_dir, stack.directory / "snapshot"
    if taken == "stopped":
        stack.sidecar.stop()
        stack.pg.stop()
        shutil.copytree(data, snapshot)
        stack.sidecar.start()
        stack.pg.start()
    else:
        with standing_still(stack.pg):
            shutil.copytree(data, snapshot)
    on_both(stack, "INSERT INTO {} VALUES (4, 'lost'), (5, 'lost')")
    stack.sync()
    stack.sidecar.kill()
    stack.pg.stop("immediate")

    # Written in place, the files keep their inodes, and the slot and the timeline come back too.
    shutil.copytree(snapshot, data, dirs_exist_ok=True)
    for path in data.rglob("*"):
        workspace.give_to_server(path)
    stack.pg.start()
    if writes == "after_the_sidecar":
        stack.sidecar.start()
        worker(stack, "bq_cdc decoder")
    on_both(stack, "INSERT INTO {} VALUES (6, 'new'), (7, 'new')")
    if writes == "before_the_sidecar":
        stack.sidecar.start()
    wait_for_error(stack, "restored, cloned or promoted")
    stack.sql("SELECT bq_cdc.take_over()")
    assert_both_in_step(stack)
