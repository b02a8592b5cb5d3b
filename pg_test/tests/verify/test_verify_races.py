"""bq_cdc.verify beside writers, DDL, faults and the caller's own transaction."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from psycopg import errors
from psycopg.rows import dict_row
from support import PAIR, add, add_pair, on_pair, wait_for_fault, wait_for_state
from support.verifying import differences, tamper, verify, writing

from harness.stack import MODES
from harness.wait import until

TABLE = (
    "CREATE TABLE {t} (id int PRIMARY KEY, v int); INSERT INTO {t} SELECT n, 0 FROM generate_series(1, 100) n"
)
# Only the query for the checksums has this.
SUMS = "row_check"


@contextmanager
def held_verify(stack, table):
    """A check whose query waits, before it reads anything, until the faults are cleared."""
    stack.emulator.inject("jobs.query", {"kind": "hang"}, table=SUMS)
    with stack.pg.connect() as connection, ThreadPoolExecutor() as pool:
        cursor = connection.cursor(row_factory=dict_row)
        result = pool.submit(lambda: cursor.execute("SELECT * FROM bq_cdc.verify(%s)", [table]).fetchone())
        try:
            wait_for_fault(stack)
            yield result, connection
        finally:
            stack.emulator.clear_faults()


def refusal(stack, statement, error=errors.ObjectNotInPrerequisiteState):
    with pytest.raises(error) as caught:
        stack.sql(statement)
    assert caught.value.diag.message_hint
    return caught.value.diag.message_detail


def test_writers_on_hot_rows_raise_no_alarm_and_hide_no_difference(stack):
    add_pair(stack, TABLE)
    stack.sql("CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL")
    add(stack, "log", "append_only")
    changes = [
        "UPDATE {t} SET v = v + 1 WHERE id = {n}",
        "DELETE FROM {t} WHERE id = {n} + 10",
        "INSERT INTO {t} VALUES ({n} + 10, 0) ON CONFLICT DO NOTHING",
        "UPDATE {t} SET id = -id WHERE abs(id) = {n} + 20",
    ]
    statements = [change.replace("{t}", table) for table in PAIR for change in changes]
    statements += ["INSERT INTO log VALUES ({n}), ({n})", "DELETE FROM log WHERE n = {n}"]
    for table in PAIR:
        tamper(stack, table, "UPDATE {t} SET v = -1 WHERE id = 50")
    for table in [*PAIR, "log"] * 2:
        with writing(stack, statements):
            found = verify(stack, table)
        assert found["matches"] if table == "log" else differences(found) == {50: "changed"}
        assert found["source_rows"] == found["bigquery_rows"]


def test_a_row_that_changes_meanwhile_is_set_aside_only_for_a_value_that_it_had(stack):
    stack.sql(TABLE.replace("{t}", "t"))
    add(stack, "t")
    with held_verify(stack, "t") as (result, _):
        stack.sql(
            "UPDATE t SET v = 1 WHERE id <= 3; DELETE FROM t WHERE id = 4; INSERT INTO t VALUES (101), (102)"
        )
        stack.sync()
        tamper(stack, "t", "UPDATE {t} SET v = 2 WHERE id = 3")
    found = result.result()
    assert differences(found) == {3: "changed"}
    assert (found["source_rows"], found["bigquery_rows"], found["set_aside"]) == (100, 100, 5)

    with held_verify(stack, "t") as (result, _):
        stack.sql("UPDATE t SET v = 5; INSERT INTO t SELECT generate_series(1000, 2999)")
        stack.sync()
    assert (result.result()["matches"], result.result()["source_rows"]) == (True, 2101), "it started over"


def test_a_commit_that_the_snapshot_lacks_is_counted_in_a_table_without_a_key(stack):
    stack.sql(
        "CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES (1), (1)"
    )
    add(stack, "log", "append_only")
    stack.pg.configure(synchronous_standby_names="absent")
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with stack.pg.connect() as writer, stack.pg.connect() as checker, ThreadPoolExecutor() as pool:
        notices = []
        checker.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        # Its commit is in the WAL, and nobody sees it until its wait for the standby ends.
        pool.submit(writer.execute, "INSERT INTO log VALUES (1), (2)")
        pid = until(lambda: stack.value(waiting), "the commit to wait")
        result = pool.submit(
            checker.execute, "SELECT matches, source_rows, bigquery_rows FROM bq_cdc.verify('log')"
        )
        try:
            until(lambda: "waiting for BigQuery to get the latest changes" in notices, "the check to wait")
        finally:
            stack.sql("SELECT pg_cancel_backend(%s)", [pid])
        assert result.result().fetchone() == (True, 2, 2)


@pytest.mark.parametrize("mode", MODES)
def test_ddl_during_a_check_is_not_held_up_and_raises_no_alarm(stack, mode):
    stack.sql(TABLE.replace("{t}", "t"))
    add(stack, "t", mode)
    for statement, rows in [
        ("ALTER TABLE t ADD note text DEFAULT 'x', DROP v", 100),
        ("ALTER TABLE t ALTER id TYPE bigint", 100),
        ("TRUNCATE t; INSERT INTO t VALUES (1)", 1),
    ]:
        with held_verify(stack, "t") as (result, _):
            stack.sql(f"SET LOCAL lock_timeout = '10 s'; {statement}")
            stack.sync()
        assert (result.result()["matches"], result.result()["source_rows"]) == (True, rows)


def test_the_callers_transaction_neither_ages_the_check_nor_leaks_into_it(stack):
    add_pair(stack, TABLE)
    with stack.pg.connect() as old:
        old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM mirror")
        on_pair(stack, "DELETE FROM {t} WHERE id > 10")
        assert old.execute("SELECT matches, source_rows FROM bq_cdc.verify('mirror')").fetchone() == (
            True,
            10,
        )
    for statement, cause in [
        ("DELETE FROM mirror", "has written"),
        ("SELECT bq_cdc.resync('mirror')", "has changed"),
    ]:
        assert cause in refusal(
            stack, f"{statement}; SELECT bq_cdc.verify('mirror')", errors.ActiveSqlTransaction
        )

    for table in PAIR:
        tamper(stack, table, "DELETE FROM {t} WHERE id = 1")
    every = "SELECT matches FROM bq_cdc.tables, bq_cdc.verify(table_name::regclass, repair => true)"
    stack.sql(f"CREATE TABLE report AS {every}")
    assert (stack.sql("TABLE report"), stack.sql(every)) == ([(False,)] * 2, [(True,)] * 2)


def test_a_check_that_cannot_be_made_says_why_and_can_be_cancelled(stack):
    stack.sql(TABLE.replace("{t}", "t"))
    check = "SELECT bq_cdc.verify('t')"
    refusal(stack, check, errors.UndefinedObject)
    stack.emulator.inject("append", {"kind": "hang"}, times=None)
    add(stack, "t", sync=False)
    wait_for_state(stack, "t", "copying")
    assert "waiting for the table's copy" in refusal(stack, "SELECT bq_cdc.verify('t', timeout => '2 s')")
    stack.emulator.clear_faults()
    assert verify(stack, "t")["matches"]

    for call in ["verify(NULL)", "verify('t', timeout => '0')", "preview('t', 0)", "preview('t', 1001)"]:
        refusal(stack, f"SELECT bq_cdc.{call}", errors.InvalidParameterValue)
    with held_verify(stack, "t") as (result, connection):
        connection.cancel()
        with pytest.raises(errors.QueryCanceled):
            result.result()
        stack.emulator.clear_faults()
        assert connection.execute("SELECT matches FROM bq_cdc.verify('t')").fetchone() == (True,)
    with stack.pg.connect() as other:
        other.execute("BEGIN; LOCK t")
        assert "a lock on the table" in refusal(stack, "SELECT bq_cdc.verify('t', timeout => '2 s')")

    stack.sql("SELECT bq_cdc.pause()")
    assert "paused" in refusal(stack, check)
    stack.sql("SELECT bq_cdc.resume()")
    denied = {
        "kind": "error",
        "code": "PERMISSION_DENIED",
        "http": 403,
        "reason": "accessDenied",
        "message": "keep out",
    }
    for call in ["jobs.query", "append"]:
        stack.emulator.inject(call, denied, times=None)
        stack.sql("UPDATE t SET v = v + 1")
        assert "keep out" in refusal(stack, check)
        stack.emulator.clear_faults()
    stack.sidecar.stop()
    assert "sidecar" in refusal(stack, check)
