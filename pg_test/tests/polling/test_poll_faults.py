"""Sources without WAL, when the source, BigQuery or a process fails."""

import pytest
from support import assert_in_step, events, wait_for_fault, workers
from support.choosing import said
from support.faults import HANG, PATIENT, emulator, unacknowledged
from support.polled import add, alter, create, failure, values

from harness.wait import until

# Several frames, so that some are on their way while the source is still being read.
WIDE = "SELECT g AS id, repeat('x', 4000) AS v FROM generate_series(1, {rows}) g"


def test_a_failed_read_leaves_the_old_table_and_quotes_no_row(stack):
    stack.sql(f"CREATE TABLE base AS {WIDE.format(rows=600)}; ALTER TABLE base ADD n text DEFAULT '1'")
    stack.sql("CREATE VIEW seen AS SELECT id, v, n::int FROM base")
    add(stack, "seen", "full")
    stack.sql("UPDATE base SET n = '2'; INSERT INTO base VALUES (601, '', 'top secret')")
    row = failure(stack, "seen", "invalid_text_representation")
    assert "SELECT count(t.*) FROM public.seen t" in row["hint"]
    summary = "SELECT COUNT(*) AS count, MAX(n) AS n FROM seen"
    assert stack.bq.query(summary) == [{"count": 600, "n": 1}]
    told = [*stack.logs().values(), str(row), str(stack.sql("TABLE bq_cdc.events"))]
    assert not any("top secret" in text for text in told)

    stack.sql("DELETE FROM base WHERE id > 599")
    stack.sync()
    assert stack.bq.query(summary) == [{"count": 599, "n": 2}]
    assert (stack.table("seen")["last_error"], len(stack.bq.tables())) == (None, 2)


