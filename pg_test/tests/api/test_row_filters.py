"""row_filter: which rows are sent, and what happens when the filter changes or fails."""

from support import PAIR, add, add_pair, changes, events, generation, generations, is_copied, on_pair
from support.choosing import assert_holds, everything_shown, refusal, stopped
from support.faults import ABSENT_STANDBY, PATIENT, invisible_commit, unacknowledged, wait_for_rows

from harness.wait import until

TABLE = "CREATE TABLE {t} (id int PRIMARY KEY, region text, body text); ALTER TABLE {t} REPLICA IDENTITY FULL"
BIG = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 400) g)"


def assert_pair_holds(stack, condition):
    for table in PAIR:
        assert_holds(stack, table, f"SELECT * FROM {{t}} WHERE {condition}")


def streamed(stack, table="history"):
    """The changes in a history, without its copies."""
    rows = [row for row in stack.history(table) if row["id"] is not None and not is_copied(row)]
    return changes(rows, "id")


def test_rows_enter_and_leave_in_the_copy_and_in_the_stream(stack):
    rows = f"(1, 'eu', 'a'), (2, 'us', {BIG}), (3, 'eu', 'c'), (4, NULL, 'd'), (5, 'us', 'OUTSIDE')"
    add_pair(stack, f"{TABLE}; INSERT INTO {{t}} VALUES {rows}", row_filter="region = 'eu' -- only Europe")
    assert_pair_holds(stack, "region = 'eu'")
    assert stack.complete_generations("history") == [0]
    on_pair(
        stack,
        """INSERT INTO {t} VALUES (6, 'eu'), (7, 'us');
        UPDATE {t} SET region = 'eu' WHERE id = 2;
        UPDATE {t} SET region = 'us', body = 'OUTSIDE' WHERE id = 1;
        UPDATE {t} SET body = 'b' WHERE id IN (3, 4);
        DELETE FROM {t} WHERE id IN (5, 6)""",
    )
    assert_pair_holds(stack, "region = 'eu'")
    assert streamed(stack) == [
        ("INSERT", 6), ("INSERT", 2), ("DELETE", 1), ("UPDATE-DELETE", 3), ("UPDATE-INSERT", 3), ("DELETE", 6)
    ]  # fmt: skip
    assert "OUTSIDE" not in repr(stack.history("history"))

    on_pair(stack, "ALTER TABLE {t} RENAME region TO zone")
    on_pair(stack, "INSERT INTO {t} (id, zone) VALUES (8, 'eu'), (9, 'us')")
    assert generations(stack) == [0, 0]
    assert streamed(stack)[6:] == [("INSERT", 8)]


def test_a_filter_on_the_key_needs_no_full_identity_and_serves_partitions_of_any_column_order(stack):
    stack.sql("""
        CREATE TYPE tier AS ENUM ('free', 'paid');
        CREATE FUNCTION is_even(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1 % 2 = 0; END';
        CREATE FUNCTION is_small(int) RETURNS boolean IMMUTABLE LANGUAGE sql AS 'SELECT $1 < (SELECT 1000)'""")
    tree = f"""
        CREATE TABLE {{t}} (id int, tier tier, body text, PRIMARY KEY (id, tier)) PARTITION BY RANGE (id);
        CREATE TABLE {{t}}_1 PARTITION OF {{t}} FOR VALUES FROM (0) TO (100);
        CREATE TABLE {{t}}_2 (body text, gone int, tier tier NOT NULL, id int NOT NULL);
        ALTER TABLE {{t}}_2 DROP gone;
        ALTER TABLE {{t}} ATTACH PARTITION {{t}}_2 DEFAULT;
        INSERT INTO {{t}} SELECT g, 'paid', {BIG} FROM unnest('{{1, 2, 101, 102, 2000}}'::int[]) g"""
    condition = "is_even(id) AND is_small(id) AND tier IN ('paid')"
    add_pair(stack, tree, row_filter=condition)
    assert_pair_holds(stack, condition)
    on_pair(
        stack, "UPDATE {t} SET id = id + 3 WHERE id IN (1, 101); UPDATE {t} SET tier = 'free' WHERE id = 102"
    )
    on_pair(stack, "UPDATE {t} SET id = 200 WHERE id = 2; INSERT INTO {t} VALUES (6, 'paid'), (7, 'paid')")
    on_pair(stack, "UPDATE {t} SET body = 'short' WHERE id IN (6, 7)")
    assert_pair_holds(stack, condition)
    assert sorted(row["id"] for row in stack.physical("mirror")) == [4, 6, 104, 200]


