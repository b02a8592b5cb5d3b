"""`_bq_cdc_sync` says how fresh each table is, and is never ahead of the truth."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support import add, add_pair, error_of, on_pair, polled, wait_for_fault
from support.analytics import FRESH, freshness, now, synced
from support.faults import DENIED, HANG, PATIENT
from support.manual import SHOP, skipped_examples
from support.project import wait_for_problem

from harness.administrator import Administrator
from harness.bigquery import literal
from harness.stack import MODES
from harness.wait import until

ROWS = "CREATE TABLE {t} (id int PRIMARY KEY, v int); INSERT INTO {t} VALUES (1, 0)"


@pytest.fixture
def stack(make_stack):
    return make_stack(sidecar_args=[*FRESH, *PATIENT], settings={"autovacuum": "off"})


def test_idle_tables_stay_fresh_for_one_row_a_tick_and_no_wal(stack):
    Administrator(stack).create_dataset(defaultTableExpirationMs=86_400_000, defaultCollation="und:ci")
    add_pair(stack, ROWS)
    synced(stack, "mirror", synced(stack, "history") + timedelta(seconds=2))
    assert {name: state for name, (state, _) in freshness(stack).items()} == dict.fromkeys(
        ["mirror", "history"], "streaming"
    )
    assert not any("expirationTime" in stack.bq.table(name) for name in ["_bq_cdc_sync", "_bq_cdc_sync_rows"])

    def written():
        rows = stack.emulator.stats()["tables"][f"{stack.bq.project}.{stack.bq.dataset}._bq_cdc_sync_rows"][
            "rows"
        ]
        return rows, stack.value("SELECT pg_snapshot_xmax(pg_current_snapshot())")

    def one_tick():
        before = written()
        synced(stack, "mirror", freshness(stack)["mirror"][1] + timedelta(microseconds=1))
        return written() == (before[0] + 1, before[1])

    until(one_tick, "a tick that takes one row and no transaction")
    stack.sidecar.stop()
    shown = dict(stack.sql("SELECT table_name, synced_through FROM bq_cdc.deliveries"))
    assert all(
        timedelta(0) <= time - shown[name] < timedelta(seconds=2)
        for name, (_, time) in freshness(stack).items()
    )


@pytest.mark.parametrize("mode", MODES)
def test_the_time_stands_still_before_a_commit_that_bigquery_lacks(stack, mode):
    for table in ["t", "other"]:
        stack.sql(ROWS.replace("{t}", table))
        add(stack, table, mode)
    first = synced(stack)
    stack.emulator.inject("append", HANG, table=f"{stack.bq.dataset}.t")
    stack.sql("INSERT INTO t VALUES (2, 0)")
    committed = now(stack)
    wait_for_fault(stack)
    synced(stack, "other", committed + timedelta(seconds=2))
    assert first <= (held := freshness(stack)["t"][1]) < committed
    stack.sql("SELECT bq_cdc.pause('t')")
    stack.sidecar.kill()
    stack.pg.crash()
    stack.pg.start()
    stack.sidecar.start()
    synced(stack, "other")
    assert freshness(stack)["t"] == ("paused", held)
    stack.emulator.clear_faults()
    stack.sql("SELECT bq_cdc.resume('t')")
    synced(stack)
    assert len(stack.physical("t")) == 2


def test_a_table_has_no_time_without_a_copy_and_no_row_without_data(stack):
    stack.emulator.inject("append", HANG, table=f"{stack.bq.dataset}.t")
    stack.sql(ROWS.replace("{t}", "t"))
    add(stack, "t", "append_only", sync=False)
    until(lambda: freshness(stack).get("t") == ("copying", None), "a row without a time")
    stack.emulator.clear_faults()
    reached = synced(stack)
    stack.sql("SELECT bq_cdc.remove_table('t')")
    until(lambda: freshness(stack)["t"][0] == "removed", "the removal")
    assert reached <= freshness(stack)["t"][1]
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    until(lambda: freshness(stack) == {}, "the row to go")
    add(stack, "t")
    assert synced(stack) <= freshness(stack)["t"][1]


def test_max_staleness_and_polling_hold_the_time_back(stack):
    on_pair(stack, ROWS + "; ALTER TABLE {t} ADD updated_at timestamptz DEFAULT now()")
    stack.sql("SELECT bq_cdc.add_table('mirror', max_staleness => '3 s')")
    polled.add(stack, "history")
    read = synced(stack, "history", now(stack) - timedelta(minutes=1))
    synced(stack, "mirror")
    before = now(stack)
    stack.sql("UPDATE mirror SET v = 1; DELETE FROM history")
    stack.sync()
    synced(stack, "mirror")
    assert now(stack) - before >= timedelta(seconds=3)
    assert freshness(stack)["history"][1] == read, "no cursor finds a delete"


def test_a_failure_to_write_it_is_a_problem_and_holds_no_table_up(stack):
    stack.sql(ROWS.replace("{t}", "t"))
    add(stack, "t")
    synced(stack)
    stack.emulator.inject("append", DENIED, table="_bq_cdc_sync", times=None)
    assert "denied for the test" in wait_for_problem(stack, "synced_through stands still")["problem"]
    stack.sql("INSERT INTO t VALUES (2, 0)")
    stack.sync()
    stack.bq.delete("_bq_cdc_sync_rows")
    stack.emulator.clear_faults()
    assert synced(stack) <= freshness(stack)["t"][1]
    until(lambda: not stack.sql("TABLE bq_cdc.problems"), "the problem to end")


def test_the_manuals_query_across_tables_runs(stack):
    stack.sql(SHOP)
    for table in ["orders", "customers"]:
        add(stack, table, "append_only")
    for table in ["orders", "customers"]:
        synced(stack, table)
    # The emulator runs no scripts, so the variable is put in by hand.
    (example,) = skipped_examples("querying.md")
    declaration, query = example.replace("replica.", "").strip().split(";\n")
    (row,) = stack.bq.query(declaration.replace("DECLARE t DEFAULT", "SELECT") + " AS t")
    assert len(stack.bq.query(query.replace("(t)", f"({literal(row['t'])})"))) == 2


def test_histories_at_their_lowest_time_show_whole_transactions_while_one_hangs(stack):
    for table in ["savings", "checking"]:
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v int); INSERT INTO {table} VALUES (1, 100)")
        add(stack, table, "append_only")
    at = "(SELECT MIN(synced_through) FROM _bq_cdc_sync)"

    def transfer_and_look(moving):
        stack.sql("UPDATE savings SET v = v - 7; UPDATE checking SET v = v + 7")
        for table in moving:
            synced(stack, table)
        time = literal(stack.bq.query(f"SELECT {at} AS time")[0]["time"])
        (row,) = stack.bq.query(
            f"SELECT s.v AS s, c.v AS c FROM savings_as_of({time}) s, checking_as_of({time}) c"
        )
        return row["s"], row["c"]

    assert transfer_and_look(["savings", "checking"]) == (93, 107)
    stack.emulator.inject("append", HANG, table=f"{stack.bq.dataset}.savings")
    assert [transfer_and_look(["checking"]) for _ in range(2)] == [(93, 107)] * 2
    assert stack.bq.query("SELECT v FROM checking_current") == [{"v": 121}]
    stack.emulator.clear_faults()
    assert transfer_and_look(["savings", "checking"]) == (72, 128)


def test_a_monitoring_role_waits_for_the_tables_that_it_names(stack):
    add_pair(stack, ROWS)
    stack.sql("CREATE ROLE scheduler IN ROLE pg_monitor; CREATE TABLE other (id int)")
    stack.emulator.inject("append", HANG, table=f"{stack.bq.dataset}.history")
    on_pair(stack, "INSERT INTO {t} VALUES (2, 0)")
    stack.sql("SET ROLE scheduler")
    assert stack.value("SELECT bq_cdc.wait_for_sync(tables => '{mirror}')")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.3 s', '{mirror, history}')")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.3 s')")
    assert (
        "not replicated"
        in error_of(stack, "SELECT bq_cdc.wait_for_sync(tables => '{other}')").message_primary
    )
    for tables in ["{}", "{mirror, NULL}"]:
        assert error_of(stack, "SELECT bq_cdc.wait_for_sync(tables => %s)", [tables]).sqlstate == "22023"
    stack.sql("RESET ROLE")
    assert len(stack.physical("mirror")) == 2
    stack.sql("ALTER TABLE mirror RENAME TO old; CREATE TABLE mirror (LIKE old INCLUDING ALL)")
    assert stack.value("SELECT bq_cdc.wait_for_sync(tables => '{mirror}')")
    assert stack.mirror("mirror") == []


@pytest.mark.parametrize(
    "end",
    [
        "SELECT bq_cdc.remove_table('t')",
        "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL)",
    ],
)
def test_a_wait_by_name_goes_on_when_its_table_leaves(stack, end):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", "append_only")
    stack.emulator.inject("append", HANG, table=f"{stack.bq.dataset}.t", times=None)
    stack.sql("INSERT INTO t VALUES (1)")
    wait_for_fault(stack)
    with stack.pg.connect() as waiter, ThreadPoolExecutor() as pool:
        call = "SELECT bq_cdc.wait_for_sync('4 s', '{t}')"
        answer = pool.submit(lambda: waiter.execute(call).fetchone())
        waits = "SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE query = %s"
        until(lambda: stack.value(waits, [call]), "the wait to begin")
        stack.sql(end)
        assert answer.result() == (False,)
    stack.emulator.clear_faults()


def test_the_time_never_passes_a_swap_that_cannot_be_followed(stack):
    names, swapped = [f"t{number}" for number in range(6)], {}
    for name in names:
        stack.sql(f"CREATE TABLE {name} (id int PRIMARY KEY)")
        add(stack, name, sync=False)
    for name in names:
        synced(stack, name)
        stack.sql(f"ALTER TABLE {name} RENAME TO old_{name}; CREATE TABLE {name} (id int)")
        swapped[name] = now(stack)
    until(lambda: all(state != "streaming" for state, _ in freshness(stack).values()), "all to stop")
    assert [name for name, (_, time) in freshness(stack).items() if time > swapped[name]] == []


def test_a_polled_tables_time_is_that_of_the_read_that_compared(stack):
    polled.create(stack, rows=5)
    polled.add(stack, "t", look_back="0 s")
    stack.sql("INSERT INTO t VALUES (9, 'x', '2024-06-01')")
    stack.sync()
    stack.sync()
    # No cursor finds these. The read after the reconciliation sends the first.
    stack.sql("UPDATE t SET v = 'missed' WHERE id = 1; DELETE FROM t WHERE id = 2")
    missed = now(stack)
    stack.emulator.inject("append", HANG, table=f"{stack.bq.dataset}.t")
    polled.alter(stack, "t", "reconcile_every => '5 s'")
    wait_for_fault(stack)
    stack.sql("DELETE FROM t WHERE id = 3")
    deleted = now(stack)
    stack.emulator.clear_faults()
    time = synced(stack, "t", missed)
    assert time < deleted or stack.bq.query("SELECT id FROM t WHERE id = 3") == []


@pytest.mark.parametrize("force", [False, True])
def test_the_last_table_shows_as_removed(make_stack, force):
    stack = make_stack(sidecar_args=["--sync-every", "3600"])
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    until(lambda: freshness(stack), "its row")
    stack.sql("SELECT bq_cdc.remove_table('t', force => %s)", [force])
    until(lambda: freshness(stack)["t"][0] == "removed", "it to be removed")


def test_no_table_takes_the_views_name_by_default(stack):
    stack.sql("CREATE TABLE _bq_cdc_sync_rows (id int PRIMARY KEY)")
    assert "bq_name" in error_of(stack, "SELECT bq_cdc.add_table('_bq_cdc_sync_rows')").message_hint
