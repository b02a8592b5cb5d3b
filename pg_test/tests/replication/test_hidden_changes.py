"""Changes to what a query returns that leave no row event, or one that no longer holds at the commit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PAIR, add, add_pair, bag, events, generations, on_pair
from support.choosing import stopped
from support.faults import SMALL_RANGES, fill, held_copy
from support.truth import assert_equal, assert_pair_equal
from support.verifying import verify

from harness.wait import until

ROWS = "CREATE TABLE {t} (id int PRIMARY KEY, v text); INSERT INTO {t} VALUES (1, 'a'), (2, 'B'), (3, 'c')"
FULL = "; ALTER TABLE {t} REPLICA IDENTITY FULL"
PARTED = """CREATE TABLE {t} (id int PRIMARY KEY) PARTITION BY RANGE (id);
            CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (0) TO (10); INSERT INTO {t} VALUES (1)"""


@pytest.mark.parametrize(
    ("definition", "part"), [(ROWS, "{t}"), (PARTED, "{t}_1")], ids=["table", "partition"]
)
def test_rows_that_go_while_it_is_unlogged_for_a_moment_leave(stack, definition, part):
    add_pair(stack, definition)
    on_pair(stack, f"ALTER TABLE {part} SET UNLOGGED; TRUNCATE {part}; ALTER TABLE {part} SET LOGGED")
    assert_pair_equal(stack)


def test_a_message_that_only_claims_so_copies_nothing(stack):
    add_pair(stack, ROWS)
    oid = stack.value("SELECT 'mirror'::regclass::oid")
    claim = (oid.to_bytes(4, "little") + b"\2").hex()
    stack.sql(f"CREATE TABLE other (); SELECT pg_logical_emit_message(true, 'bq_cdc', '\\x{claim}'::bytea)")
    assert generations(stack) == [0, 0]


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (
            "ALTER TABLE {t} ADD m {t}_mood",
            """ALTER TYPE {t}_mood RENAME VALUE 'a' TO 'z'; UPDATE {t} SET m = 'z';
               ALTER TYPE {t}_mood RENAME VALUE 'z' TO 'a'""",
        ),
        (
            "SELECT",
            "ALTER TABLE {t} ADD m {t}_mood; UPDATE {t} SET m = 'a'; ALTER TYPE {t}_mood RENAME VALUE 'a' TO 'z'",
        ),
        (
            "ALTER TABLE {t} ADD m {t}_pair",
            """ALTER TYPE {t}_pair ADD ATTRIBUTE y int; UPDATE {t} SET m = (1, 2);
               ALTER TYPE {t}_pair DROP ATTRIBUTE y""",
        ),
    ],
    ids=["label_and_back", "new_column", "attribute_and_back"],
)
def test_a_type_that_changes_after_rows_of_the_same_transaction_has_its_last_form(stack, before, change):
    types = "CREATE TYPE {t}_mood AS ENUM ('a'); CREATE TYPE {t}_pair AS (x int)"
    add_pair(stack, f"{types}; {ROWS}; {before}")
    on_pair(stack, "INSERT INTO {t} VALUES (4)")
    on_pair(stack, change)
    assert_pair_equal(stack, "SELECT id, v, m::text FROM {t}")


def test_a_hashed_column_is_copied_again_only_when_its_text_changes(stack):
    definition = """CREATE TABLE {t} (k timestamp PRIMARY KEY, s varchar(3), v int);
                    INSERT INTO {t} VALUES ('2026-01-01', 'a', 1), ('2026-01-02', 'b', 2)"""
    add_pair(stack, definition, mask='{"k": "sha256", "s": "sha256"}')
    on_pair(stack, "ALTER TABLE {t} ALTER s TYPE text")
    assert generations(stack) == [0, 0]
    on_pair(stack, "SET LOCAL timezone = 'UTC'; ALTER TABLE {t} ALTER k TYPE timestamptz")
    on_pair(stack, "DELETE FROM {t} WHERE v = 1")
    assert generations(stack) == [1, 1]
    assert [verify(stack, table)["matches"] for table in PAIR] == [True, True]


def test_the_default_of_an_empty_partition_is_not_shown_for_the_others_rows(stack):
    other = "CREATE TABLE {t}_2 (id int NOT NULL); ALTER TABLE {t}_2 ADD v text DEFAULT 'other'"
    add_pair(stack, f"{PARTED}; {other}")
    on_pair(
        stack,
        """ALTER TABLE {t} ADD v text; ALTER TABLE {t} ATTACH PARTITION {t}_2 FOR VALUES FROM (10) TO (20);
           INSERT INTO {t} VALUES (11, 'own'); ALTER TABLE {t} ADD w int DEFAULT 7""",
    )
    assert_pair_equal(stack)
    assert generations(stack) == [0, 0]


def test_a_filter_is_applied_anew_when_its_column_gets_another_collation(stack):
    if not stack.value("SELECT count(*) FROM pg_collation WHERE collname = 'en-x-icu'"):
        pytest.skip("this server has no ICU")
    add_pair(stack, ROWS.replace("v text", 'v text COLLATE "C"') + FULL, row_filter="v < 'b'")
    on_pair(stack, 'ALTER TABLE {t} ALTER v TYPE text COLLATE "en-x-icu"')
    assert_pair_equal(stack, "SELECT * FROM {t} WHERE v < 'b'")


@pytest.mark.parametrize("condition", ["wanted(id, 0)", "id >>> 0"])
def test_a_filter_is_applied_anew_only_when_its_function_gets_another_body(stack, condition):
    function = "FUNCTION wanted(id int, other int) RETURNS bool IMMUTABLE RETURN id > {}"
    both = (
        f"CREATE {function.format(1)}; CREATE OPERATOR >>> (FUNCTION = wanted, LEFTARG = int, RIGHTARG = int)"
    )
    stack.sql(both)
    add_pair(stack, ROWS, row_filter=condition)
    stack.sql(f"DROP FUNCTION wanted CASCADE; {both}")
    stack.sql(f"CREATE OR REPLACE {function.format(1)}")
    assert generations(stack) == [0, 0]
    stack.sql(f"CREATE OR REPLACE {function.format(2)}")
    assert_pair_equal(stack, f"SELECT * FROM {{t}} WHERE {condition}")


@pytest.mark.parametrize(
    "body",
    [
        "RETURN middle(id)",
        """LANGUAGE sql AS 'SELECT Public . "middle" (id)'""",
        "LANGUAGE plpgsql SET search_path = public AS 'BEGIN RETURN MIDDLE(id) OR id < 0 AND wanted(1); END'",
    ],
    ids=["parsed", "qualified", "on_its_path"],
)
def test_a_filter_is_applied_anew_when_a_function_that_it_calls_indirectly_changes(stack, body):
    function = "CREATE OR REPLACE FUNCTION {}(id int) RETURNS bool IMMUTABLE {}"
    stack.sql(function.format("innermost", "RETURN id > 1"))
    stack.sql(function.format("middle", "LANGUAGE sql AS 'SELECT public.innermost(id)'"))
    stack.sql(function.format("wanted", body))
    add_pair(stack, ROWS, row_filter="wanted(id)")
    stack.sql(function.format("unrelated", "RETURN true"))
    stack.sql("CREATE SCHEMA other; " + function.format("other.middle", "RETURN true"))
    assert generations(stack) == [0, 0]
    stack.sql(function.format("innermost", "RETURN id > 2"))
    assert_pair_equal(stack, "SELECT * FROM {t} WHERE wanted(id)")


REPAIRED = "SELECT FROM bq_cdc.events WHERE event = 'repair_complete' AND table_name = %s"


def test_a_row_that_is_written_while_its_partition_is_detached_concurrently_leaves_with_it(stack):
    add_pair(stack, PARTED)
    with stack.pg.connect() as writer, stack.pg.connect() as detacher, ThreadPoolExecutor() as pool:
        for table in PAIR:
            writer.execute(f"BEGIN; INSERT INTO {table} VALUES (2)")
            detaching = pool.submit(
                detacher.execute, f"ALTER TABLE {table} DETACH PARTITION {table}_1 CONCURRENTLY"
            )
            try:
                until(
                    lambda table=table: stack.sql(REPAIRED, [table]),
                    "the partition's rows to leave BigQuery",
                )
            finally:
                writer.execute("COMMIT")
            detaching.result()
    assert_pair_equal(stack)


def test_a_copy_whose_snapshot_has_become_too_old_stops(make_stack):
    stack = make_stack(SMALL_RANGES)
    if not stack.value("SELECT current_setting('old_snapshot_threshold', true)"):
        pytest.skip("this server has no old_snapshot_threshold")
    # With zero, a snapshot is too old after five seconds.
    stack.sql("ALTER SYSTEM SET old_snapshot_threshold = 0")
    stack.pg.stop()
    stack.pg.start()
    fill(stack)
    with held_copy(stack):
        add(stack, "t", "append_only", sync=False)
    began = stack.value("SELECT now()")
    stack.sql("DELETE FROM t WHERE id % 2 = 0")
    until(lambda: stack.value("SELECT now() > %s + interval '6 s'", [began]), "the snapshot to be too old")
    stack.sql("VACUUM t")
    stack.emulator.clear_faults()
    assert "bq_cdc.resync" in stopped(stack, "t", "old_snapshot_threshold")["hint"]
    assert stack.complete_generations("t") == []
    # Postgres would also end the new copy, or the wait for it, after five seconds.
    stack.sql("ALTER SYSTEM RESET old_snapshot_threshold")
    stack.pg.stop()
    stack.pg.start()
    stack.sql("SELECT bq_cdc.resync('t')")
    stack.sync()
    assert verify(stack, "t")["matches"]


@pytest.mark.parametrize("is_atomic", [True, False])
def test_columns_that_swap_names_which_bigquery_spells_alike_keep_their_values(stack, is_atomic):
    add_pair(
        stack,
        'CREATE TABLE {t} (id int PRIMARY KEY, "net.total" int, net_total int); INSERT INTO {t} VALUES (1, 10, 20)',
    )
    steps = ["net_total TO other", '"net.total" TO net_total', 'other TO "net.total"']
    renames = [f"ALTER TABLE {{t}} RENAME {step}" for step in steps]
    for statement in ["; ".join(renames)] if is_atomic else renames:
        on_pair(stack, statement)
    on_pair(stack, "INSERT INTO {t} VALUES (2, 30, 40)")
    source = 'SELECT id, net_total, "net.total" AS net_total_2 FROM {t}'
    assert_pair_equal(stack, source)
    stack.sql("SELECT bq_cdc.compact('history')")
    assert bag(stack.bq.list_rows("history_compacted")) == bag(stack.rows(source.replace("{t}", "history")))


LOGS = {
    "no_key": ("CREATE TABLE t (id int, v text)", "SELECT", "t"),
    "deferrable_key": ("CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, v text)", "SELECT", "t"),
    "dropped_index": (
        """CREATE TABLE t (id int PRIMARY KEY, v text NOT NULL); CREATE UNIQUE INDEX by_v ON t (v);
           ALTER TABLE t REPLICA IDENTITY USING INDEX by_v""",
        "DROP INDEX by_v",
        "t",
    ),
    "new_partition": (
        """CREATE TABLE t (id int, v text) PARTITION BY LIST (id); CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1);
           ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE t_1 REPLICA IDENTITY FULL""",
        "CREATE TABLE t_2 PARTITION OF t DEFAULT",
        "t_2",
    ),
}


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("no_key", "UPDATE t SET v = 'new' WHERE id = 2"),
        *((kind, "DELETE FROM t WHERE id = 2") for kind in LOGS),
    ],
)
def test_a_change_that_does_not_say_which_row_it_means_stops_a_history(stack, kind, change):
    definition, then, part = LOGS[kind]
    stack.sql(f"{definition}; INSERT INTO t VALUES (1, 'a')")
    add(stack, "t", "append_only")
    stack.sql(then)
    stack.sql("INSERT INTO t VALUES (2, 'b')")
    assert_equal(stack, "t")
    before = stack.history("t")

    stack.sql(change)
    stack.sql("INSERT INTO t VALUES (3, 'c')")
    fix = f"ALTER TABLE public.{part} REPLICA IDENTITY FULL;"
    assert fix in stopped(stack, "t", "which row")["hint"]
    assert len(events(stack, "gap")) == 1
    stack.sidecar.kill()
    stack.sidecar.start()
    end = stack.value("SELECT pg_current_wal_lsn()")
    holds_no_wal = "SELECT confirmed_flush_lsn >= %s::pg_lsn FROM pg_replication_slots"
    until(lambda: stack.value(holds_no_wal, [end]), "the slot to move on")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.2 s')")
    assert stack.history("t") == before

    stack.sql(fix)
    stack.sync()
    stack.sql("DELETE FROM t WHERE id = 3")
    assert_equal(stack, "t")


def test_resync_copies_such_a_history_without_a_replica_identity(stack):
    stack.sql("CREATE TABLE t (id int); INSERT INTO t VALUES (1), (2)")
    add(stack, "t", "append_only")
    stack.sql("DELETE FROM t WHERE id = 1")
    assert "bq_cdc.resync" in stopped(stack, "t", "which row")["hint"]
    stack.sql("SELECT bq_cdc.resync('t')")
    assert_equal(stack, "t")
    stack.sql("DELETE FROM t; SELECT bq_cdc.resync('t')")
    assert_equal(stack, "t")