def test_the_source_is_read_with_the_rights_of_the_role_that_added_it(stack):
    create(stack)
    stack.sql("""
        CREATE ROLE analyst; SELECT bq_cdc.grant_admin('analyst');
        GRANT CREATE ON SCHEMA public TO analyst; GRANT SELECT ON t TO analyst; SET ROLE analyst;
        CREATE TABLE notes (id int);
        CREATE FUNCTION who() RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN current_user; END';
        CREATE VIEW mine AS SELECT 1 AS id, who() AS v
    """)
    add(stack, "t", sync=False)
    add(stack, "mine", "full", sync=False)
    stack.sql("RESET ROLE")
    assert values(stack, "mine") == {1: "analyst"}

    redefine = (
        "CREATE OR REPLACE FUNCTION who() RETURNS text LANGUAGE plpgsql AS $$BEGIN {}; RETURN 'x'; END$$"
    )
    stack.sql(redefine.format("INSERT INTO public.notes VALUES (1)"))
    failure(stack, "mine", "read_only_sql_transaction")
    stack.sql(redefine.format("SET ROLE postgres"))
    failure(stack, "mine", "insufficient_privilege")
    stack.sql("SELECT bq_cdc.remove_table('mine')")

    stack.sql("REVOKE SELECT ON t FROM analyst; INSERT INTO t VALUES (4, 'not for the analyst')")
    failure(stack, "t", "analyst")
    stack.sql("GRANT SELECT ON t TO analyst; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    failure(stack, "t", "security")
    assert len(stack.physical("t")) == 3
    stack.sql("ALTER TABLE t DISABLE ROW LEVEL SECURITY")
    assert_in_step(stack, "t")

    stack.sql("ALTER TABLE t RENAME updated_at TO old; ALTER TABLE t ADD changed_at timestamptz, DROP old")
    failure(stack, "t", "cursor column was dropped")
    alter(stack, "t", "cursor_column => 'changed_at'")
    assert_in_step(stack, "t")


def test_a_crash_at_any_point_repeats_the_read(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    create(stack)
    add(stack, "t", look_back="0")

    def change(value):
        stack.sql(f"UPDATE t SET v = '{value}', updated_at = clock_timestamp()")
        stack.sql("SELECT bq_cdc.wait_for_sync('0')")

    emulator(stack).inject("append", HANG)
    change("never stored")
    wait_for_fault(stack)
    stack.sidecar.kill()
    stack.sidecar.start()
    assert set(values(stack, "t").values()) == {"never stored"}

    with unacknowledged(stack):
        change("stored, but not recorded")
    stack.sidecar.kill()
    stack.pg.crash()
    stack.pg.start()
    stack.sql("UPDATE t SET v = 'after the crash', updated_at = now()")
    stack.sidecar.start()
    assert set(values(stack, "t").values()) == {"after the crash"}
    assert stack.table("t")["generation"] == 0

    alter(stack, "t", "capture => 'full'")
    stack.sync()
    with unacknowledged(stack):
        change("in a generation that never completed")
    stack.sidecar.kill()
    assert set(values(stack, "t", sync=False).values()) == {"after the crash"}
    stack.sql("DELETE FROM t WHERE id = 1")
    stack.sidecar.start()
    assert sorted(values(stack, "t")) == [2, 3]


def test_a_read_makes_way_for_a_statement_that_waits_for_its_lock(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    stack.sql("CREATE TABLE base (rows int); INSERT INTO base VALUES (10000)")
    stack.sql(f"CREATE VIEW seen AS SELECT wide.* FROM base, LATERAL ({WIDE.format(rows='rows')}) wide")
    emulator(stack).inject("append", HANG, times=None)
    add(stack, "seen", "full", sync=False)
    wait_for_fault(stack)
    locks = "SELECT count(*) FROM pg_locks WHERE relation = 'base'::regclass"
    assert stack.value(locks) == 1
    stack.sql("SET LOCAL lock_timeout = '30 s'; ALTER TABLE base ADD n int; UPDATE base SET rows = 2")
    assert len(events(stack, "made_way")) == 1

    with stack.pg.connect() as holder:
        holder.execute("BEGIN; LOCK base")
        emulator(stack).clear_faults()
        stack.sidecar.kill()
        stack.sidecar.start()
        failure(stack, "seen", "it is locked")
    assert sorted(values(stack, "seen")) == [1, 2]


def test_a_source_that_hangs_is_given_up_and_delays_no_other(make_stack):
    stack = make_stack({"bq_cdc.max_copy_stall": "3s", "bq_cdc.max_copiers": 1})
    create(stack)
    stack.sql("CREATE VIEW slow AS SELECT 1 AS id, pg_sleep(600)::text AS v")
    add(stack, "slow", "full", sync=False)
    add(stack, "t", sync=False)
    failure(stack, "slow", "it gave no rows for 3 s")
    until(lambda: stack.table("t")["state"] == "streaming", "the other table's turn")
    assert "slow" not in stack.bq.tables()
    stack.sql("SELECT bq_cdc.remove_table('slow')")
    until(lambda: workers(stack, "copier") == [], "the copier to be ended")


@pytest.mark.parametrize(("is_read", "words"), [(True, "since its last read"), (False, "before a read")])
def test_a_removal_reads_no_more_and_records_a_gap(stack, is_read, words):
    create(stack)
    if not is_read:
        emulator(stack).inject("append", HANG, times=None)
    add(stack, "t", sync=is_read)
    assert words in said(stack, "SELECT bq_cdc.remove_table('t')")
    assert [words in gap for gap in events(stack, "gap")] == [True]


def test_reads_that_hang_in_every_copier_do_not_hold_a_quick_one_up(make_stack):
    stack = make_stack({"bq_cdc.max_copiers": 1}, sidecar_args=[*PATIENT, "--memory-mb", "8"])
    create(stack, "quiet")
    add(stack, "quiet", every="1 s")
    stack.sql(f"CREATE VIEW stuck AS {WIDE.format(rows=20_000)}")
    emulator(stack).inject("append", HANG, table="stuck", times=None)
    add(stack, "stuck", "full", sync=False)
    wait_for_fault(stack)
    stack.sql("INSERT INTO quiet VALUES (4, 'new')")
    until(lambda: 4 in values(stack, "quiet", sync=False), "the quick table's next read")


def test_tables_whose_reads_count_as_quick_do_not_starve_a_new_one(make_stack):
    stack = make_stack({"bq_cdc.max_copiers": 1})
    views = ["first", "second", "third"]
    for view in views:
        stack.sql(f"CREATE VIEW {view} AS SELECT 1 AS id FROM pg_sleep(2.5)")
        add(stack, view, "full", sync=False, every="1 s")
    until(lambda: all(stack.table(view)["generation"] for view in views), "each to be read twice")
    create(stack, "fresh")
    add(stack, "fresh", sync=False)
    until(lambda: stack.table("fresh")["state"] == "streaming", "the new table's first read")


def test_a_late_write_of_a_removed_table_does_not_stop_its_successor(stack):
    create(stack)
    add(stack, "t")
    before = stack.bq.table("t")["etag"]
    # The view stays at generation 0, while a patch that would move it to 2 is on its way.
    emulator(stack).inject("tables.patch", {"kind": "error", "http": 400, "reason": "invalid"})
    emulator(stack).inject("tables.patch", HANG)
    stack.sql("SELECT bq_cdc.resync('t')")
    until(lambda: emulator(stack).faults()[0]["fired"], "the first patch")
    stack.sql("SELECT bq_cdc.resync('t')")
    wait_for_fault(stack)
    emulator(stack).settings(denied_after_create_ms=600_000)
    stack.sql("SELECT bq_cdc.remove_table('t'); UPDATE t SET v = 'new'")
    add(stack, "t", sync=False)
    until(lambda: stack.table("t")["generation"] is not None, "the successor to begin")
    emulator(stack).clear_faults()
    until(lambda: stack.bq.table("t")["etag"] != before, "the view to change")
    emulator(stack).settings(denied_after_create_ms=0)
    assert values(stack, "t") == dict.fromkeys([1, 2, 3], "new")
