"""capture => 'poll' and 'full': what arrives from a source without WAL."""

import psycopg
import pytest
from support import assert_in_step, bag, events, slots, source_columns, workers
from support.faults import appended
from support.polled import add, alter, create, flagged, values

from harness.wait import until


def test_every_kind_of_relation_can_be_polled_or_replaced_without_a_slot(make_stack):
    stack = make_stack({"wal_level": "replica"})
    create(stack, "plain")
    create(stack, "unlogged", kind="UNLOGGED TABLE")
    stack.sql(f"""
        CREATE TABLE parted (LIKE plain INCLUDING ALL) PARTITION BY RANGE (id);
        CREATE TABLE part (updated_at timestamptz, v text, id int NOT NULL);
        ALTER TABLE parted ATTACH PARTITION part DEFAULT; INSERT INTO parted TABLE plain;
        CREATE VIEW seen AS SELECT id, upper(v) AS v, updated_at, 1 AS t FROM plain;
        CREATE MATERIALIZED VIEW kept AS TABLE plain; CREATE UNIQUE INDEX ON kept (id);
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER self FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{stack.pg.directory}', port '5432');
        CREATE USER MAPPING FOR postgres SERVER self;
        CREATE FOREIGN TABLE far (id int, v text, updated_at timestamptz)
            SERVER self OPTIONS (table_name 'plain')
    """)
    sources = ["plain", "unlogged", "parted", "seen", "kept", "far"]
    for source in sources:
        add(stack, source, sync=False, **({"key": "{id}"} if source in ("seen", "far") else {}))
    stack.sync()
    for table in sources[:3]:
        stack.sql(f"UPDATE {table} SET v = 'new', updated_at = now() WHERE id = 1")
        stack.sql(f"INSERT INTO {table} VALUES (4, repeat('long', 50000))")
    stack.sql("REFRESH MATERIALIZED VIEW kept")
    stack.sync()
    for source in sources:
        row = stack.table(source)
        assert (row["state"], row["generation"], row["copied_rows"]) == ("streaming", 0, 3)
        assert bag(stack.physical(source)) == bag(stack.rows(f"TABLE {source}")), source
    assert (slots(stack), workers(stack, "decoder")) == ([], [])
    assert (stack.status()["state"], stack.status()["last_error"]) == ("streaming", None)

    stack.sql("DELETE FROM plain WHERE id = 2; DELETE FROM unlogged; DELETE FROM parted WHERE id = 2")
    stack.sql("REFRESH MATERIALIZED VIEW kept")
    assert 2 in values(stack, "plain"), "only a reconciliation finds deletes"
    for source in sources:
        alter(stack, source, "capture => 'full'")
    stack.sync()
    for source in sources:
        assert bag(stack.mirror(source)) == bag(stack.rows(f"TABLE {source}")), source
    assert len(stack.bq.tables()) == 2 * len(sources), "each has its view and one table"


def test_shared_late_null_and_future_cursors_skip_nothing_and_nothing_is_sent_twice(stack):
    create(stack)
    create(stack, "counted")
    stack.sql("INSERT INTO t VALUES (90, 'future', '2999-01-01'), (91, 'null', NULL)")
    add(stack, "t", look_back="0", sync=False)
    add(stack, "counted", cursor_column="id", look_back="1 hour")
    stack.sql("INSERT INTO t VALUES (4, 'tie', '2024-01-01'); UPDATE t SET v = 'still null' WHERE id = 91")
    assert_in_step(stack, "t")

    alter(stack, "t", "look_back => '1 hour'")
    with stack.pg.connect() as slow:
        slow.execute("BEGIN; INSERT INTO t VALUES (5, 'late'); INSERT INTO counted VALUES (5, 'late')")
        stack.sql("INSERT INTO t VALUES (6, 'early'); INSERT INTO counted VALUES (6, 'early')")
        assert 5 not in values(stack, "t")
        slow.execute("COMMIT")
    assert_in_step(stack, "t")
    assert_in_step(stack, "counted")

    before = appended(stack)
    stack.sql("UPDATE t SET v = 'unseen' WHERE id = 1")
    assert values(stack, "t")[1] == "v1", "only the look-back is read"
    assert appended(stack) == before
    assert stack.table("t")["generation"] == 0

    alter(stack, "counted", "look_back => '0'")
    stack.sync()
    stack.sql("DELETE FROM counted; INSERT INTO counted VALUES (1, 'started over')")
    assert values(stack, "counted")[1] == "started over"


