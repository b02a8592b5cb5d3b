"""Whatever dies, and whenever, a history has each change exactly once."""

import signal

import psycopg
import pytest
from support import (
    add,
    assert_in_step,
    assert_once,
    events,
    generation,
    is_copied,
    wait_for_fault,
    wait_for_state,
)
from support.faults import (
    FOUR_DAYS,
    HANG,
    MARKER,
    PATIENT,
    STORE_AND_HANG,
    appended,
    freeze_asleep,
    terminate,
    unacknowledged,
    wait_for_error,
    wait_for_rows,
    worker,
)

from harness import processes
from harness.sidecar import Sidecar
from harness.stack import MODES
from harness.wait import until


@pytest.fixture
def stack(make_stack):
    """A history whose first change is stored and recorded."""
    stack = make_stack(sidecar_args=PATIENT)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", "append_only")
    insert(stack, 1)
    stack.sync()
    return stack


def insert(stack, *ids):
    stack.sql("INSERT INTO t SELECT unnest(%s::int[])", [list(ids)])


def crash_sidecar(stack):
    stack.sidecar.kill()
    stack.sidecar.start()


def kill_backend(stack):
    postmaster = stack.pg.pid
    others = processes.children(postmaster)
    processes.send(worker(stack, "bq_cdc decoder"), signal.SIGKILL)
    until(lambda: not any(map(processes.alive, others)), "Postgres to start its recovery")


def crash_postgres(stack):
    stack.pg.crash()
    stack.pg.start()


DEATHS = {
    "sidecar": crash_sidecar,
    "recorder": lambda stack: terminate(stack, worker(stack, "bq_cdc recorder")),
    "backend": kill_backend,
    "postgres": crash_postgres,
}


@pytest.mark.parametrize("victim", DEATHS)
def test_a_crash_between_append_and_record_repeats_nothing(stack, victim):
    with unacknowledged(stack):
        insert(stack, 2, 3)
    DEATHS[victim](stack)
    insert(stack, 4)
    assert_once(stack, 4)
    assert any(": 2 rows were stored but not recorded" in said for said in events(stack, "stream_recovered"))


def test_a_new_decoder_repeats_nothing_that_is_still_in_flight(stack):
    with unacknowledged(stack):
        insert(stack, 2, 3)
    terminate(stack, worker(stack, "bq_cdc decoder"))
    insert(stack, 4)
    until(lambda: stack.emulator.stats()["peak_unanswered_requests"] > 1, "an append after the replay")
    stack.emulator.clear_faults()
    assert_once(stack, 4)


def test_twins_of_a_keyless_table_survive_a_replay_with_other_batches(stack):
    stack.sql("CREATE TABLE twins (v int); ALTER TABLE twins REPLICA IDENTITY FULL")
    add(stack, "twins", "append_only")
    with unacknowledged(stack):
        stack.sql("INSERT INTO twins SELECT 7 FROM generate_series(1, 1000)")
    stack.sidecar.kill()
    stack.sql("INSERT INTO twins SELECT 7 FROM generate_series(1, 500)")
    stack.sidecar.start()
    stack.sync()
    history = stack.history("twins")
    assert len(history) == len({row["_etl_uuid"] for row in history}) == 1500


def test_a_crash_in_the_middle_of_a_transaction_goes_on_at_the_next_row(stack):
    with unacknowledged(stack):
        stack.sql("INSERT INTO t SELECT generate_series(2, 20000)")
    assert appended(stack) < 20_000
    crash_sidecar(stack)
    stack.sync()
    assert sorted(row["id"] for row in stack.physical("t")) == list(range(1, 20_001))


def test_a_second_crash_before_the_replay_keeps_the_skip(stack):
    with unacknowledged(stack):
        insert(stack, 2, 3)
    # While the old decoder stands still, no new one starts, and so nothing is replayed.
    decoder = freeze_asleep(stack, "bq_cdc decoder")
    crash_sidecar(stack)
    until(lambda: stack.value("SELECT max(skip) FROM bq_cdc.lanes") == 2, "the skip to be stored")
    stack.sidecar.kill()
    processes.send(decoder, signal.SIGCONT)
    stack.sidecar.start()
    insert(stack, 4)
    assert_once(stack, 4)


def test_crashes_in_a_row_each_with_an_unrecorded_append_repeat_nothing(stack):
    for id in (2, 3, 4):
        with unacknowledged(stack):
            insert(stack, id)
        crash_sidecar(stack)
    assert_once(stack, 4)


