"""Missing set-up and unfit tables: a proper error, a hint that works, and nothing half done."""

import contextlib
import os
import re

import psycopg
import pytest
from support import add, error_of, slots, wait_for_state

from harness.installation import major
from harness.wait import until


def statement_in(hint):
    return re.search(r"(ALTER|SELECT|COMMIT|CREATE)\b.*;", hint).group()


def assert_nothing_was_started(stack):
    assert stack.sql("SELECT * FROM bq_cdc.tables") == []
    assert stack.bq.tables() == []


@pytest.mark.parametrize(
    ("settings", "sqlstate", "cause"),
    [
        ({"shared_preload_libraries": "pg_stat_statements"}, "55000", "not loaded at server start"),
        ({"wal_level": "replica"}, "55000", "wal_level = logical"),
        ({"max_replication_slots": 0}, "53400", "no replication slot is free"),
        ({"max_worker_processes": 3}, "53400", "not enough background workers"),
    ],
)
def test_the_hint_mends_a_server_that_is_not_set_up(make_stack, settings, sqlstate, cause):
    stack = make_stack(settings, destination=False)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    error = error_of(stack, "SELECT bq_cdc.add_table('t')")
    assert (error.sqlstate, cause in error.message_primary) == (sqlstate, True)
    assert_nothing_was_started(stack)

    stack.sql(statement_in(error.message_hint))
    stack.pg.restart()
    stack.sql("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])
    add(stack, "t")


def test_a_database_past_the_limit_is_refused_until_another_makes_room(make_stack):
    stack = make_stack({"max_worker_processes": 80}, extension=False)
    for number in range(64):
        stack.sql(f"CREATE DATABASE d{number} {'STRATEGY file_copy' if major() >= 15 else ''}")
        with stack.pg.connect(f"d{number}") as connection:
            connection.execute("CREATE EXTENSION bq_cdc; SELECT bq_cdc.set_destination('acme', 'unused')")
            connection.execute("SELECT bq_cdc.add_schema('public')")
    until(lambda: stack.sidecar.log().count("Postgres connected") >= 64, "every database's recorder")
    stack.sql("CREATE EXTENSION bq_cdc; CREATE TABLE t (id int PRIMARY KEY)")
    stack.sql("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])
    assert error_of(stack, "SELECT bq_cdc.add_table('t')").sqlstate == "54000"

    stack.sql("DROP DATABASE d0")

    def is_accepted():
        with contextlib.suppress(psycopg.errors.ProgramLimitExceeded):
            return stack.sql("SELECT bq_cdc.add_table('t')")

    until(is_accepted, "this database's turn")
    stack.sync(20)


def test_a_table_needs_a_destination(make_stack):
    stack = make_stack(destination=False)
    error = error_of(stack, "CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t')")
    assert error.sqlstate == "55000" and "set_destination" in error.message_hint


@pytest.mark.parametrize(
    ("definition", "sqlstate", "cause", "hint_mends"),
    [
        ("CREATE TABLE t (id int)", "55000", "no primary key", True),
        ("CREATE TABLE t (id int UNIQUE)", "55000", "no primary key", True),
        ("CREATE TABLE t (id int PRIMARY KEY DEFERRABLE)", "55000", "deferrable", True),
        ("CREATE TABLE t (id int NOT NULL UNIQUE)", "55000", "does not cover its key", True),
        (
            "CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING",
            "55000",
            "cover",
            True,
        ),
        ("CREATE UNLOGGED TABLE t (id int PRIMARY KEY)", "55000", "unlogged", True),
        ("CREATE TEMPORARY TABLE t (id int PRIMARY KEY)", "42809", "temporary", False),
        ("CREATE VIEW t AS SELECT 1 AS id", "42809", "view", False),
        ("CREATE SEQUENCE t", "42809", "not a table", False),
    ],
)
def test_a_table_that_cannot_be_a_mirror_is_refused(stack, definition, sqlstate, cause, hint_mends):
    stack.sql(definition)
    error = error_of(stack, "SELECT bq_cdc.add_table('t')")
    assert (error.sqlstate, cause in error.message_detail) == (sqlstate, True)
    assert_nothing_was_started(stack)
    assert slots(stack) == []
    if hint_mends:
        stack.sql(statement_in(error.message_hint))
        if "add_table" not in error.message_hint:
            add(stack, "t", sync=False)
        wait_for_state(stack, "t", "streaming")


def test_bad_arguments_are_named(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    add(stack, "t", sync=False)
    cases = {
        "add_table('u', 'copy')": "22023",
        "add_table(NULL)": "22023",
        "add_table('u', bq_name => 'a.b')": "22023",
        "add_table('u', bq_name => repeat('x', 901))": "22023",
        "add_table('u', bq_name => 't')": "42710",
        "add_table('pg_class')": "42809",
        "add_table('bq_cdc.lanes')": "42809",
        "remove_table('u')": "42704",
        "resync('u')": "42704",
        "pause('u')": "42704",
        "set_destination('My Project', 'd')": "22023",
        "set_destination('p', 'a.b')": "22023",
        "set_destination('p', NULL)": "22023",
        "set_destination('p', 'd', 'eu west')": "22023",
        "wait_for_sync('-1 s')": "22023",
        "wait_for_sync(NULL)": "22023",
    }
    assert {call: error_of(stack, f"SELECT bq_cdc.{call}").sqlstate for call in cases} == cases
    assert stack.sql("SELECT table_name FROM bq_cdc.tables") == [("t",)]


@pytest.mark.live
def test_names_in_bigquery_follow_the_schema_unless_given(stack):
    stack.sql("CREATE SCHEMA sales; CREATE TABLE sales.t (id int PRIMARY KEY); CREATE TABLE t (LIKE sales.t)")
    stack.sql("SELECT bq_cdc.add_table('sales.t'), bq_cdc.add_table('t', 'append_only', bq_name => 'log')")
    stack.sync()
    assert stack.sql("SELECT table_name, bq_name FROM bq_cdc.tables") == [
        ("sales.t", "sales_t"),
        ("t", "log"),
    ]
    assert {"sales_t", "log"} < set(stack.bq.tables())


@pytest.mark.live
def test_the_write_mode_cannot_change_in_place(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t")
    add(stack, "t")
    assert "already replicated" in stack.notices[-1].message_primary
    error = error_of(stack, "SELECT bq_cdc.add_table('t', 'append_only')")
    assert "cannot change the write mode" in error.message_primary

    stack.sql("SELECT bq_cdc.remove_table('t'); SELECT bq_cdc.add_table('t', 'append_only')")
    assert "other write mode" in wait_for_state(stack, "t", "error")["last_error"]
    stack.sql(statement_in(error.message_hint))
    stack.sync()
    assert [row["id"] for row in stack.history("t")] == [1]


@pytest.mark.live
def test_a_table_that_someone_else_made_is_left_alone(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    add(stack, "u")
    reference = {"projectId": stack.bq.project, "datasetId": stack.bq.dataset, "tableId": "t"}
    body = {"tableReference": reference, "schema": {"fields": [{"name": "id", "type": "INT64"}]}}
    stack.bq.request("POST", f"datasets/{stack.bq.dataset}/tables", json=body)
    add(stack, "t", "append_only", sync=False)
    assert "not made by bq_cdc" in wait_for_state(stack, "t", "error")["last_error"]
    assert len(stack.bq.table("t")["schema"]["fields"]) == 1

    stack.sql(
        "SELECT bq_cdc.remove_table('t'), bq_cdc.remove_table('u'), bq_cdc.add_table('t', bq_name => 'u')"
    )
    assert "holds another table" in wait_for_state(stack, "t", "error")["last_error"]


def test_the_dataset_is_made_in_the_named_location_and_another_is_refused(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    destination = "SELECT bq_cdc.set_destination(%s, %s, location => %s)"
    stack.sql(destination, [stack.bq.project, stack.bq.dataset, "europe-west1"])
    add(stack, "t")
    assert stack.bq.request("GET", f"datasets/{stack.bq.dataset}")["location"] == "europe-west1"
    stack.sql(destination, [stack.bq.project, stack.bq.dataset, "US"])
    assert "is in europe-west1, not in US" in wait_for_state(stack, "t", "error")["last_error"]


def test_a_new_destination_gets_a_copy_of_every_table(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t")
    stack.sql("SELECT bq_cdc.set_destination(%s, 'elsewhere')", [stack.bq.project])
    stack.sync()
    assert stack.bq.query("SELECT id FROM elsewhere.t") == [{"id": 1}]


def test_rollback_undoes_add_table_and_waiting_inside_the_transaction_is_refused(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    error = error_of(stack, "SELECT bq_cdc.add_table('t'); SELECT bq_cdc.wait_for_sync()")
    assert error.sqlstate == "25001" and "COMMIT" in error.message_hint
    assert stack.value("SELECT bq_cdc.wait_for_sync()") is True
    assert_nothing_was_started(stack)
    assert slots(stack) == []


def test_waiting_without_a_sidecar_times_out_and_says_why(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", sync=False)
    until(lambda: "cannot reach the sidecar" in (stack.status()["last_error"] or ""), "the status to say why")
    assert stack.value("SELECT bq_cdc.wait_for_sync('10 ms')") is False
    assert "public.t (pending); cannot reach the sidecar" in stack.notices[-1].message_detail
    assert (stack.status()["state"], stack.status()["sidecar"]) == ("error", "disconnected")

    stack.sidecar.start()
    stack.sync()
    assert stack.status()["sidecar"] == "connected"


def test_waiting_sees_progress_under_repeatable_read(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t')")
    assert stack.value("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT bq_cdc.wait_for_sync()")


def test_only_the_decoder_may_use_the_output_plugin(stack):
    stack.sql(
        "SELECT set_config(name, 'bq_cdc', false) FROM pg_settings WHERE name = 'output_plugin_libraries'"
    )
    error = error_of(stack, "SELECT pg_create_logical_replication_slot('mine', 'bq_cdc')")
    assert error.sqlstate == "0A000"
    assert slots(stack) == []


def test_monitors_read_the_views_and_others_nothing(stack):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE ROLE watcher IN ROLE pg_monitor; CREATE ROLE plain"
    )
    add(stack, "t")
    for view in ["status", "tables", "columns", "events"]:
        assert stack.sql(f"SET LOCAL ROLE watcher; SELECT * FROM bq_cdc.{view}")
    for role, statement in [("watcher", "SELECT bq_cdc.remove_table('t')"), ("plain", "TABLE bq_cdc.status")]:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            stack.sql(f"SET LOCAL ROLE {role}; {statement}")


@pytest.mark.skipif(os.geteuid() != 0, reason="the server and the sidecar must run as different users")
def test_the_sidecar_refuses_a_server_of_another_user(make_stack):
    stack = make_stack(sidecar_args=["--postgres-user", "4242"])
    until(lambda: "refused a connection from user" in stack.sidecar.log(), "the refusal")
    assert stack.status()["sidecar"] == "disconnected"