def test_reads_come_by_themselves_and_obey_pause_resync_and_removal(stack):
    create(stack)
    create(stack, "logged")
    create(stack, "whole")
    stack.sql("SELECT bq_cdc.add_table('logged')")
    add(stack, "whole", "full", every="1 s")
    add(stack, "t", every="1 s")
    stack.sql("INSERT INTO t VALUES (4, 'new'); DELETE FROM t WHERE id = 1; DELETE FROM whole")
    until(lambda: len(stack.physical("t")) == 4, "the next poll")
    until(lambda: stack.mirror("whole") == [], "an empty table")
    stack.sql("SELECT bq_cdc.remove_table('whole'); SELECT bq_cdc.pause('t')")
    assert len(events(stack, "copy_complete")) == 3, "a routine replacement is no event"

    # Once this has arrived, the sidecar knows of the pause.
    stack.sql("INSERT INTO logged VALUES (4)")
    until(lambda: len(stack.physical("logged")) == 4, "the logged row")
    stack.sql("INSERT INTO t VALUES (5, 'while paused')")
    written = stack.value("SELECT pg_current_wal_lsn()")
    assert stack.value("SELECT bq_cdc.wait_for_sync('1.5 s')") is False
    assert "t (paused)" in stack.notices[-1].message_detail
    assert (stack.table("t")["state"], len(stack.physical("t"))) == ("paused", 4)
    stack.sql("INSERT INTO logged VALUES (5)")
    passed = "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots"
    until(lambda: stack.value(passed, [written]), "the slot to pass the paused table's change")

    stack.sql("SELECT bq_cdc.resume()")
    assert sorted(values(stack, "t")) == [1, 2, 3, 4, 5]
    stack.sql("SELECT bq_cdc.resync('t')")
    assert sorted(values(stack, "t")) == [2, 3, 4, 5]
    stack.sql("SELECT bq_cdc.remove_table('logged')")
    until(lambda: slots(stack) == [], "the slot to go with the last logged table")
    stack.sql("INSERT INTO t VALUES (6)")
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 1


def test_the_mirror_follows_the_sources_definition(stack):
    create(stack)
    create(stack, "base")
    stack.sql("CREATE VIEW seen AS TABLE base")
    add(stack, "seen", key="{id}", look_back="0", sync=False)
    add(stack, "t", look_back="0")
    stack.sql("INSERT INTO t VALUES (4); INSERT INTO base VALUES (4)")

    def generation_after(table, statement):
        stack.sync()
        stack.sql(statement)
        stack.sync()
        assert bag(stack.mirror(table)) == bag(stack.rows(f"TABLE {table}"))
        return stack.table(table)["generation"]

    assert generation_after("t", "ALTER TABLE t RENAME updated_at TO at") == 0
    assert generation_after("t", "ALTER TABLE t DROP v") == 1
    assert generation_after("t", "ALTER TABLE t ADD n int DEFAULT 7") == 2
    assert generation_after("t", "ALTER TABLE t ALTER n TYPE text") == 3
    assert generation_after("t", "TRUNCATE t") == 4
    redefined = "CREATE OR REPLACE VIEW seen AS SELECT id, 'x' AS v, updated_at FROM base"
    assert generation_after("seen", redefined) == 1


def test_keys_that_are_null_or_repeat_are_flagged_and_full_needs_none(stack):
    stack.sql("""
        CREATE TABLE base (id int, v text, updated_at timestamptz);
        INSERT INTO base VALUES (1, 'newest', '2024-03-01'), (1, 'older', '2024-01-01'),
            (2, 'older', '2024-01-01'), (2, 'newest', '2024-03-01'), (NULL, 'no key', '2024-01-01');
        CREATE VIEW seen AS TABLE base; CREATE VIEW twice AS TABLE base UNION ALL TABLE base
    """)
    add(stack, "twice", "full", sync=False)
    add(stack, "seen", key="{id}", look_back="0")
    assert values(stack, "seen", sync=False) == {1: "newest", 2: "newest"}
    assert flagged(stack) == {"duplicate_key": 2, "null_key": 1}
    assert bag(stack.mirror("twice")) == bag(stack.rows("TABLE twice"))