def test_a_filter_that_cannot_work_is_refused_at_the_call(stack):
    stack.sql("""
        CREATE TABLE t (id int PRIMARY KEY, region text, at timestamptz);
        CREATE FUNCTION loose(int) RETURNS boolean LANGUAGE sql AS 'SELECT $1 > 0'""")
    for text, words in {
        "region = 'eu'": "ALTER TABLE public.t REPLICA IDENTITY FULL;",
        "id > random()": "immutable",
        "at > now()": "immutable",
        "at::date > '2020-01-01'": "immutable",
        "loose(id)": "immutable",
        "current_user = 'x'": "immutable",
        "id IN (SELECT 1)": "subquery in row filter",
        "count(*) > 1": "aggregate",
        "generate_series(1, id) = 1": "set-returning",
        "id": "must be type boolean",
        "nope = 1": '"nope" does not exist',
        "t IS NULL": '"t" does not exist',
        "t.* IS NULL": "cannot be used",
        "ctid IS NULL": '"ctid" does not exist',
        "id = $1": "no parameter",
        "nope(id)": "function nope(integer) does not exist",
        "": "one expression",
        "true; SELECT 1": "syntax error",
        "true) OR (true": "syntax error",
        "true, false": "one expression",
        "true FROM t": "one expression",
        "true WHERE false": "one expression",
        "true ORDER BY 1": "one expression",
        "id > 1 oops": "one expression",
        "id > " + "1" * 70_000: "up to 65536 bytes",
    }.items():
        assert words in refusal(stack, "SELECT bq_cdc.add_table('t', row_filter => %s)", [text])[1], text
    assert stack.sql("SELECT * FROM bq_cdc.tables") == []

    # A constant means what it meant in the caller's session.
    stack.sql("ALTER TABLE t REPLICA IDENTITY FULL; SET DateStyle = 'SQL, DMY'; SET TimeZone = 'Asia/Tokyo'")
    stack.sql("INSERT INTO t VALUES (1, '', '2020-01-31 14:59Z'), (2, '', '2020-01-31 15:00Z')")
    stack.sql("SELECT bq_cdc.add_table('t', row_filter => $$t.at >= '01/02/2020'$$); RESET ALL")
    assert_holds(stack, "t", "SELECT * FROM t WHERE id = 2")


def test_a_filter_that_raises_stops_only_its_table_and_another_loses_nothing(stack):
    stack.sql("CREATE TABLE other (id int PRIMARY KEY)")
    add(stack, "other", "append_only", sync=False)
    add_pair(stack, TABLE, row_filter="region::int > 0")
    on_pair(stack, "INSERT INTO {t} VALUES (1, '1'), (2, '0'), (3, 'SECRET'), (4, '4')")
    on_pair(stack, "INSERT INTO {t} VALUES (5, '5'); DELETE FROM {t} WHERE id = 3")
    for table in PAIR:
        assert "alter_table" in stopped(stack, table, "raised invalid_text_representation")["hint"]
    stack.sql("INSERT INTO other VALUES (1)")
    wait_for_rows(stack, "other", 1)
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0')")

    # The copy meets such a row too.
    stack.sql(TABLE.replace("{t}", "late") + "; INSERT INTO late VALUES (1, 'SECRET')")
    stack.sql("SELECT bq_cdc.add_table('late', row_filter => 'region::int > 0')")
    stopped(stack, "late", "raised invalid_text_representation")
    assert "SECRET" not in everything_shown(stack)

    for table in [*PAIR, "late"]:
        stack.sql(
            "SELECT bq_cdc.alter_table(%s, old_rows => 'keep', row_filter => $$region <> '0'$$)", [table]
        )
    assert_pair_holds(stack, "region <> '0'")
    assert streamed(stack) == [("INSERT", 1), ("INSERT", 3), ("INSERT", 4), ("INSERT", 5), ("DELETE", 3)]
    assert len(stack.physical("other")) == 1 and events(stack, "gap") == []


