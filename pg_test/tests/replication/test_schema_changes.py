"""DDL arrives in commit order with no manual step, and copies again only when values have changed."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from support import (
    PAIR,
    add,
    add_pair,
    assert_pair_in_step,
    bag,
    changes,
    current,
    events,
    generations,
    on_pair,
    shown,
    wait_for_fault,
    wait_for_state,
)

from harness.wait import until

BASIC = "CREATE TABLE {t} (id int PRIMARY KEY, c int); INSERT INTO {t} VALUES (1, 7)"


@pytest.mark.live
def test_a_constant_default_shows_on_old_rows_with_no_copy_and_no_write(stack):
    add_pair(stack, BASIC)
    defaults = {
        "plan text NOT NULL DEFAULT 'it''s `free`\\'": "it's `free`\\",
        "flag bool DEFAULT true": True,
        "ratio float8 DEFAULT 0.1": 0.1,
        "amount numeric(5, 2) DEFAULT -1.5": Decimal("-1.5"),
        "day date DEFAULT '2024-02-29'": date(2024, 2, 29),
        "at timestamptz DEFAULT '2024-01-01 00:00+00'": datetime(2024, 1, 1, tzinfo=UTC),
        "raw bytea DEFAULT '\\x00'": b"\x00",
        "tags text[] DEFAULT '{}'": [],
        "nothing int": None,
    }
    on_pair(stack, "ALTER TABLE {t} ADD " + ", ADD ".join(defaults))
    old_row = {"id": 1, "c": 7, **{column.split()[0]: value for column, value in defaults.items()}}
    assert shown(stack, "mirror") == [old_row]

    # The default is for old rows only: not for a NULL, and not for a later default.
    stack.sql("VACUUM FULL mirror")
    on_pair(
        stack,
        "ALTER TABLE {t} ALTER flag SET DEFAULT false; INSERT INTO {t} (id, c, ratio) VALUES (2, 7, NULL)",
    )
    assert shown(stack, "mirror") == [old_row, {**old_row, "id": 2, "flag": False, "ratio": None}]
    assert changes(stack.history("history"), "flag") == [("INSERT", None), ("INSERT", False)]
    older = (
        "SELECT older_rows_show FROM bq_cdc.column_history WHERE (table_name, bq_name) = ('history', 'flag')"
    )
    assert stack.value(older) == "true"
    assert generations(stack) == [0, 0]


@pytest.mark.live
def test_drops_renames_and_a_re_added_name_in_the_middle_of_a_transaction(stack):
    add_pair(stack, BASIC)
    on_pair(
        stack,
        """INSERT INTO {t} VALUES (2, 8); ALTER TABLE {t} RENAME id TO key; INSERT INTO {t} VALUES (3, 9);
        ALTER TABLE {t} DROP c, ADD c text; INSERT INTO {t} VALUES (4, 'new'); DELETE FROM {t} WHERE key = 2;
        ALTER TABLE {t} ALTER c SET DEFAULT 'd', ADD n int NOT NULL DEFAULT 0;
        ALTER TABLE {t} ALTER n DROP NOT NULL;
        INSERT INTO {t} VALUES (5, 'e', NULL)""",
    )
    assert bag(shown(stack, "mirror")) == bag(stack.rows("SELECT * FROM mirror"))
    assert changes(stack.history("history"), "id", "key", "c", "c_2") == [
        ("INSERT", 1, None, 7, None),
        ("INSERT", 2, None, 8, None),
        ("INSERT", None, 3, 9, None),
        ("INSERT", None, 4, None, "new"),
        ("DELETE", None, 2, None, None),
        ("INSERT", None, 5, None, "e"),
    ]
    historical = stack.sql("SELECT bq_name FROM bq_cdc.column_history WHERE historical")
    assert (historical, generations(stack)) == ([("id",), ("c",)], [1, 0])


@pytest.mark.live
def test_two_columns_can_swap_names(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 10, 20)")
    add(stack, "t")
    stack.sql("ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b")
    assert shown(stack, "t") == [{"id": 1, "b": 10, "a": 20}]


@pytest.mark.live
@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE {t} ALTER c TYPE int USING c * 100",
        "ALTER TABLE {t} ALTER c TYPE smallint; UPDATE {t} SET c = 8",
        "ALTER TABLE {t} ADD r float8 DEFAULT random()",
        "ALTER TABLE {t} ADD s serial",
        "ALTER TABLE {t} ADD d int DEFAULT 5; CLUSTER {t} USING {t}_pkey",
        "ALTER TABLE {t} ADD big text DEFAULT repeat('x', 20000)",
        "ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, ADD PRIMARY KEY (id, c); UPDATE {t} SET c = 8",
        "ALTER TABLE {t} REPLICA IDENTITY FULL; UPDATE {t} SET c = 8",
        "ALTER TABLE {t} SET UNLOGGED; UPDATE {t} SET c = 8; ALTER TABLE {t} SET LOGGED",
    ],
)
def test_what_changes_data_without_row_events_starts_a_generation(stack, change):
    add_pair(stack, BASIC)
    on_pair(stack, change)
    assert generations(stack) == [1, 1]
    assert_pair_in_step(stack)
    assert bag(shown(stack, "mirror")) == bag(stack.rows("SELECT * FROM mirror"))


@pytest.mark.live
def test_a_retyped_column_gets_a_new_column_in_the_history(stack):
    add_pair(stack, BASIC)
    on_pair(stack, "ALTER TABLE {t} ALTER c TYPE text USING 'no. ' || c")
    assert shown(stack, "mirror") == [{"id": 1, "c": "no. 7"}]
    assert changes(stack.history("history"), "c", "c_2") == [
        ("INSERT", 7, None),
        ("RESYNC", None, None),
        ("INSERT", None, "no. 7"),
    ]


@pytest.mark.live
def test_a_type_change_that_rewrites_nothing_is_noticed_too(stack):
    add_pair(
        stack, "CREATE TABLE {t} (id int PRIMARY KEY, at timestamp); INSERT INTO {t} VALUES (1, '2024-01-01')"
    )
    on_pair(stack, "SET LOCAL TimeZone = 'UTC'; ALTER TABLE {t} ALTER at TYPE timestamptz")
    assert shown(stack, "mirror") == [{"id": 1, "at": datetime(2024, 1, 1, tzinfo=UTC)}]


@pytest.mark.live
@pytest.mark.parametrize(
    "change", ["ALTER TYPE level RENAME VALUE 'low' TO 'minor'", "ALTER TYPE pair ADD ATTRIBUTE extra int"]
)
def test_a_change_to_a_type_that_shows_in_the_values_starts_a_generation(stack, change):
    stack.sql("CREATE TYPE level AS ENUM ('low'); CREATE TYPE pair AS (levels level[], n int)")
    add_pair(
        stack, "CREATE TABLE {t} (id int PRIMARY KEY, p pair); INSERT INTO {t} VALUES (1, ROW('{low}', 1))"
    )
    stack.sql("ALTER TYPE level ADD VALUE 'high'")
    on_pair(stack, "ALTER TABLE {t} ADD note text")
    assert generations(stack) == [0, 0]
    stack.sql(change)
    assert generations(stack) == [1, 1]
    for table in PAIR:
        assert [row["p"] for row in current(stack, table)] == [stack.value(f"SELECT p::text FROM {table}")]


@pytest.mark.live
def test_a_label_renamed_under_an_open_writer_arrives_renamed(stack):
    stack.sql("CREATE TYPE level AS ENUM ('low')")
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, l level)")
    with stack.pg.connect() as writer:
        writer.execute("BEGIN; INSERT INTO mirror VALUES (1, 'low'); INSERT INTO history VALUES (1, 'low')")
        stack.sql("ALTER TYPE level RENAME VALUE 'low' TO 'minor'")
        until(lambda: len(events(stack, "recopy")) == len(PAIR), "the rename to be noticed")
        assert stack.value("SELECT bq_cdc.wait_for_sync('1 s')") is False
        writer.execute("COMMIT")
    assert_pair_in_step(stack)


@pytest.mark.live
def test_what_leaves_the_values_alone_copies_nothing(stack):
    add_pair(
        stack,
        "CREATE TABLE {t} (id int PRIMARY KEY, s varchar(3), n numeric(5, 2));"
        " INSERT INTO {t} VALUES (1, 'a')",
    )
    for change in [
        "VACUUM FULL {t}",
        "CLUSTER {t} USING {t}_pkey",
        "REINDEX TABLE CONCURRENTLY {t}",
        "ALTER TABLE {t} ALTER s TYPE varchar(9), ALTER n TYPE numeric(9, 2)",
        "ALTER TABLE {t} ALTER s TYPE text, ALTER s SET NOT NULL",
        "CREATE UNIQUE INDEX ON {t} (s)",
        "ALTER TABLE {t} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        "BEGIN; ALTER TABLE {t} ALTER n TYPE text; ROLLBACK",
        "INSERT INTO {t} VALUES (2, 'much longer')",
    ]:
        on_pair(stack, change)
    assert generations(stack) == [0, 0]
    assert_pair_in_step(stack)


@pytest.mark.live
def test_a_mirror_that_loses_its_key_stops_with_the_reason_and_heals(stack):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL UNIQUE);"
        " INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"
    )
    add(stack, "t")
    stack.sql("ALTER TABLE t REPLICA IDENTITY NOTHING; DELETE FROM t WHERE id = 1")
    assert "replica identity" in wait_for_state(stack, "t", "error")["last_error"]
    assert len(stack.mirror("t")) == 3
    stack.sql("ALTER TABLE t REPLICA IDENTITY USING INDEX t_code_key; DELETE FROM t WHERE id = 2")
    stack.sync()
    stack.sql("DELETE FROM t WHERE id = 3")
    assert shown(stack, "t") == []


@pytest.mark.live
def test_a_renamed_table_goes_on_under_its_name(stack):
    add_pair(stack, BASIC)
    stack.sql("CREATE SCHEMA attic; ALTER TABLE mirror RENAME TO old; ALTER TABLE old SET SCHEMA attic")
    stack.sql("INSERT INTO attic.old VALUES (2)")
    assert [row["id"] for row in shown(stack, "attic.old")] == [1, 2]
    assert stack.table("attic.old")["bq_name"] == "mirror"


@pytest.mark.live
@pytest.mark.parametrize(
    ("change", "reason"), [("DROP TABLE {t}", "dropped"), ("ALTER TABLE {t} SET UNLOGGED", "unlogged")]
)
def test_a_dropped_or_unlogged_table_stops_with_a_reason_and_its_data_stays(stack, change, reason):
    add_pair(stack, BASIC)
    on_pair(stack, "INSERT INTO {t} VALUES (2, 8)")
    on_pair(stack, change)
    for table in PAIR:
        assert reason in wait_for_state(stack, table, "error")["last_error"]
        until(lambda table=table: len(stack.physical(table)) == 2, "the last row before the change")
    if reason == "dropped":
        stack.sync()
        stack.sql(stack.table("mirror")["hint"].partition("run: ")[2])
        assert stack.sql("SELECT bq_name FROM bq_cdc.tables") == [("history",)]


@pytest.mark.live
def test_ddl_by_a_role_that_cannot_see_bq_cdc_goes_through(stack):
    stack.sql("CREATE ROLE owner; GRANT CREATE ON SCHEMA public TO owner")
    stack.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); ALTER TABLE t OWNER TO owner")
    add(stack, "t")
    stack.sql(
        "SET LOCAL ROLE owner; ALTER TABLE t ADD v int; CREATE TABLE p PARTITION OF t DEFAULT;"
        " INSERT INTO t VALUES (1)"
    )
    assert shown(stack, "t") == [{"id": 1, "v": None}]
    stack.sql("SET LOCAL ROLE owner; DROP TABLE t")


def test_ddl_in_the_middle_of_a_copy_does_not_restart_it(stack):
    stack.pg.configure(bq_cdc__copy_range_size=1, bq_cdc__max_copiers=1)
    for table, mode in [("mirror", "current_state"), ("history", "append_only")]:
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, a int, b int)")
        stack.sql(f"INSERT INTO {table} SELECT g, g, g FROM generate_series(1, 600) g")
        stack.emulator.inject("append", {"kind": "hang"}, table=table, skip=1)
        add(stack, table, mode, sync=False)
        wait_for_fault(stack)
        # A mirror is copied again for a dropped column.
        drop = "DROP a," if table == "history" else ""
        stack.sql(f"ALTER TABLE {table} {drop} ADD c int DEFAULT 5; ALTER TABLE {table} RENAME b TO d")
        stack.sql(f"UPDATE {table} SET c = 6 WHERE id IN (1, 600)")
        stack.emulator.clear_faults()
        stack.sync()
    assert generations(stack) == [0, 0]
    assert shown(stack, "mirror") == stack.rows("SELECT * FROM mirror ORDER BY id")
    assert sorted(row["b"] or row["d"] for row in current(stack, "history")) == list(range(1, 601))


@pytest.mark.parametrize("effect", ["hang", "store_and_hang"])
@pytest.mark.parametrize("table", PAIR)
def test_a_crash_in_the_middle_of_a_schema_change_loses_nothing(stack, table, effect):
    add_pair(stack, BASIC)
    stack.emulator.inject("tables.patch", {"kind": effect}, table=table)
    on_pair(
        stack,
        """INSERT INTO {t} VALUES (2, 8); ALTER TABLE {t} RENAME id TO key;
        ALTER TABLE {t} ADD d int DEFAULT 1;
        INSERT INTO {t} VALUES (3, 9, 2)""",
    )
    wait_for_fault(stack)
    stack.sidecar.kill()
    stack.emulator.clear_faults()
    stack.sidecar.start()
    assert bag(shown(stack, "mirror")) == bag(stack.rows("SELECT * FROM mirror"))
    assert changes(stack.history("history"), "id", "key", "d") == [
        ("INSERT", 1, None, None),
        ("INSERT", 2, None, None),
        ("INSERT", None, 3, 2),
    ]
    assert generations(stack) == [0, 0]


def test_a_new_column_that_bigquery_is_slow_to_accept_arrives_in_the_end(stack):
    add_pair(stack, BASIC)
    stack.emulator.settings(schema_lag_ms=60_000)
    on_pair(stack, "ALTER TABLE {t} ADD d int; INSERT INTO {t} VALUES (2, 8, 9)")
    waiting = "SELECT subject FROM bq_cdc.problems WHERE problem ~ 'accept a new column' ORDER BY 1"
    until(lambda: stack.sql(waiting) == [("history",), ("mirror",)], "both to say why they wait")
    stack.emulator.advance(61)
    assert_pair_in_step(stack)
    until(lambda: not stack.sql(waiting), "the warnings to go")
    assert len(events(stack, "waiting")) == 2 and events(stack, "error") == []


@pytest.mark.parametrize("change", ["ALTER TABLE {t} ADD c{n} int DEFAULT {n}", "TRUNCATE {t}"])
def test_a_burst_of_fifty_stays_within_the_rate_limits(stack, change):
    add_pair(stack, BASIC)
    for number in range(50):
        on_pair(stack, change.replace("{n}", str(number)) + f"; INSERT INTO {{t}} (id) VALUES ({number + 2})")
    assert shown(stack, "mirror") == stack.rows("SELECT * FROM mirror ORDER BY id")
    assert len(current(stack, "history")) == stack.value("SELECT count(*) FROM history")
    # A refusal for the rate lasts longer than a table retries in silence.
    assert events(stack, "error") == []
    views = ["history_current", "history_versions", "mirror"]
    assert stack.bq.tables() == ["history", *views, stack.table("mirror")["bq_table"]]


def test_a_new_sidecar_waits_in_silence_for_the_changes_that_the_last_one_used_up(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    for number in range(7):
        stack.sql(f"ALTER TABLE t ADD c{number} int; INSERT INTO t (id) VALUES ({number})")
        stack.sync()
        stack.sidecar.stop()
        stack.sidecar.start()
    assert stack.emulator.stats()["quota_refusals"] > 0 and events(stack, "error") == []