@pytest.mark.parametrize("repeated_finalize", ["succeed", "fail"])
def test_a_crash_between_finalize_and_record_repeats_nothing(stack, repeated_finalize):
    stack.emulator.settings(repeated_finalize=repeated_finalize)
    with unacknowledged(stack):
        insert(stack, 2, 3)
    stack.emulator.inject("finalize", STORE_AND_HANG)
    crash_sidecar(stack)
    until(lambda: stack.emulator.stats()["streams_finalized"], "the stream to be finalized")
    crash_sidecar(stack)
    insert(stack, 4)
    assert_once(stack, 4)


def test_no_row_goes_to_a_stream_whose_name_is_not_stored(stack):
    crash_sidecar(stack)
    until(lambda: events(stack, "stream_recovered"), "the old stream to be closed")
    stack.emulator.inject("create_stream", HANG)
    insert(stack, 2)
    wait_for_fault(stack)
    with stack.pg.connect() as blocker:
        blocker.execute("BEGIN; LOCK bq_cdc.lanes IN SHARE MODE")
        stack.emulator.clear_faults()
        until(lambda: stack.value("SELECT count(*) FROM pg_locks WHERE NOT granted"), "the recorder to wait")
        terminate(stack, worker(stack, "bq_cdc recorder"))
        assert appended(stack) == 1 + MARKER
    assert_once(stack, 2)


def test_a_crash_around_a_schema_change_repeats_nothing(stack):
    with unacknowledged(stack):
        stack.sql("INSERT INTO t VALUES (2); ALTER TABLE t ADD v text; INSERT INTO t VALUES (3, 'new')")
    stack.emulator.inject("tables.patch", STORE_AND_HANG)
    crash_sidecar(stack)
    until(lambda: "v" in [field["name"] for field in stack.bq.table("t")["schema"]["fields"]], "the column")
    crash_sidecar(stack)
    assert_once(stack, 3)
    assert [row["v"] for row in stack.history("t")] == [None, None, "new"]


def test_a_crash_at_a_generation_switch_keeps_each_change_in_its_generation(stack):
    with unacknowledged(stack):
        insert(stack, 2)
    # If the table heard of the call from the decoder, it would first wait for the held append.
    decoder = freeze_asleep(stack, "bq_cdc decoder")
    stack.emulator.inject("tables.patch", STORE_AND_HANG)
    stack.sql("SELECT bq_cdc.resync('t')")
    wait_for_fault(stack)
    insert(stack, 3)
    crash_sidecar(stack)
    processes.send(decoder, signal.SIGCONT)
    assert_in_step(stack, "t")
    changed = [row for row in stack.history("t") if not is_copied(row)]
    assert [(generation(row), row["id"]) for row in changed] == [(0, 1), (0, 2), (1, 3)]


@pytest.mark.parametrize("call", ["tables.insert", "append", "tables.patch", "tables.delete"])
def test_a_crash_at_any_step_of_a_truncate_leaves_a_mirror_right(make_stack, call):
    stack = make_stack(sidecar_args=PATIENT)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t")
    stack.emulator.inject(call, STORE_AND_HANG)
    stack.sql("INSERT INTO t VALUES (2); TRUNCATE t; INSERT INTO t VALUES (3)")
    wait_for_fault(stack)
    crash_sidecar(stack)
    assert_in_step(stack, "t")
    physical = stack.table("t")["bq_table"]
    assert stack.bq.tables() == ["t", physical]
    assert physical in stack.bq.table("t")["view"]["query"]


def test_a_clean_stop_goes_on_with_the_same_stream(stack):
    before = stack.emulator.stats()["streams_created"]
    assert stack.sidecar.stop() == 0
    insert(stack, 2)
    stack.sidecar.start()
    assert_once(stack, 2)
    stats = stack.emulator.stats()
    assert (stats["streams_created"], stats["streams_finalized"]) == (before, 0)

    with unacknowledged(stack):
        insert(stack, 3)
    crash_sidecar(stack)
    assert_once(stack, 3)


def test_the_table_is_asked_when_a_stream_with_unrecorded_rows_has_expired(stack):
    with unacknowledged(stack):
        insert(stack, 2, 3)
    stack.sidecar.kill()
    stack.emulator.advance(FOUR_DAYS)
    insert(stack, 4)
    stack.sidecar.start()
    assert_once(stack, 4)
    assert events(stack, "stream_recovered")[-1].startswith("Asked the table")


