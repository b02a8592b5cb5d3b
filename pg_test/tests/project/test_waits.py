"""Where the real service takes its time, or its timing is unknown."""

import psycopg
import pytest
from support import add, assert_in_step, assert_once, events, wait_for_fault
from support.faults import HANG, PATIENT
from support.project import physical

from harness.wait import until

TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"


def test_verify_gives_its_job_the_callers_timeout_and_cancels_it_with_the_call(stack):
    stack.sql(TABLE)
    add(stack, "t")
    query = b"SELECT matches FROM bq_cdc.verify('t', timeout => '1 hour')"

    def running():
        return [job for job in stack.emulator.jobs() if job["end"] is None]

    with stack.pg.connect() as connection:
        stack.emulator.inject("job", HANG)
        connection.pgconn.send_query(query)
        (job,) = until(running, "the job")
        stack.emulator.advance(1800)
        assert running() == [job]
        connection.cancel()
        assert connection.pgconn.get_result().error_field(psycopg.pq.DiagnosticField.SQLSTATE) == b"57014"
        assert connection.pgconn.get_result() is None
    until(lambda: not running(), "the job to be cancelled")
    assert [job["cancel_requested"] for job in stack.emulator.jobs()].count(True) == 1


@pytest.mark.parametrize("applies", [False, True])
def test_max_staleness_serves_no_baseline_from_the_middle_of_a_copy(make_stack, applies):
    stack = make_stack(sidecar_args=PATIENT)
    stack.emulator.settings(applies_without_staleness=applies)
    stack.sql(TABLE)
    stack.emulator.inject("append", HANG)
    stack.sql("SELECT bq_cdc.add_table('t', max_staleness => '3 s')")
    wait_for_fault(stack)
    stack.emulator.freeze(f"{stack.bq.project}.{stack.bq.dataset}.{physical(stack, 't')}")
    stack.emulator.clear_faults()
    stack.sync()

    def is_set():
        return any("max_staleness" in job["sql"] and "ALTER" in job["sql"] for job in stack.emulator.jobs())

    until(is_set, "the option")
    assert [row["id"] for row in stack.mirror("t")] == [1]


def test_a_history_finalizes_a_stream_that_has_been_idle(make_stack):
    stack = make_stack(sidecar_args=["--max-stream-idle", "1"])
    stack.sql(TABLE)
    add(stack, "t", "append_only")
    for last in (2, 3):
        stack.sql(f"INSERT INTO t VALUES ({last})")
        assert_once(stack, last)
        until(
            lambda: (stats := stack.emulator.stats())["streams_finalized"] == stats["streams_created"],
            "every stream to be finalized",
        )
    stack.sidecar.kill()
    stack.emulator.advance(4 * 86_400)
    stack.sql("INSERT INTO t VALUES (4)")
    stack.sidecar.start()
    assert_once(stack, 4)
    assert stack.emulator.jobs() == [], "no recovery had to ask the table"


def test_a_shared_connection_has_time_for_its_first_answer(stack):
    stack.emulator.settings(first_answer_ms=3000)
    tables = [f"t{number}" for number in range(40)]
    for table in tables:
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY); SELECT bq_cdc.add_table('{table}')")
    stack.sync()
    stack.sql("".join(f"INSERT INTO {table} VALUES (1);" for table in tables))
    assert_in_step(stack, tables[-1])
    stats = stack.emulator.stats()
    assert stats["multiplexed_connections"] and stats["calls"]["append"] == len(tables)
    assert events(stack, "error") == []
