"""bq_cdc fills no disk, blocks no statement and holds up no shutdown."""

import re
import signal

import pytest
from support import add, assert_in_step, events, slots, wait_for_fault, wait_for_state
from support.faults import (
    ABSENT_STANDBY,
    DENIED,
    HANG,
    MARKER,
    PATIENT,
    appended,
    fill,
    freeze_asleep,
    invisible_commit,
    wait_for_error,
    worker,
    write_wal,
)

from harness import processes
from harness.processes import MB, peak_memory
from harness.stack import MODES
from harness.wait import until

CAPPED = {"bq_cdc.max_retained_wal": "8MB"}


def start(stack, *tables, mode="append_only"):
    for table in tables:
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v text); INSERT INTO {table} VALUES (1)")
        add(stack, table, mode, sync=False)
    stack.sync()
    return stack


def wal_end(stack):
    return stack.value("SELECT pg_current_wal_insert_lsn()")


def wait_until_released(stack, position):
    def released():
        # A slot lets go only at a list of running transactions, which otherwise takes 15 s to come.
        stack.sql("CHECKPOINT")
        return not stack.value("SELECT 1 FROM pg_replication_slots WHERE restart_lsn < %s", [position])

    until(released, "the slot to release the WAL", timeout=45)


@pytest.mark.live
@pytest.mark.parametrize("database", ["postgres", "template1"])
def test_the_slot_follows_the_wal_while_the_replicated_tables_are_idle(stack, database):
    start(stack, "t")
    # After a recovery, the replay position stands still for good.
    stack.pg.crash()
    stack.pg.start()
    with stack.pg.connect(database) as other:
        other.execute("CREATE TABLE noisy AS SELECT g, repeat('n', 200) FROM generate_series(1, 20000) g")
    wait_until_released(stack, wal_end(stack))
    assert stack.status()["retained_wal"] < MB
    assert events(stack, "gap") == []


@pytest.mark.live
def test_an_idle_system_stops_writing_wal(make_stack):
    stack = start(make_stack({"autovacuum": "off"}), "t")

    def is_quiet():
        # Longer than any of the recorder's periods, so a commit that fed itself would never pass.
        before = stack.value("SELECT pg_snapshot_xmax(pg_current_snapshot())")
        stack.sql("SELECT pg_sleep(3.5)")
        return stack.value("SELECT pg_snapshot_xmax(pg_current_snapshot())") == before

    before = wal_end(stack)
    until(is_quiet, "a spell without a commit", timeout=30)
    assert stack.value("SELECT pg_current_wal_insert_lsn() - %s", [before]) < 64 << 10


@pytest.mark.live
def test_following_the_wal_passes_no_asynchronous_commit(stack):
    start(stack, "t")
    stack.sql("SET synchronous_commit = off")
    for id in range(2, 200):
        stack.sql("INSERT INTO t VALUES (%s)", [id])
        stack.sql("SELECT pg_sleep(0.003)")
    assert_in_step(stack, "t")


@pytest.mark.parametrize("trouble", ["paused", "failing"])
def test_a_laggard_is_warned_of_then_let_go_alone_and_copied_again(make_stack, trouble):
    stack = start(make_stack(CAPPED), "slow", "well")
    if trouble == "paused":
        stack.sql("SELECT bq_cdc.pause('slow')")
    else:
        stack.emulator.inject("append", DENIED, table=".slow", times=None)
    stack.sql("UPDATE slow SET id = 2")
    wait_for_state(stack, "slow", "paused" if trouble == "paused" else "error")
    held = wal_end(stack)
    write_wal(stack, 5)
    (warning,) = until(lambda: events(stack, "wal_warning"), "the warning")
    assert "over half of bq_cdc.max_retained_wal (8 MB)" in warning and events(stack, "gap") == []
    wait_for_error(stack, warning if trouble == "paused" else "denied for the test")
    assert re.search("WARNING.*max_retained_wal", stack.pg.log())

    write_wal(stack, 5)
    stack.sql("INSERT INTO well VALUES (2)")
    wait_until_released(stack, held)
    assert stack.sql("SELECT table_name FROM bq_cdc.events WHERE event = 'gap'") == [("slow",)]
    stack.emulator.clear_faults()
    stack.sql("SELECT bq_cdc.resume()")
    for table in ("slow", "well"):
        assert_in_step(stack, table)
    assert stack.table("slow")["generation"] > stack.table("well")["generation"] == 0


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_the_slot_is_given_up_at_the_limit_when_the_sidecar_is_gone(make_stack, mode):
    stack = start(make_stack(CAPPED), "t", mode=mode)
    stack.sidecar.kill()
    stack.sql("UPDATE t SET id = 2")
    write_wal(stack, 10)
    until(lambda: not slots(stack) and events(stack, "gap"), "the slot to be given up")
    assert stack.sql("SELECT event FROM bq_cdc.events WHERE event <> 'outage'")[-2:] == [
        ("wal_warning",),
        ("gap",),
    ]
    assert "max_retained_wal" in events(stack, "gap")[0]
    stack.sidecar.start()
    assert_in_step(stack, "t")


