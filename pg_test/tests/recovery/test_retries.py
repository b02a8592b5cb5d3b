"""Faults of BigQuery heal by themselves, and say what they are meanwhile."""

import json
from pathlib import Path

import pytest
from support import add, assert_in_step, assert_once, events
from support.faults import HANG, OUTAGE, STORE_AND_HANG, wait_for_error

from harness.stack import MODES
from harness.wait import until


def start(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", "append_only")
    return stack


@pytest.mark.parametrize("kind", ["error", "lose_ack", "in_band"])
def test_an_append_in_doubt_ends_up_stored_once_whether_or_not_it_had_arrived(stack, kind):
    start(stack)
    codes = ["CANCELLED", "UNKNOWN", "DEADLINE_EXCEEDED", "UNAVAILABLE", "INTERNAL", "ABORTED"]
    for id, code in enumerate(codes, 1):
        stack.emulator.inject("append", {"kind": kind, "code": code})
        stack.sql("INSERT INTO t VALUES (%s)", [id])
        assert_once(stack, id)
    assert [fault["fired"] for fault in stack.emulator.faults()] == [1] * len(codes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["lose_ack", "in_band"])
def test_a_failure_among_pipelined_appends_loses_none_of_them(stack, mode, kind):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    add(stack, "t", mode)
    stack.emulator.settings(round_trip_ms=200)
    stack.emulator.inject("append", {"kind": kind}, skip=1)
    stack.sql("INSERT INTO t SELECT g, repeat('x', 1500) FROM generate_series(1, 4000) g")
    stack.sql("DELETE FROM t WHERE id % 2 = 0")
    assert_in_step(stack, "t")
    assert stack.emulator.faults()[0]["fired"] == 1
    assert stack.emulator.stats()["peak_unanswered_requests"] > 1


@pytest.mark.parametrize("effect", [HANG, STORE_AND_HANG], ids=["lost", "stored"])
def test_a_hung_append_times_out_and_is_sent_again(make_stack, effect):
    stack = start(make_stack(sidecar_args=["--request-timeout", "0.5"]))
    stack.emulator.inject("append", effect)
    stack.sql("INSERT INTO t VALUES (1)")
    assert_once(stack, 1)
    assert stack.emulator.faults()[0]["fired"] == 1
    stack.emulator.clear_faults()
    stack.sql("INSERT INTO t VALUES (2)")
    assert_once(stack, 2)


@pytest.mark.parametrize(
    ("call", "effect", "cause", "advice"),
    [
        ("append", OUTAGE, "down for the test", "keeps trying"),
        ("append", STORE_AND_HANG, "no answer within", "keeps trying"),
        (
            "create_stream",
            {"kind": "error", "code": "RESOURCE_EXHAUSTED", "message": "Quota exceeded"},
            "Quota exceeded",
            "quota",
        ),
    ],
    ids=["outage", "silence", "quota"],
)
def test_a_lasting_fault_shows_its_cause_and_heals_by_itself(make_stack, call, effect, cause, advice):
    stack = start(make_stack(sidecar_args=["--request-timeout", "1"]))
    # The stream that the marker went by would serve for the first change.
    stack.sidecar.stop()
    stack.emulator.inject(call, effect, times=None)
    stack.sidecar.start()
    stack.sql("INSERT INTO t VALUES (1)")
    status = wait_for_error(stack, cause)
    assert status["state"] == "error" and advice in status["hint"]
    assert status["lag_bytes"] > 0
    stack.sql("INSERT INTO t VALUES (2)")

    stack.emulator.clear_faults()
    assert_once(stack, 2)
    assert (stack.status()["state"], stack.status()["last_error"]) == ("streaming", None)
    assert any(cause in said for said in events(stack, "error")) and events(stack, "recovered")


def test_retries_back_off(stack):
    start(stack)
    stack.emulator.inject("append", OUTAGE, times=None)
    stack.sql("INSERT INTO t VALUES (1)")
    wait_for_error(stack, "down for the test")
    # The error shows after two seconds, in which a tight loop would have made thousands of calls.
    assert 1 < stack.emulator.faults()[0]["fired"] < 40


def test_refused_tokens_show_their_cause_without_a_secret_and_heal(make_stack):
    stack = make_stack(start_sidecar=False)
    file = Path(stack.destination.credentials_file)
    secrets = dict.fromkeys(["client_secret", "refresh_token"], "never-to-be-shown")
    file.write_text(json.dumps(json.loads(file.read_text()) | secrets))
    stack.sidecar.start()
    stack.emulator.settings(require_token=True)
    start(stack)
    stack.emulator.inject("token", {"kind": "error", "http": 400, "reason": "invalid_grant"}, times=None)
    stack.emulator.advance(7200)
    stack.sql("INSERT INTO t VALUES (1)")
    until(lambda: "credentials" in (stack.status()["hint"] or ""), "the status to blame the credentials")
    shown = repr([stack.status(), stack.sql("TABLE bq_cdc.events")]) + stack.sidecar.log() + stack.pg.log()
    assert "never-to-be-shown" not in shown

    stack.emulator.clear_faults()
    until(lambda: stack.status()["state"] == "streaming", "the table to recover")
    stack.sync()
    stack.emulator.settings(require_token=False)
    assert_once(stack, 1)


@pytest.mark.parametrize("mode", MODES)
def test_lost_answers_to_every_kind_of_set_up_call_do_no_harm(stack, mode):
    calls = ["datasets.insert", "tables.insert", "append"] + ["create_stream"] * (mode == "append_only")
    for call in calls:
        stack.emulator.inject(call, {"kind": "lose_ack"})
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t", mode)
    assert_in_step(stack, "t")
    assert [fault["fired"] for fault in stack.emulator.faults()] == [1] * len(calls)
    assert stack.table("t")["generation"] == 0


@pytest.mark.parametrize("mode", MODES)
def test_a_new_table_and_a_new_column_that_bigquery_is_slow_to_accept_are_waited_for(stack, mode):
    stack.emulator.settings(denied_after_create_ms=300_000, schema_lag_ms=300_000)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t", mode, sync=False)
    until(lambda: stack.table("t")["last_error"], "the new table to be denied")
    stack.emulator.advance(301)
    stack.sync()
    stack.sql("ALTER TABLE t ADD v int; INSERT INTO t VALUES (2, 2)")
    until(lambda: events(stack, "waiting"), "the new column to be refused")
    stack.emulator.advance(301)
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0
