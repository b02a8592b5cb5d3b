"""A polled mirror comes to equal its source, whatever its cursor misses."""

import pytest
from support import bag, events
from support.choosing import refusal, said
from support.faults import appended
from support.polled import add, alter, create, values
from support.truth import assert_equal
from support.verifying import verify

from harness.relay import overheard
from harness.wait import until

RECONCILED_AT = "SELECT min((state#>>'{poll,reconciled_at}')::bigint) FROM bq_cdc.table_state"


def reconcile(stack, table="t"):
    """Waits for one that nothing but its interval brings about."""
    stack.sync()
    before = stack.value(RECONCILED_AT)
    alter(stack, table, "reconcile_every => '1 s'")
    until(lambda: (stack.value(RECONCILED_AT) or 0) > before, "a reconciliation")
    alter(stack, table, "reset => '{reconcile_every}'")
    stack.sync()


def problems(stack):
    return [problem for (problem,) in stack.sql("SELECT problem FROM bq_cdc.problems")]


def test_a_table_that_is_equal_is_not_sent_again(stack):
    create(stack)
    stack.sql("ALTER TABLE t ADD secret text DEFAULT 'x', ADD born date DEFAULT '1990-01-01'")
    options = {"row_filter": "v <> 'v2'", "mask": '{"secret": "sha256"}', "partition_by": "born"}
    add(stack, "t", look_back="0", send_filtered_keys=True, **options)
    assert stack.value("SELECT reconcile_every::text FROM bq_cdc.options") == "1 day"
    stack.sql("UPDATE t SET v = 'v2', updated_at = now() WHERE id = 3; INSERT INTO t VALUES (4, 'new')")
    stack.sync()
    before = stack.sql("TABLE bq_cdc.traffic")
    reconcile(stack)
    assert values(stack, "t") == {1: "v1", 4: "new"}
    assert (stack.table("t")["generation"], stack.sql("TABLE bq_cdc.traffic")) == (0, before)


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_filtered_row_stays_in_postgres_and_so_does_its_key_unless_that_is_to_be_sent(stack, is_sent):
    stack.sql("""CREATE TABLE t (id text PRIMARY KEY, v text, gone bool, updated_at timestamptz DEFAULT now());
                 INSERT INTO t VALUES ('kept', 'witness', false), ('leaving', 'v', false)""")
    call = """SELECT bq_cdc.add_table('t', capture => 'poll', cursor_column => 'updated_at', row_filter => 'NOT gone',
                                      send_filtered_keys => %s)"""
    with overheard(stack) as heard:
        assert ("stops passing its filter" in said(stack, call, [is_sent])) != is_sent
        stack.sync()
        stack.sql("UPDATE t SET gone = true, updated_at = now() WHERE id = 'leaving'")
        stack.sql("INSERT INTO t VALUES ('hidden key', 'hidden value', true)")
        assert sorted(values(stack, "t")) == (["kept"] if is_sent else ["kept", "leaving"])
        reconcile(stack)
        assert (list(values(stack, "t")), stack.table("t")["generation"], problems(stack)) == (
            ["kept"],
            0,
            [],
        )
    sent = b"".join(heard)
    assert [text in sent for text in (b"witness", b"hidden key", b"hidden value")] == [True, is_sent, False]


@pytest.mark.parametrize("order", ["n", "n DESC"])
def test_a_filtered_row_does_not_delete_one_that_passes_with_the_same_key(stack, order):
    stack.sql(f"""CREATE TABLE base (n serial, id int, v text, gone bool, updated_at timestamptz DEFAULT now());
                  INSERT INTO base (id, v, gone) VALUES (1, 'old', false);
                  CREATE VIEW seen AS TABLE base ORDER BY {order}""")
    add(stack, "seen", key="{id}", row_filter="NOT gone", send_filtered_keys=True)
    stack.sql("INSERT INTO base (id, v, gone) VALUES (1, 'new', false)")
    stack.sql("UPDATE base SET gone = true, updated_at = now() WHERE v = 'old'")
    assert values(stack, "seen") == {1: "new"}
    stack.sql("UPDATE base SET gone = true, updated_at = now() WHERE v = 'new'")
    assert values(stack, "seen") == {}


