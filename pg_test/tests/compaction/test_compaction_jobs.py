"""Compaction's jobs through crashes, failures, other servers and each other's company."""

import re
from contextlib import contextmanager
from itertools import pairwise

import psycopg
import pytest
from support import bag, events, wait_for_fault, wait_for_state
from support.compaction import (
    add_history,
    all_jobs,
    assert_compacts,
    base,
    compact,
    history,
    is_equal,
    jobs,
    numbers,
    running,
    shown,
)
from support.faults import HANG, PATIENT, STORE_AND_HANG, switch_to, wait_for_error, wait_for_rows

from harness.wait import until

INVALID = {"kind": "error", "http": 400, "reason": "resourcesExceeded", "message": "failed for the test"}


@contextmanager
def calling(stack, arguments="'t'"):
    """A call that waits while the block runs, and is then cancelled as psql would."""
    with stack.pg.connect() as connection:
        connection.pgconn.send_query(f"SELECT * FROM bq_cdc.compact({arguments})".encode())
        yield
        connection.cancel()
        assert connection.pgconn.get_result().error_field(psycopg.pq.DiagnosticField.SQLSTATE) == b"57014"
        assert connection.pgconn.get_result() is None


def assert_never_at_once(found):
    assert all(earlier["end"] <= later["start"] for earlier, later in pairwise(found))


def test_tables_overlap_within_the_pool_and_one_failure_touches_no_other(make_stack):
    stack = make_stack(sidecar_args=["--max-compactions", "3"])
    tables = ["e", "c", "a", "d", "b"]
    for size, table in enumerate(tables, start=5):
        history(stack, table, rows=size)
    stack.sync()
    stack.emulator.inject("job", HANG, times=None)
    with calling(stack, ""):
        until(lambda: sum(len(jobs(stack, table)) for table in tables) == 3, "the pool to fill")
        until(
            lambda: stack.value("SELECT count(*) FROM bq_cdc.compactions WHERE state = 'running'") == 3,
            "claims",
        )
        # A wait of hours must not stand in the way of DDL.
        stack.sql("SET LOCAL lock_timeout = '10 s'; LOCK a, b, c, d, e")
    stack.emulator.clear_faults()
    until(lambda: all(is_equal(stack, table) for table in tables), "the work to go on without its caller")
    log = [job for table in tables for job in jobs(stack, table)]
    assert max(sum(other["start"] <= job["start"] < other["end"] for other in log) for job in log) == 3

    before = bag(base(stack, "c"))
    stack.sql(
        "".join(f"UPDATE {table} SET v = v * 10; DELETE FROM {table} WHERE id = 2;" for table in tables)
    )
    stack.emulator.inject("job", INVALID, table="`c_compacted`")
    results = stack.sql("SELECT table_name, outcome FROM bq_cdc.compact()")
    assert results == [
        (f"public.{table}", "failed" if table == "c" else "compacted") for table in sorted(tables)
    ]
    assert bag(base(stack, "c")) == before
    assert shown(stack, "c")["state"] == "failed" and "failed for the test" in shown(stack, "c")["last_error"]

    results = stack.sql("SELECT table_name, outcome FROM bq_cdc.compact('e', 'c', 'e', 'a')")
    assert results == [("public.e", "unchanged"), ("public.c", "compacted"), ("public.a", "unchanged")]
    assert numbers(stack, "c") == [0, 1, 2, 3] and shown(stack, "c")["last_error"] is None
    for table in tables:
        totals = "SELECT COUNT(*) AS n, SUM(v) AS total FROM "
        assert stack.bq.query(f"{totals} {table}_compacted") == stack.rows(totals + table)


