"""A table that is removed or moved still gets what was committed before, or has a recorded gap."""

import psycopg
import pytest
from support import add, assert_in_step, changes, events, slots, wait_for_fault
from support.choosing import acting_as, paste, said
from support.faults import DENIED, OUTAGE, PATIENT, SMALL_RANGES, emulator, fill, held_copy

from harness.stack import MODES
from harness.wait import until


def create(stack, mode="append_only", table="t", options=""):
    stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)")
    stack.sql(f"SELECT bq_cdc.add_table('{table}', '{mode}'{options})")
    stack.sync()


def ids(stack, name="t", dataset=None):
    rows = stack.bq.query(f"SELECT id FROM `{stack.bq.project}.{dataset or stack.bq.dataset}.{name}`")
    # A history's marker has none.
    return sorted(row["id"] for row in rows if row["id"] is not None)


def stop_writes(stack, effect=OUTAGE):
    emulator(stack).inject("append", effect, times=None)
    stack.sql("INSERT INTO t VALUES (2)")
    wait_for_fault(stack)


def problem(stack, words):
    query = "SELECT * FROM bq_cdc.problems WHERE strpos(problem, %s) > 0"
    return until(lambda: stack.rows(query, [words]), f"a problem with {words!r}")[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "removal",
    [
        "SELECT bq_cdc.remove_table('t')",
        "DROP TABLE t; SELECT bq_cdc.remove_table('t')",
        "SELECT bq_cdc.remove_table('t'); TRUNCATE t",
        """SELECT bq_cdc.apply_config('{"tables": []}')""",
    ],
)
def test_a_removed_table_gets_what_was_committed_before_and_nothing_after(stack, mode, removal):
    create(stack, mode)
    stop_writes(stack)
    stack.sql(removal)
    stack.sql("CREATE TABLE IF NOT EXISTS t (id int); INSERT INTO t VALUES (3)")
    assert stack.sql("TABLE bq_cdc.tables") == []
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.3 s')")
    assert problem(stack, "its last changes")["subject"].endswith("t")
    stack.sidecar.kill()
    stack.sidecar.start()
    emulator(stack).clear_faults()
    stack.sync()
    assert (ids(stack), events(stack, "gap")) == ([1, 2], [])
    until(lambda: not slots(stack), "the slot to be dropped")


@pytest.mark.parametrize("mode", MODES)
def test_a_table_that_was_dropped_before_its_removal_gets_its_last_changes(stack, mode):
    create(stack, mode)
    stop_writes(stack)
    stack.sql("DROP TABLE t")
    stack.sql("SELECT bq_cdc.remove_table('t')")
    problem(stack, "its last changes")
    stack.sidecar.kill()
    stack.sidecar.start()
    assert not stack.value("SELECT bq_cdc.wait_for_sync('1 s')")
    emulator(stack).clear_faults()
    stack.sync()
    assert (ids(stack), events(stack, "gap")) == ([1, 2], [])