def test_a_rule_passes_send_filtered_keys_on_and_another_capture_ends_it(stack):
    create(stack)
    assert "does not go with" in refusal(stack, "SELECT bq_cdc.add_table('t', send_filtered_keys => true)")[1]
    stack.sql(
        "SELECT bq_cdc.add_schema('public', capture => 'poll', row_filter => 'id > 1', send_filtered_keys => true)"
    )
    assert stack.value("SELECT send_filtered_keys FROM bq_cdc.options")
    stack.sql("SELECT bq_cdc.apply_config(bq_cdc.export_config())")
    assert stack.value("SELECT send_filtered_keys FROM bq_cdc.options")
    alter(stack, "t", "capture => 'full'")
    assert not stack.value("SELECT send_filtered_keys FROM bq_cdc.options")


def test_deleted_rows_and_keys_that_are_spelled_anew_leave(stack):
    stack.sql("CREATE EXTENSION citext")
    stack.sql("CREATE TABLE t (k citext PRIMARY KEY, updated_at timestamptz DEFAULT now())")
    stack.sql("INSERT INTO t VALUES ('Fig'), ('Plum')")
    add(stack, "t")
    stack.sql("UPDATE t SET k = 'fig', updated_at = now() WHERE k = 'Fig'; DELETE FROM t WHERE k = 'Plum'")
    reconcile(stack)
    assert_equal(stack, "t")
    assert events(stack, "repair") == ["A reconciliation has removed 2 rows, and found 0 to send again."]
    assert stack.table("t")["generation"] == 0