def test_a_filter_that_loses_what_it_needs_or_never_ends_stops_its_table(stack):
    stack.sql("""
        CREATE FUNCTION good(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN true; END';
        CREATE FUNCTION slow(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(3600); RETURN true; END'""")
    cases = {
        "a": ("good(id)", "DROP FUNCTION good", "function public.good(integer) does not exist"),
        "b": ("region IS NULL", "ALTER TABLE b DROP region", "a column that has been dropped"),
        "c": ("region IS NULL", "ALTER TABLE c REPLICA IDENTITY DEFAULT", 'does not cover column "region"'),
        "d": ("slow(id)", "SELECT", "more than bq_cdc.max_filter_time"),
    }
    for table, (condition, _, _) in cases.items():
        stack.sql(TABLE.replace("{t}", table))
        stack.sql("SELECT bq_cdc.add_table(%s, 'append_only', row_filter => %s)", [table, condition])
    stack.sync()
    for table, (_, damage, words) in cases.items():
        stack.sql(f"{damage}; INSERT INTO {table} VALUES (1), (2); DELETE FROM {table} WHERE id = 1")
        stopped(stack, table, words)
    for table in cases:
        stack.sql("SELECT bq_cdc.alter_table(%s, old_rows => 'keep', row_filter => 'id > 0')", [table])
    stack.sync(120)
    for table in cases:
        assert streamed(stack, table) == [("INSERT", 1), ("INSERT", 2), ("DELETE", 1)], table
    assert stack.complete_generations("c") == [0, 1]
    assert events(stack, "gap") == []


def test_a_filter_that_fails_after_it_was_replaced_loses_nothing(make_stack):
    stack = make_stack({"bq_cdc.max_filter_time": "1min"})
    stack.sql("""
        CREATE FUNCTION held(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RAISE division_by_zero; END';
        CREATE TABLE history (id int PRIMARY KEY)""")
    stack.sql("SELECT bq_cdc.add_table('history', 'append_only', row_filter => 'held(id)')")
    stack.sync()
    with stack.pg.connect() as holder:
        holder.execute("SELECT pg_advisory_lock(1)")
        stack.sql("INSERT INTO history VALUES (1)")
        until(
            lambda: stack.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"),
            "the filter",
        )
        stack.sql("SELECT bq_cdc.alter_table('history', old_rows => 'keep', row_filter => 'id > 0')")
    stack.sync()
    assert (streamed(stack), events(stack, "gap")) == ([("INSERT", 1)], [])


def test_a_history_waits_for_a_filter_that_works_however_many_it_takes(stack):
    stack.sql(TABLE.replace("{t}", "history"))
    stack.sql("SELECT bq_cdc.add_table('history', 'append_only', row_filter => 'region::int > 0')")
    stack.sync()
    stack.sql("INSERT INTO history VALUES (1, 'eu'), (2, '2'); DELETE FROM history WHERE id = 1")
    stopped(stack, "history", "raised invalid_text_representation")
    stack.sql("SELECT bq_cdc.alter_table('history', old_rows => 'keep', row_filter => '1 / (id - 1) > 0')")
    stopped(stack, "history", "raised division_by_zero")
    stack.sql("SELECT bq_cdc.alter_table('history', old_rows => 'keep', row_filter => 'id > 0')")
    assert_holds(stack, "history", "SELECT * FROM history")
    assert streamed(stack) == [("INSERT", 1), ("INSERT", 2), ("DELETE", 1)]
    assert (stack.table("history")["generation"], events(stack, "gap")) == (1, [])