@pytest.mark.parametrize("mode", MODES)
def test_rows_that_ddl_changes_in_the_removals_own_transaction_are_a_gap(stack, mode):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
                 CREATE TABLE part (id int PRIMARY KEY); INSERT INTO part VALUES (1)""")
    add(stack, "t", mode)
    stack.sql("ALTER TABLE t ATTACH PARTITION part DEFAULT; SELECT bq_cdc.remove_table('t')")
    stack.sync()
    assert len(events(stack, "gap")) == 1


def test_take_over_spares_the_last_changes_of_a_removed_table_and_records_those_that_it_gives_up(stack):
    create(stack)
    create(stack, table="u")
    stack.sidecar.stop()
    stack.sql("INSERT INTO t VALUES (2); INSERT INTO u VALUES (2); SELECT bq_cdc.remove_table('t')")
    stack.sql("SELECT bq_cdc.take_over(), bq_cdc.take_over('u')")
    stack.sidecar.start()
    stack.sync()
    assert ids(stack) == [1, 2]
    assert stack.sql("SELECT table_name FROM bq_cdc.events WHERE event = 'gap'") == [("u",)]


def test_a_deletion_that_cannot_succeed_can_be_given_up(stack):
    create(stack)
    emulator(stack).inject(
        "tables.list", {"kind": "error", "http": 403, "reason": "accessDenied"}, times=None
    )
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true); DROP TABLE t")
    wait_for_fault(stack)
    hint = problem(stack, "is not deleted yet")["hint"]
    stack.sql("CREATE ROLE other; SELECT bq_cdc.grant_admin('other')")
    with acting_as(stack, "other"), pytest.raises(psycopg.errors.InsufficientPrivilege):
        paste(stack, hint)
    paste(stack, hint)
    stack.sync()
    emulator(stack).clear_faults()
    assert (ids(stack), stack.sql("TABLE bq_cdc.problems")) == ([1], [])
    assert "replica.t stays there" in events(stack, "drop_given_up")[0]
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    stack.sync()
    assert stack.bq.tables() == []


def test_a_commit_between_the_call_and_its_own_commit_is_delivered(stack):
    create(stack)
    stack.sidecar.stop()
    with stack.pg.connect() as removing:
        removing.execute("BEGIN; SELECT bq_cdc.remove_table('t')")
        stack.sql("INSERT INTO t VALUES (2)")
        removing.execute("COMMIT")
    stack.sql("INSERT INTO t VALUES (3)")
    stack.sidecar.start()
    stack.sync()
    assert ids(stack) == [1, 2]


@pytest.mark.parametrize("mode", MODES)
def test_the_removals_own_transaction_is_delivered_up_to_the_call(stack, mode):
    create(stack, mode)
    create(stack, mode, "u")
    stack.sql("""INSERT INTO t VALUES (2); SELECT bq_cdc.remove_table('t'); INSERT INTO t VALUES (3);
                 INSERT INTO u VALUES (3); SELECT bq_cdc.remove_table('u'); TRUNCATE t, u""")
    stack.sync()
    assert (ids(stack), ids(stack, "u"), events(stack, "gap")) == ([1, 2], [1, 3], [])


def test_a_paused_table_is_delivered_when_it_is_removed_and_a_later_pause_holds(stack):
    create(stack)
    stack.sql("SELECT bq_cdc.pause('t')")
    stack.sql("INSERT INTO t VALUES (2)")
    stack.sql("SELECT bq_cdc.remove_table('t'), bq_cdc.pause()")
    assert "resume()" in problem(stack, "since it is paused")["hint"]
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')") and ids(stack) == [1]
    stack.sql("SELECT bq_cdc.resume()")
    stack.sync()
    assert ids(stack) == [1, 2]


@pytest.mark.parametrize("relation", ["'t'", "'t'::regclass", "'t'::regclass::oid", "by the hint"])
def test_force_gives_the_last_changes_up_and_records_a_gap(stack, relation):
    create(stack)
    stop_writes(stack, DENIED)
    if relation == "by the hint":
        stack.sql("SELECT bq_cdc.remove_table('t')")
        found = problem(stack, "denied for the test")
        assert found["severity"] == "error"
        paste(stack, found["hint"])
    else:
        stack.sql(f"SELECT bq_cdc.remove_table({relation}, force => true)")
    stack.sync()
    assert (ids(stack), len(events(stack, "gap")), stack.sql("TABLE bq_cdc.problems")) == ([1], 1, [])


def test_a_history_that_is_added_again_waits_for_its_own_last_changes(stack):
    create(stack)
    stop_writes(stack)
    stack.sql("SELECT bq_cdc.remove_table('t')")
    stack.sql("DELETE FROM t WHERE id = 1")
    stack.sql("SELECT bq_cdc.add_table('t', 'append_only')")
    emulator(stack).clear_faults()
    assert_in_step(stack, "t")
    assert changes(stack.history("t"), "id") == [
        ("INSERT", 1),
        ("INSERT", 2),
        ("RESYNC", None),
        ("INSERT", 2),
    ]
    assert ["goes on after a time" in gap for gap in events(stack, "gap")] == [True]


def test_resync_frees_a_table_that_waits_behind_its_own_last_changes(stack):
    create(stack)
    stop_writes(stack, DENIED)
    stack.sql("SELECT bq_cdc.remove_table('t'), bq_cdc.add_table('t', 'append_only')")
    paste(stack, problem(stack, "denied for the test")["hint"])
    emulator(stack).clear_faults()
    assert_in_step(stack, "t")
    assert ["gave up" in gap for gap in events(stack, "gap")] == [True, False]


@pytest.mark.parametrize("move", ["alter_table('t', dataset => 'other')", "set_destination('{}', 'other')"])
def test_a_history_that_moves_leaves_all_its_earlier_changes_in_the_old_place(stack, move):
    create(stack)
    emulator(stack).inject("append", OUTAGE, times=None)
    stack.sql("INSERT INTO t VALUES (2)")
    stack.sql("DELETE FROM t WHERE id = 2")
    stack.sql("SELECT bq_cdc." + move.format(stack.bq.project))
    stack.sql("INSERT INTO t VALUES (3)")
    emulator(stack).clear_faults()
    stack.sync()
    assert (ids(stack), ids(stack, dataset="other"), events(stack, "gap")) == ([1, 2, 2], [1, 3], [])


def test_a_removed_table_keeps_its_masks_and_its_filter(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, email text);
                 SELECT bq_cdc.add_table('t', mask => '{"email": "sha256"}', row_filter => 'id <> 13')""")
    stack.sync()
    stack.sidecar.stop()
    stack.sql("INSERT INTO t VALUES (1, 'SECRET'), (13, 'SECRET')")
    stack.sql("SELECT bq_cdc.remove_table('t'); ALTER TABLE t RENAME email TO mail")
    assert stack.value("SELECT secret::text FROM bq_cdc.salt") not in repr(
        stack.sql("TABLE bq_cdc.departures")
    )
    stack.sidecar.start()
    stack.sync()
    ((number, email),) = [(row["id"], row["email"]) for row in stack.bq.query("SELECT * FROM replica.t")]
    assert (number, len(email)) == (1, 64)