def test_a_reconciliation_sends_only_the_rows_that_differ(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, v text, updated_at timestamptz);
                 INSERT INTO t SELECT g, 'old', '2024-01-01'::date + g FROM generate_series(1, 300) g""")
    add(stack, "t", look_back="0")
    before = appended(stack)
    stack.sql("""DELETE FROM t WHERE id < 4; UPDATE t SET v = 'new' WHERE id IN (7, 8);
                 INSERT INTO t VALUES (0, 'late', '2023-01-01')""")
    reconcile(stack)
    assert bag(stack.mirror("t")) == bag(stack.rows("TABLE t"))
    # The row with the highest cursor is read every time, and sent again after a repair or new options.
    assert (6 <= appended(stack) - before <= 9, stack.table("t")["generation"]) == (True, 0)


@pytest.mark.parametrize(
    ("column", "first", "missed"),
    [
        ("timestamptz", "now()", "UPDATE t SET v = 'new' WHERE id = 1"),
        ("timestamptz", "now()", "INSERT INTO t VALUES (3, 'late', now() - interval '6 min')"),
        ("timestamp", "localtimestamp", "INSERT INTO t VALUES (3, 'west', localtimestamp - interval '3 h')"),
        ("bigint", "1800000000000", "INSERT INTO t VALUES (3, 'seconds', 1800000000)"),
    ],
    ids=["unmoved", "late", "local_time", "outlier"],
)
def test_rows_that_the_cursor_misses_arrive_and_put_its_name_in_problems(stack, column, first, missed):
    stack.sql(f"CREATE TABLE t (id int PRIMARY KEY, v text, updated_at {column})")
    stack.sql(f"INSERT INTO t VALUES (1, 'old', '20240101'), (2, 'highest', {first})")
    add(stack, "t", look_back="0")
    stack.sql(missed)
    expected = bag(stack.rows("TABLE t"))
    stack.sync()
    assert bag(stack.mirror("t")) != expected
    with stack.pg.connect() as connection:
        # Exactly one, since the next would find nothing and clear the problem.
        stack.sidecar.stop()
        connection.execute("UPDATE bq_cdc.table_state SET state = state #- '{poll,reconciled_at}'")
        stack.sidecar.start()
    stack.sync()
    assert bag(stack.mirror("t")) == expected
    (problem,) = problems(stack)
    assert '"updated_at"' in problem
    reconcile(stack)
    assert problems(stack) == []


def test_a_key_that_a_view_has_twice_is_no_difference(stack):
    create(stack)
    stack.sql(
        "CREATE VIEW twice AS TABLE t UNION ALL SELECT 1, 'newer', '2025-01-01' UNION ALL SELECT 2, 'older', '2023-01-01'"
    )
    add(stack, "twice", key="{id}")
    reconcile(stack, "twice")
    assert values(stack, "twice") == {1: "newer", 2: "v2", 3: "v3"}
    assert events(stack, "recopy") == []


def test_without_the_right_to_query_the_table_is_read_again(stack):
    create(stack)
    add(stack, "t")
    stack.emulator.deny("bigquery.jobs.create")
    stack.sql("DELETE FROM t WHERE id = 1")
    reconcile(stack)
    assert sorted(row["id"] for row in stack.physical("t")) == [2, 3]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE parted ALTER v TYPE text USING v || '!'",
        "DROP TABLE parted_1",
        "CREATE OR REPLACE VIEW inner_view AS SELECT id, 'redacted' AS v, updated_at FROM parted",
        "CREATE OR REPLACE FUNCTION shown(text) RETURNS text LANGUAGE sql AS 'SELECT upper($1)'",
    ],
    ids=["rewrite", "partition", "view", "function"],
)
def test_ddl_below_the_source_shows_at_the_next_read(stack, change):
    stack.sql("""CREATE TABLE parted (id int PRIMARY KEY, v text, updated_at timestamptz) PARTITION BY LIST (id);
                 CREATE TABLE parted_1 PARTITION OF parted FOR VALUES IN (1);
                 CREATE TABLE parted_2 PARTITION OF parted FOR VALUES IN (2);
                 INSERT INTO parted VALUES (1, 'old', '2024-01-01'), (2, 'new', now())""")
    source = "parted"
    if not change.startswith("ALTER"):
        source = "outer_view"
        stack.sql("""CREATE FUNCTION shown(text) RETURNS text LANGUAGE sql AS 'SELECT $1';
                     CREATE VIEW inner_view AS SELECT id, shown(v) AS v, updated_at FROM parted;
                     CREATE VIEW outer_view AS TABLE inner_view""")
    add(stack, source, key="{id}")
    stack.sql("CREATE TABLE parted_3 PARTITION OF parted DEFAULT")
    stack.sync()
    assert stack.table(source)["generation"] == 0
    stack.sql(change)
    assert_equal(stack, source)


def test_a_view_is_evaluated_under_the_databases_settings_and_printed_under_ours(stack):
    stack.sql("ALTER DATABASE postgres SET timezone = 'Asia/Tokyo'")
    stack.sql("ALTER ROLE postgres SET timezone = 'America/Lima'")
    stack.sql("ALTER SYSTEM SET datestyle = 'German'")
    stack.sql("SELECT pg_reload_conf()")
    stack.sql("""CREATE TABLE till (at timestamptz, amount int);
                 INSERT INTO till VALUES ('2026-03-01 08:00+09', 10), ('2026-03-01 12:00+09', 20);
                 CREATE VIEW takings AS
                 SELECT at::date::text AS day, sum(amount) AS total, ARRAY[min(at)] AS first FROM till GROUP BY 1""")
    add(stack, "takings", "full")
    expected = {"day": "01.03.2026", "total": 30, "first": ["2026-02-28 23:00:00+00"]}
    assert bag(stack.mirror("takings")) == bag([expected])
    stack.sql("SET timezone = 'America/Denver'")
    found = verify(stack, "takings")
    assert (found["matches"], found["source_rows"]) == (True, 1)


def test_reconcile_every_is_for_a_cursor_and_has_limits(stack):
    create(stack)
    call = "SELECT bq_cdc.add_table('t', capture => %s, cursor_column => %s, reconcile_every => %s)"
    assert "does not go with" in refusal(stack, call, ["full", None, "1 day"])[1]
    assert "between one second and 31 days" in refusal(stack, call, ["poll", "updated_at", "32 days"])[1]