def test_a_stream_that_expires_while_idle_is_replaced(stack):
    stack.emulator.advance(FOUR_DAYS)
    insert(stack, 2)
    assert_once(stack, 2)


def test_a_stream_that_cannot_be_counted_stops_the_table_until_it_can(stack):
    with unacknowledged(stack):
        insert(stack, 2)
    stack.sidecar.kill()
    stack.emulator.advance(FOUR_DAYS)
    stack.emulator.deny("bigquery.jobs.create")
    insert(stack, 3)
    stack.sidecar.start()
    assert "roles/bigquery.jobUser" in wait_for_state(stack, "t", "error")["hint"]
    assert appended(stack) == 2 + MARKER
    stack.emulator.deny()
    assert_once(stack, 3)


def test_a_stale_sidecar_and_its_late_append_are_shut_out(stack, resources):
    stack.emulator.inject("append", HANG)
    insert(stack, 2)
    wait_for_fault(stack)
    stack.sidecar.freeze()
    insert(stack, 3)

    successor = Sidecar(resources.directory(), stack.sidecar.env)
    resources.cleanup.callback(successor.kill)
    successor.start()
    stack.pg.configure(bq_cdc__socket=successor.socket)
    terminate(stack, worker(stack, "bq_cdc recorder"))
    assert_once(stack, 3)

    stack.emulator.clear_faults()
    stack.sidecar.thaw()
    stack.sidecar.stop()
    insert(stack, 4)
    assert_once(stack, 4)


def test_a_second_sidecar_on_the_same_socket_refuses_to_start(stack):
    second = Sidecar(stack.directory, stack.sidecar.env)
    second.launch()
    try:
        until(lambda: not second.running, "the second sidecar to give up")
    finally:
        second.kill()
    assert "another sidecar is listening there" in second.log()
    terminate(stack, worker(stack, "bq_cdc recorder"))
    insert(stack, 2)
    assert_once(stack, 2)


@pytest.mark.parametrize(
    "damage",
    ["NULL", """state || '{"format": 999}'""", """state || '{"run": 1}'"""],
    ids=["missing", "newer", "malformed"],
)
def test_state_that_cannot_be_read_stops_its_table_and_is_not_taken_for_a_fresh_start(stack, damage):
    stack.sql("CREATE TABLE other (id int PRIMARY KEY)")
    add(stack, "other")
    stack.sidecar.stop()
    stack.sql("CREATE TABLE saved AS SELECT state FROM bq_cdc.table_state WHERE table_id = 1")
    stack.sql(f"UPDATE bq_cdc.table_state SET state = {damage} WHERE table_id = 1")
    stack.sql("INSERT INTO t VALUES (2); INSERT INTO other VALUES (1)")
    stack.sidecar.start()
    wait_for_error(stack, "cannot read")
    wait_for_rows(stack, "other", 1)
    assert len(stack.bq.list_rows("t")) == 1 + MARKER

    stack.sidecar.stop()
    stack.sql("UPDATE bq_cdc.table_state SET state = (TABLE saved) WHERE table_id = 1")
    stack.sidecar.start()
    assert_once(stack, 2)


@pytest.mark.live
@pytest.mark.parametrize("role", ["origin", "replica"])
def test_offsets_and_watermarks_cannot_be_moved_back(stack, role):
    stack.sql(f"SET session_replication_role = {role}")
    for change in (
        "lanes SET next_offset = next_offset - 1",
        "lanes SET watermark = NULL",
        "lanes SET watermark = repeat('0', 16) || substr(watermark, 17)",
        "slot_state SET confirmed = confirmed - 1",
        "slot_state SET incarnation = incarnation - 1",
    ):
        with pytest.raises(psycopg.errors.CheckViolation, match="cannot move back"):
            stack.sql(f"UPDATE bq_cdc.{change}")


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_transaction_that_began_first_and_commits_after_a_crash_arrives(make_stack, mode):
    stack = make_stack()
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", mode)
    with stack.pg.connect() as slow:
        slow.execute("BEGIN; INSERT INTO t VALUES (1)")
        insert(stack, 2)
        stack.sync()
        crash_sidecar(stack)
        stack.sync()
        slow.execute("COMMIT")
    assert_in_step(stack, "t")