@pytest.mark.live
def test_the_limit_holds_while_the_slot_waits_for_a_forgotten_transaction(make_stack):
    stack = make_stack(CAPPED)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    with stack.pg.connect() as forgotten:
        forgotten.execute("BEGIN; SELECT pg_current_xact_id()")
        add(stack, "t", sync=False)
        until(lambda: stack.value("SELECT restart_lsn FROM pg_replication_slots"), "the slot")
        held = wal_end(stack)
        write_wal(stack, 10)
        wait_until_released(stack, held)
        wait_for_error(stack, "transaction")
    assert_in_step(stack, "t")


@pytest.mark.live
def test_the_limit_holds_while_the_recorder_cannot_store_anything(make_stack):
    stack = start(make_stack(CAPPED), "t")
    stack.sql("ALTER TABLE bq_cdc.lanes ADD CONSTRAINT broken CHECK (false) NOT VALID")
    stack.sql("INSERT INTO t VALUES (2)")
    until(lambda: '"broken"' in stack.pg.log(), "the recorder to fail")
    held = wal_end(stack)
    write_wal(stack, 10)
    until(lambda: events(stack, "gap"), "the slot to be given up", timeout=50)
    wait_until_released(stack, held)
    stack.sql("ALTER TABLE bq_cdc.lanes DROP CONSTRAINT broken")
    assert_in_step(stack, "t")


def test_a_large_transaction_passes_in_flat_memory(make_stack):
    stack = make_stack({"logical_decoding_work_mem": "1MB"}, sidecar_args=["--memory-mb", "4"])
    stack.emulator.settings(defer_decoding=True, round_trip_ms=20)
    start(stack, "t")
    rows = "INSERT INTO t SELECT g, repeat('x', 1000) FROM generate_series(%s::int, %s) g"
    stack.sql(rows, [2, 20_000])
    stack.sync()
    pids = [stack.sidecar.pid, worker(stack, "bq_cdc decoder")]
    before = [peak_memory(pid) for pid in pids]
    stack.sql(rows, [20_001, 140_000])
    stack.sync()
    assert appended(stack) == 140_000 + MARKER
    growth = [peak_memory(pid) - peak for pid, peak in zip(pids, before, strict=True)]
    assert max(growth) < 30 * MB, "the transaction has 120 MB"


@pytest.mark.parametrize("phase", ["streaming", "copying"])
def test_a_hung_sidecar_holds_up_no_statement_and_no_shutdown(make_stack, phase):
    stack = make_stack(sidecar_args=PATIENT)
    fill(stack)
    more_than_fits = "INSERT INTO t SELECT -g, repeat('x', 1500) FROM generate_series(1, 12000) g"
    if phase == "streaming":
        add(stack, "t", "append_only")
        stack.sidecar.freeze()
        stack.sql(more_than_fits)
    else:
        stack.sql(more_than_fits)
        stack.emulator.inject("append", HANG)
        add(stack, "t", "append_only", sync=False)
        wait_for_fault(stack)
        stack.sidecar.freeze()
    sender = worker(stack, "bq_cdc decoder" if phase == "streaming" else "bq_cdc copier")
    # The decoder is in a transaction only while it replays one, and a copier keeps its snapshot.
    is_blocked = """
        SELECT 1 FROM pg_stat_activity JOIN pg_locks USING (pid)
        WHERE pid = %s AND wait_event = 'Extension' AND locktype = 'virtualxid'
    """
    until(lambda: stack.value(is_blocked, [sender]), "the worker to wait for the socket")

    # The recorder would soon end the session, and so free the worker and any lock that it held.
    recorder = freeze_asleep(stack, "bq_cdc recorder")
    stack.sql("SET statement_timeout = '30 s'")
    stack.sql("ALTER TABLE t ADD note text; DELETE FROM t WHERE id < 0; INSERT INTO t VALUES (0, 'a', 'b')")
    stack.sql("TRUNCATE t; INSERT INTO t VALUES (1, 'a', 'b')")
    processes.send(recorder, signal.SIGCONT)
    stack.pg.restart("fast")
    wait_for_error(stack, "the sidecar does not answer")
    stack.emulator.clear_faults()
    stack.sidecar.thaw()
    assert_in_step(stack, "t")


@pytest.mark.live
def test_a_commit_that_waits_for_a_synchronous_standby_is_not_sent(make_stack):
    stack = start(make_stack(ABSENT_STANDBY), "t")
    # Now the recorder too would wait for the standby, if it went by the server's setting.
    stack.sql("SET synchronous_commit = local")
    stack.pg.configure(synchronous_commit="on")
    with invisible_commit(stack, "INSERT INTO t VALUES (2)"):
        assert not stack.value("SELECT bq_cdc.wait_for_sync('1 s')")
        assert len(stack.physical("t")) == 1
    assert_in_step(stack, "t")