def test_columns_masks_and_filters_apply(stack):
    stack.sql("""
        CREATE UNLOGGED TABLE t (id int PRIMARY KEY, v text, secret text, gone bool, updated_at timestamptz);
        INSERT INTO t SELECT g, 'v', 's', g = 3, now() FROM generate_series(1, 3) g
    """)
    hiding = {"exclude_columns": "{secret,updated_at,gone}", "mask": '{"v": "null"}'}
    add(stack, "t", row_filter="NOT gone", send_filtered_keys=True, **hiding)
    assert values(stack, "t") == {1: None, 2: None}
    stack.sql("UPDATE t SET gone = NOT gone, updated_at = now() WHERE id > 1")
    stack.sync()
    assert bag(map(source_columns, stack.mirror("t"))) == bag([{"id": 1, "v": None}, {"id": 3, "v": None}])


def test_options_that_cannot_work_are_refused_and_doubtful_cursors_draw_a_warning(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql("""
        CREATE TABLE t (id serial PRIMARY KEY, day date, note text, created_at timestamptz,
                        deleted_at timestamp, updated_at timestamptz, stamp timestamptz);
        CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.stamp := now(); RETURN NEW; END';
        CREATE TRIGGER touch BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION touch();
        CREATE TABLE lines (id int, line int, PRIMARY KEY (id, line));
        CREATE VIEW seen AS TABLE t; CREATE SEQUENCE numbers
    """)
    poll = "capture => 'poll', cursor_column =>"
    for arguments, words in [
        (f"'t', {poll} 'day'", "It is a date"),
        (f"'t', {poll} 'note'", "of type text"),
        (f"'t', {poll} 'deleted_at'", "soft delete"),
        (f"'lines', {poll} 'line'", "one part of a composite key"),
        (f"'t', {poll} 'x; DROP TABLE t'", "does not have"),
        ("'t', capture => 'poll'", "Use cursor_column => 'updated_at'"),
        (f"'seen', {poll} 'updated_at'", "without a key"),
        (f"'seen', {poll} 'updated_at', key => '{{id,nope}}'", '"nope", which'),
        (f"'seen', {poll} 'updated_at', key => '{{}}'", "at least one column"),
        (f"'t', {poll} 'stamp', every => '10 ms'", "invalid every"),
        (f"'t', {poll} 'stamp', look_back => '-1 s'", "invalid look_back"),
        (f"'t', {poll} 'stamp', write_mode => 'append_only'", "cannot keep a history"),
        ("'t', capture => 'full', cursor_column => 'stamp'", "does not go with"),
        ("'t', every => '1 min'", "does not go with"),
        ("'t', capture => 'pull'", "invalid capture"),
        ("'numbers', capture => 'full'", "not a table"),
        ("'pg_authid', capture => 'full'", "belongs to Postgres"),
        ("'seen'", "capture => '"),
    ]:
        with pytest.raises(psycopg.Error) as refusal:
            stack.sql(f"SELECT bq_cdc.add_table({arguments})")
        assert words in str(refusal.value) and refusal.value.diag.message_hint, arguments

    for cursor, words in [
        ("id", "does not seem to move on UPDATE"),
        ("created_at", "does not seem to move on UPDATE"),
        ("updated_at", "no trigger moves"),
        ("stamp", None),
    ]:
        stack.notices.clear()
        stack.sql(f"BEGIN; SELECT bq_cdc.add_table('t', {poll} '{cursor}'); ROLLBACK")
        warnings = [notice.message_primary for notice in stack.notices if notice.severity == "WARNING"]
        assert [words in warning for warning in warnings] == ([True] if words else [])
        assert sum("no cursor finds deletes" in notice.message_primary for notice in stack.notices) == 1