def test_resync_gives_up_only_the_changes_before_it_that_cannot_be_sent(stack):
    add_pair(stack, TABLE, row_filter="region::int > 0")
    on_pair(stack, "INSERT INTO {t} VALUES (1, 'eu'), (2, '2'); DELETE FROM {t} WHERE id = 1")
    for table in PAIR:
        assert "bq_cdc.resync" in stopped(stack, table, "raised invalid_text_representation")["hint"]
    on_pair(stack, "SELECT bq_cdc.resync('{t}')")
    assert_pair_holds(stack, "true")
    assert stack.sql("SELECT table_name FROM bq_cdc.events WHERE event = 'gap'") == [("history",)]

    stack.sql("INSERT INTO history VALUES (3, 'us')")
    stopped(stack, "history", "raised invalid_text_representation")
    stack.sql("SELECT bq_cdc.alter_table('history', old_rows => 'keep', row_filter => 'id > 0')")
    stack.sync()
    assert (streamed(stack), len(events(stack, "gap"))) == ([("INSERT", 3)], 1)


def test_a_replay_judges_what_was_sent_by_the_filter_of_its_commit(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    stack.sql("CREATE TABLE history (id int PRIMARY KEY)")
    stack.sql("SELECT bq_cdc.add_table('history', 'append_only', row_filter => 'id % 2 = 0')")
    stack.sync()
    with unacknowledged(stack):
        stack.sql("INSERT INTO history SELECT generate_series(1, 6)")
    stack.sidecar.kill()
    stack.sql("INSERT INTO history VALUES (7), (8)")
    with stack.pg.connect() as long, long.transaction():
        long.execute("INSERT INTO history VALUES (9), (10)")
        stack.sql("SELECT bq_cdc.alter_table('history', old_rows => 'keep', row_filter => 'id % 3 = 0')")
    stack.sql(
        "SELECT bq_cdc.alter_table('history', reset => '{row_filter}'); INSERT INTO history VALUES (11)"
    )
    stack.pg.restart()
    stack.sidecar.start()
    assert_holds(stack, "history", "SELECT * FROM history")
    assert streamed(stack) == [("INSERT", id) for id in (2, 4, 6, 8, 9, 11)]


def test_transactions_that_straddle_a_change_of_filter_end_up_under_the_new_one(make_stack):
    stack = make_stack(ABSENT_STANDBY)
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY)", row_filter="id % 2 = 0")
    both = "INSERT INTO mirror VALUES {0}; INSERT INTO history VALUES {0}"
    with stack.pg.connect() as long, long.transaction():
        long.execute(both.format("(2), (3)"))
        on_pair(stack, "SELECT bq_cdc.alter_table('{t}', old_rows => 'keep', row_filter => 'id % 3 = 0')")
        assert generations(stack) == [1, 1]
    assert_pair_holds(stack, "id % 3 = 0")
    assert [generation(row) for row in stack.history("history") if row["id"] == 3] == [1]

    # Its rows are decoded under a catalog that lacks the new filter's function.
    with stack.pg.connect() as long, long.transaction():
        long.execute(both.format("(5), (6)"))
        stack.sql("CREATE FUNCTION fifth(int) RETURNS boolean IMMUTABLE LANGUAGE sql RETURN $1 % 5 = 0")
        on_pair(stack, "SELECT bq_cdc.alter_table('{t}', old_rows => 'keep', row_filter => 'fifth(id)')")
        stack.sync()
    assert_pair_holds(stack, "id % 5 = 0")

    # It commits before the change, and no snapshot sees it until the new copy has begun.
    before = generations(stack)
    with invisible_commit(stack, both.format("(7), (10)")):
        on_pair(stack, "SELECT bq_cdc.alter_table('{t}', old_rows => 'keep', row_filter => 'id % 7 = 0')")
        until(lambda: [stack.table(table)["generation"] - 1 for table in PAIR] == before, "the new copies")
    assert_pair_holds(stack, "id % 7 = 0")
    assert events(stack, "gap") == []
