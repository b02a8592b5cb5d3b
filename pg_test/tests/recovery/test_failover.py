"""A promoted standby goes on without a new copy if it was waited for, and otherwise does not write."""

import pytest
from support import add_pair, assert_pair_in_step, events, generations, on_pair
from support.faults import appended, switch_to, unacknowledged, wait_for_error
from support.manual import skipped_examples

from harness.installation import major
from harness.wait import until

pytestmark = pytest.mark.skipif(major() < 17, reason="standbys copy slots from Postgres 17 on")

(SYNCED_SLOT,) = skipped_examples("failover.md")
LOAD = """
INSERT INTO mirror (v) VALUES ('new');
INSERT INTO history (v) VALUES ('new');
UPDATE mirror SET v = v || '+' WHERE id = 1;
UPDATE history SET v = v || '+' WHERE id = 1;
"""


def with_standby(stack, listed="standby"):
    add_pair(stack, "CREATE TABLE {t} (id serial PRIMARY KEY, v text); INSERT INTO {t} (v) VALUES ('first')")
    stack.sql("SELECT pg_create_physical_replication_slot('standby', true)")
    standby = stack.clone(standby=True)
    standby.configure(primary_slot_name="standby", hot_standby_feedback=True, sync_replication_slots=True)
    standby.start()
    wait_for(stack, listed)

    def has_slot():
        # The copy lasts only once the primary's slot has passed the place where it was made.
        on_pair(stack, "UPDATE {t} SET v = 'first'; SELECT pg_log_standby_snapshot()")
        stack.sync()
        with standby.connect() as connection:
            return connection.execute(SYNCED_SLOT).fetchone()

    until(has_slot, "the standby to have the slot", timeout=120)
    return standby


def wait_for(stack, listed):
    stack.pg.configure(synchronized_standby_slots=listed)
    stored = "SELECT array_to_string(standbys, ',') FROM bq_cdc.slot_state"
    until(lambda: stack.value(stored) == listed, "the recorder to take up the standbys")
    stack.sync()


def promote(stack, standby):
    stack.pg.crash()
    if not standby.running:
        standby.start()
    switch_to(stack, standby)
    stack.sql("SELECT pg_promote()")


def assert_went_on(stack):
    assert_pair_in_step(stack)
    on_pair(stack, "INSERT INTO {t} (v) VALUES ('promoted'); DELETE FROM {t} WHERE id = 1")
    assert_pair_in_step(stack)
    assert generations(stack) == [0, 0]
    assert (len(events(stack, "failed_over")), events(stack, "gap")) == (1, [])


def assert_waits_for_resume(stack):
    wait_for_error(stack, "restored, cloned or promoted")
    before = appended(stack)
    on_pair(stack, "INSERT INTO {t} (v) VALUES ('held')")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')")
    assert appended(stack) == before
    stack.sql("SELECT bq_cdc.take_over()")
    assert_pair_in_step(stack)
    assert generations(stack) == [1, 1]


def test_a_failover_under_load_loses_and_repeats_nothing(stack):
    standby = with_standby(stack)
    assert stack.value("SELECT status FROM bq_cdc.check() WHERE name = 'failover'") == "ok"
    script = stack.directory / "load.sql"
    script.write_text(LOAD)
    before = appended(stack)
    stack.pg.spawn("pgbench", "--no-vacuum", "--time=600", "--rate=200", f"--file={script}")
    until(lambda: appended(stack) > before + 400, "the load to reach BigQuery")
    with unacknowledged(stack):
        pass
    promote(stack, standby)
    stack.emulator.clear_faults()
    assert_went_on(stack)
    assert events(stack, "stream_recovered")
    # Each update made the value one longer, so a lost or repeated one would show.
    values = [row["v"] for row in stack.history("history") if row["id"] == 1 and "+" in (row["v"] or "")]
    assert values and values == ["first" + "+" * (count + 1) for count in range(len(values))]


def test_bigquery_gets_nothing_that_the_standby_lacks(stack):
    standby = with_standby(stack)
    standby.stop()
    before = appended(stack)
    on_pair(stack, "UPDATE {t} SET v = 'lost'; INSERT INTO {t} VALUES (900, 'lost')")
    stack.sql("CREATE TABLE late AS SELECT 1 AS id; SELECT bq_cdc.add_table('late', 'append_only')")
    assert "synchronized_standby_slots" in wait_for_error(stack, 'from the slot "standby"')["hint"]
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')")
    assert appended(stack) == before
    promote(stack, standby)
    assert_went_on(stack)


def test_a_standby_that_was_never_waited_for_does_not_take_over(stack):
    standby = with_standby(stack, listed="")
    assert stack.value("SELECT status FROM bq_cdc.check() WHERE name = 'failover'") == "warning"
    promote(stack, standby)
    assert_waits_for_resume(stack)


def test_a_standby_that_was_given_up_learns_that_from_bigquery(stack):
    standby = with_standby(stack)
    standby.stop()
    wait_for(stack, "")
    stack.sql("UPDATE mirror SET v = 'lost'")
    stack.sync()
    promote(stack, standby)
    assert_waits_for_resume(stack)


def test_the_old_primary_does_not_write_once_it_is_replaced(stack):
    old, standby = stack.pg, with_standby(stack)
    promote(stack, standby)
    assert_went_on(stack)

    old.configure(synchronized_standby_slots=None)
    old.start()
    switch_to(stack, old)
    on_pair(stack, "INSERT INTO {t} VALUES (900, 'from the old primary')")
    wait_for_error(stack, "restored, cloned or promoted")
    switch_to(stack, standby)
    assert_pair_in_step(stack)
