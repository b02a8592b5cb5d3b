"""`retain` deletes old versions, and leaves the present and its period exact."""

from datetime import timedelta

import pytest
from support import bag
from support.analytics import now
from support.choosing import refusal, said
from support.compaction import assert_compacts, compact
from support.forgetting import stored, versions

from harness.bigquery import BigQueryError, literal
from harness.calendar import DAY_S, restart_ahead
from harness.wait import until


def days_ago(stack, days, *statements):
    restart_ahead(stack.pg, -days * DAY_S)
    for statement in statements:
        stack.sql(statement)
        stack.sync()


def retain(stack, *tables):
    for table in tables:
        stack.sql("SELECT bq_cdc.alter_table(%s, retain => '30 days')", [table])
    done = (
        "SELECT count(*) FROM bq_cdc.table_state WHERE state#>'{forgetting,trimming,has_succeeded}' = 'true'"
    )
    until(lambda: stack.value(done) == len(tables), "old versions to be deleted")


def test_the_period_and_the_present_stay_exact_and_an_earlier_time_is_an_error(stack):
    def both(statement):
        return ";".join(statement.replace("{t}", table) for table in ("t", "log"))

    stack.sql(both("CREATE TABLE {t} (id int, v text); ALTER TABLE {t} REPLICA IDENTITY FULL"))
    stack.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    days_ago(
        stack,
        100,
        both("INSERT INTO {t} VALUES (9, 'OLD truncated'); SELECT bq_cdc.add_table('{t}', 'append_only')"),
        both("TRUNCATE {t}; INSERT INTO {t} SELECT g, 'OLD' FROM generate_series(1, 5) g"),
        "SELECT bq_cdc.compact('t')",
        both("UPDATE {t} SET v = 'held' WHERE id < 5; DELETE FROM {t} WHERE id = 5"),
        both("SELECT bq_cdc.resync('{t}')"),
        both("UPDATE {t} SET id = 40 WHERE id = 4") + "; INSERT INTO log VALUES (1, 'held')",
    )
    before = now(stack)
    then = {table: bag(stack.rows(f"TABLE {table}")) for table in ("t", "log")}
    days_ago(stack, 10, both("UPDATE {t} SET v = 'new' WHERE id = 1; DELETE FROM {t} WHERE id = 2"))
    days_ago(stack, 0)
    retain(stack, "t", "log")
    assert "OLD" not in stored(stack)
    inside = literal(now(stack) - timedelta(days=29))
    for table in ("t", "log"):
        assert bag(stack.bq.query(f"SELECT * FROM {table}_current")) == bag(stack.rows(f"TABLE {table}"))
        assert bag(stack.bq.query(f"SELECT * FROM {table}_as_of({inside})")) == then[table]
    changed = stack.bq.query(
        f"SELECT id, _etl_deleted FROM t_changes({inside}, CURRENT_TIMESTAMP()) ORDER BY id"
    )
    assert [tuple(row.values()) for row in changed] == [(1, False), (2, True)]
    assert stack.value("SELECT matches FROM bq_cdc.verify('t')")

    # The history itself tells what it has lost, whatever the option becomes.
    for change in [
        "SELECT 1",
        "SELECT bq_cdc.alter_table('t', reset => '{retain}')",
        "SELECT bq_cdc.compact('t')",
    ]:
        stack.sql(change)
    outside = literal(before + timedelta(days=1))
    for call in (
        f"t_as_of({outside})",
        f"t_changes({outside}, CURRENT_TIMESTAMP())",
        f"log_as_of({outside})",
    ):
        with pytest.raises(BigQueryError, match="does not know"):
            stack.bq.query(f"SELECT * FROM {call}")
    stack.bq.delete("t_compacted")
    assert_compacts(stack)


def test_kept_rows_stay_and_rows_that_were_deleted_before_the_period_go(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                 CREATE TABLE old PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE new PARTITION OF t DEFAULT;
                 INSERT INTO t VALUES (1, 'OLD'), (11, 'OLD'), (12, 'soft'), (13, 'live')""")
    days_ago(
        stack,
        100,
        "SELECT bq_cdc.add_table('t', 'append_only', deletes => 'soft', keep_detached => true)",
        "UPDATE t SET v = 'kept' WHERE id = 1; DELETE FROM t WHERE id = 11",
        "DROP TABLE old; SELECT bq_cdc.resync('t')",
    )
    days_ago(stack, 0, "DELETE FROM t WHERE id = 12")
    compact(stack)
    retain(stack, "t")
    assert "OLD" not in stored(stack)
    for query in ("SELECT 1", "DROP TABLE t_compacted"):
        stack.bq.query(query)
        compact(stack)
        rows = stack.bq.query("SELECT v, _etl_deleted FROM t_current ORDER BY id")
        assert [tuple(row.values()) for row in rows] == [("kept", False), ("soft", True), ("live", False)]


def test_a_copy_that_is_marked_on_its_last_row_stays_complete_without_that_row(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'one'), (2, 'OLD')")
    days_ago(
        stack,
        100,
        "SELECT bq_cdc.add_table('t', 'append_only')",
        "SELECT bq_cdc.resync('t')",
        "DELETE FROM t WHERE id = 2",
    )
    # As release 0.1.0 wrote it.
    name = f"`{stack.bq.project}.{stack.bq.dataset}.t`"
    stack.emulator.tamper(f"DELETE FROM {name} WHERE _etl_change_type = 'RESYNC'")
    stack.emulator.tamper(f"UPDATE {name} SET _etl_copy_complete = TRUE WHERE v = 'OLD'")
    days_ago(stack, 0)
    retain(stack, "t")
    assert versions(stack) == ["one"] and stack.complete_generations("t") == [0, 1]
    assert bag(stack.bq.query("SELECT * FROM t_current")) == bag(stack.rows("TABLE t"))
    with pytest.raises(BigQueryError, match="does not know"):
        stack.bq.query("SELECT * FROM t_as_of(TIMESTAMP_SUB(CURRENT_TIMESTAMP(), INTERVAL 31 DAY))")


def test_the_option_is_for_histories_and_a_short_period_is_warned_of(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    assert "retain for a mirror" in refusal(stack, "SELECT bq_cdc.add_table('t', retain => '1 day')")[1]
    assert "between" in refusal(stack, "SELECT bq_cdc.add_table('t', 'append_only', retain => '0')")[1]
    assert "will be deleted" in said(stack, "SELECT bq_cdc.add_table('t', 'append_only', retain => '90')")
    stack.sql(
        "SELECT bq_cdc.add_schema('public', modes => '{\"log%\": \"append_only\"}', retain => '90 days')"
    )
    assert stack.sql("SELECT retain FROM bq_cdc.options") == [(timedelta(seconds=90),), (None,)]
