"""pgbench's tables, added while it writes, end up in BigQuery cell for cell."""

import pytest
from support import add, assert_in_step, bag, is_copied
from support.faults import MARKER

from harness.wait import until

KEYS = {"pgbench_accounts": "aid", "pgbench_branches": "bid", "pgbench_tellers": "tid"}


def wait_for_more_transactions(stack):
    count = "SELECT count(*) FROM pgbench_history"
    target = stack.value(count) + 200
    until(lambda: stack.value(count) >= target, "pgbench to write")


@pytest.mark.live
@pytest.mark.parametrize(("mode", "kills"), [("current_state", 0), ("current_state", 3), ("append_only", 3)])
def test_bigquery_equals_postgres_after_pgbench(stack, mode, kills):
    stack.pg.run("pgbench", "--initialize", "--quiet")
    pgbench = stack.pg.spawn("pgbench", "--no-vacuum", "--client=4", "--rate=500", "--time=600")
    wait_for_more_transactions(stack)
    for table in KEYS:
        add(stack, table, mode, sync=False)
    add(stack, "pgbench_history", "append_only", sync=False)
    for _ in range(kills):
        wait_for_more_transactions(stack)
        stack.sidecar.kill()
        stack.sidecar.start()
    stack.sync()
    wait_for_more_transactions(stack)
    assert pgbench.poll() is None, pgbench.communicate()[0]
    pgbench.terminate()
    clients = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'"
    until(lambda: stack.value(clients) == 0, "pgbench's last commits")

    for table, key in KEYS.items():
        assert_in_step(stack, table, [key], "*, filler::text")
    history = stack.history("pgbench_history")
    assert bag(history) == bag(stack.rows("SELECT * FROM pgbench_history"))
    assert {is_copied(row) for row in history} == {True, False}
    states = "SELECT DISTINCT state, generation FROM bq_cdc.tables JOIN bq_cdc.copies USING (table_name)"
    assert stack.sql(states) == [("streaming", 0)]


def test_appends_are_pipelined(stack):
    stack.emulator.settings(round_trip_ms=200)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    add(stack, "t", "append_only")
    stack.sql("INSERT INTO t SELECT g, repeat('x', 1000) FROM generate_series(1, 10000) g")
    stack.sync()
    assert stack.emulator.stats()["peak_unanswered_requests"] > 1
    assert stack.emulator.digest(f"{stack.bq.project}.{stack.bq.dataset}.t", ["id"])[0] == 10000 + MARKER