def test_a_crash_at_each_point_applies_the_changes_once(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    history(stack)
    assert_compacts(stack)
    points = [
        ("datasets.get", HANG),
        ("jobs.insert", HANG),
        ("jobs.insert", STORE_AND_HANG),
        ("job", HANG),
        ("job", STORE_AND_HANG),
        ("jobs.get", HANG),
    ]
    for turn, (call, effect) in enumerate(points):
        stack.emulator.advance(10)
        stack.sql("UPDATE t SET id = id + 10, v = v + 1")
        stack.emulator.inject(call, effect)
        with calling(stack):
            wait_for_fault(stack)
        stack.sidecar.kill()
        if turn % 2:
            stack.pg.stop("immediate")
            stack.pg.start()
        stack.sql(f"INSERT INTO t VALUES ({-turn}, 0)")
        polls = stack.emulator.stats()["calls"]["jobs.get"]
        stack.sidecar.start()
        stack.sync()
        if call == "job":
            until(lambda n=polls: stack.emulator.stats()["calls"]["jobs.get"] > n + 1, "the wait to go on")
            assert shown(stack)["state"] == "running"
        stack.emulator.clear_faults()
        assert_compacts(stack)
    log = all_jobs(stack)
    assert numbers(stack) == list(range(len(log))) and not [job for job in log if job["error"]]
    assert_never_at_once(log)


def test_a_call_outlasts_a_restart_and_a_passing_failure_gets_a_new_id(stack):
    history(stack)
    stack.emulator.inject("job", {"kind": "error", "http": 400, "reason": "jobBackendError"})
    stack.emulator.inject("jobs.insert", {"kind": "lose_ack"}, skip=1)
    assert_compacts(stack)
    assert numbers(stack) == [0, 1, 2] and stack.emulator.faults()[-1]["fired"] == 1

    stack.sql("DELETE FROM t WHERE id = 1")
    stack.emulator.inject("job", HANG)
    with stack.pg.connect() as connection:
        connection.pgconn.send_query(b"SELECT error FROM bq_cdc.compact('t')")
        running(stack)
        assert stack.sidecar.stop() == 0
        stack.sidecar.start()
        stack.emulator.clear_faults()
        result = connection.pgconn.get_result()
        assert (result.ntuples, result.get_value(0, 0), connection.pgconn.get_result()) == (1, None, None)
    assert is_equal(stack) and numbers(stack) == [0, 1, 2, 3]


def test_a_failing_schedule_shows_in_the_status_and_the_history_streams_on(stack):
    stack.emulator.deny("bigquery.jobs.create")
    history(stack, options="compact_every => '1 s'")
    until(lambda: shown(stack)["state"] == "failed", "the failure")
    wait_for_error(stack, "jobs.insert")
    assert "jobUser" in stack.value("SELECT hint FROM bq_cdc._compaction_failures")
    wait_for_state(stack, "t", "streaming")
    stack.sql("INSERT INTO t VALUES (4, 4)")
    wait_for_rows(stack, "t", 4)
    assert stack.table("t")["state"] == "streaming"

    stack.emulator.deny()
    until(lambda: is_equal(stack) and stack.status()["last_error"] is None, "the schedule to recover")
    assert len(events(stack, "compaction_failed")) == len(events(stack, "compaction_recovered")) == 1


def test_a_job_past_the_budget_is_cancelled_and_keeps_the_lease_until_it_ends(stack):
    history(stack)
    assert_compacts(stack)
    stack.sidecar.stop()
    stack.sidecar.start("--job-timeout", "1")
    before = bag(base(stack))
    stack.sql("UPDATE t SET v = 0")
    stack.emulator.inject("job", HANG)
    error = compact(stack)["error"]
    assert "did not end within 1s and was cancelled, but may still be running" in error
    (lookup,) = re.findall("run in BigQuery: (.*)", error)
    assert jobs(stack)[-1]["id"] in lookup
    ((state, result),) = [row.values() for row in stack.bq.query(lookup)]
    assert (state, result["reason"]) == ("DONE", "stopped")
    assert bag(base(stack)) == before

    stack.emulator.settings(unstoppable_jobs=True)
    stack.emulator.inject("job", HANG)
    assert "was cancelled, but" in compact(stack)["error"]
    stack.emulator.inject("jobs.cancel", INVALID, times=None)
    assert "could not be cancelled" in compact(stack)["error"]
    assert numbers(stack) == [0, 1, 2, 3]
    stack.emulator.clear_faults()
    until(lambda: shown(stack)["state"] == "current", "the job's late success to be noticed")
    assert is_equal(stack) and numbers(stack) == [0, 1, 2, 3]


def test_a_server_that_takes_over_waits_for_the_job_of_the_other_which_then_stops(stack):
    history(stack)
    assert_compacts(stack)
    original, clone = stack.pg, stack.clone()
    for turn in range(2):
        stack.sql(f"INSERT INTO t VALUES ({10 + turn}, 0)")
        assert_compacts(stack)
    stack.sql("DELETE FROM t WHERE id = 1")
    stack.emulator.inject("job", HANG)
    with calling(stack):
        held = running(stack)

    clone.start()
    switch_to(stack, clone)
    stack.sql("SELECT bq_cdc.take_over()")
    stack.sync()
    stack.emulator.inject("jobs.get", INVALID, table=held["id"][:-1] + "5", skip=1000)
    with calling(stack):
        until(lambda: stack.emulator.faults()[-1]["matched"], "the clone to find the last job")
    assert numbers(stack) == [0, 1, 2, 3, 4]
    stack.emulator.clear_faults()
    assert_compacts(stack)
    assert numbers(stack) == [0, 1, 2, 3, 4, 5]
    assert_never_at_once(jobs(stack))

    switch_to(stack, original)
    assert "another server has taken over" in compact(stack)["error"]
    switch_to(stack, clone)
    assert is_equal(stack)


def test_a_table_that_is_added_again_finds_its_place_among_the_old_jobs(stack):
    history(stack)
    assert_compacts(stack)
    # As after many jobs, the first of which BigQuery has forgotten.
    labels = {**stack.bq.table("t_compacted")["labels"], "bq_cdc_job": "32"}
    stack.bq.request("PATCH", f"datasets/{stack.bq.dataset}/tables/t_compacted", json={"labels": labels})
    for expected in [[0, 1, 32], [0, 1, 32, 33]]:
        stack.emulator.advance(10)
        stack.sql("SELECT bq_cdc.remove_table('t')")
        stack.sql("DELETE FROM t WHERE id = (SELECT min(id) FROM t)")
        add_history(stack)
        assert_compacts(stack)
        assert numbers(stack) == expected


def test_a_call_without_a_sidecar_says_so(stack):
    history(stack)
    stack.sync()
    stack.sidecar.stop()
    result = compact(stack)
    assert (
        result["outcome"] == "failed" and "sidecar" in result["error"] and "bq-cdc-sidecar" in result["hint"]
    )
    with pytest.raises(RuntimeError, match="--max-compactions"):
        stack.sidecar.start("--max-compactions", "0")