@pytest.mark.parametrize("mode", MODES)
def test_a_table_that_is_removed_during_its_copy_has_a_gap(make_stack, mode):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    with held_copy(stack):
        add(stack, "t", mode, sync=False)
    stack.sql("SELECT bq_cdc.remove_table('t')")
    stack.sync()
    assert "unfinished" in events(stack, "gap")[0]


def test_a_lost_slot_ends_the_wait_for_a_removed_table(stack):
    create(stack)
    stack.sidecar.stop()
    stack.sql("INSERT INTO t VALUES (2); SELECT bq_cdc.remove_table('t')")
    until(
        lambda: stack.sql(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active"
        ),
        "an idle slot",
    )
    until(lambda: not stack.sql("TABLE bq_cdc.departures"), "the removal to be given up")
    assert any("last changes" in gap for gap in events(stack, "gap"))


@pytest.mark.parametrize("mode", MODES)
def test_a_table_loses_nothing_while_one_of_its_name_is_deleted_in_another_dataset(stack, mode):
    for tenant in "ab":
        create(stack, mode, tenant, f", dataset => 'tenant_{tenant}', bq_name => 'orders'")
    stack.sidecar.stop()
    stack.sql("INSERT INTO b SELECT generate_series(2, 100)")
    stack.sql("SELECT bq_cdc.remove_table('a', drop_data => true)")
    stack.sidecar.start()
    stack.sync()
    assert ids(stack, "orders", "tenant_b") == list(range(1, 101))


def test_wait_for_sync_waits_for_a_deletion(stack):
    create(stack)
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    stack.sync()
    assert stack.bq.tables() == []
    assert said(stack, "DROP EXTENSION bq_cdc") == ""


def test_drop_extension_names_what_is_left_undone(stack):
    create(stack)
    create(stack, table="people")
    stack.sidecar.stop()
    stack.sql("SELECT bq_cdc.remove_table('t'), bq_cdc.remove_table('people', drop_data => true)")
    assert "undone" not in said(stack, "DROP EXTENSION IF EXISTS another")
    warning = said(stack, "DROP EXTENSION bq_cdc")
    assert "people: its data in" in warning and "t: its last changes" in warning
