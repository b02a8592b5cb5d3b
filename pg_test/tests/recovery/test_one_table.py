"""Inside Postgres, what is wrong with one value, filter or lock stops its own table, and is named."""

from datetime import UTC, datetime

import pytest
from support import (
    PAIR,
    add,
    add_pair,
    assert_in_step,
    assert_pair_in_step,
    changes,
    events,
    generations,
    on_pair,
)
from support.choosing import assert_holds, said, stopped
from support.faults import wait_for_rows

from harness import workspace
from harness.wait import until


@pytest.fixture
def stack(stack):
    stack.sql("CREATE TABLE bystander (id serial PRIMARY KEY)")
    add(stack, "bystander", "append_only")
    return stack


def assert_others_go_on(stack):
    wait_for_rows(stack, "bystander", stack.value("INSERT INTO bystander DEFAULT VALUES RETURNING id"))
    assert stack.table("bystander")["generation"] == 0


@pytest.mark.parametrize(
    ("column", "value"),
    [("mood", "'gone'"), ("mood[]", "'{gone}'"), ("feeling", "ROW('gone')")],
    ids=["plain", "array", "row"],
)
@pytest.mark.parametrize(
    "mend",
    ["resync('{t}')", "alter_table('{t}', old_rows => 'keep', exclude_columns => '{v}')"],
    ids=["resync", "exclude"],
)
def test_a_value_that_cannot_be_printed_stops_its_table(stack, column, value, mend):
    stack.sql("CREATE TYPE mood AS ENUM ('fine', 'gone'); CREATE TYPE feeling AS (m mood)")
    # A label is deleted by hand, as people do since Postgres cannot drop one.
    stack.sql(
        f"CREATE TABLE poison AS SELECT {value}::{column} AS v; DELETE FROM pg_enum WHERE enumlabel = 'gone'"
    )
    add_pair(stack, f"CREATE TABLE {{t}} (id int PRIMARY KEY, v {column})")
    on_pair(
        stack,
        "INSERT INTO {t} VALUES (1); INSERT INTO {t} SELECT 2, v FROM poison; INSERT INTO {t} VALUES (3)",
    )
    for table in PAIR:
        stopped(stack, table, 'its column "v" cannot be turned into text')
    assert_others_go_on(stack)
    stack.sql("ALTER TABLE poison ADD id serial PRIMARY KEY; SELECT bq_cdc.add_table('poison')")
    stopped(stack, "poison", 'cannot copy the table: A value of its column "v"')

    stack.sql("SELECT bq_cdc.remove_table('poison')")
    on_pair(stack, "DELETE FROM {t} WHERE id = 2")
    on_pair(stack, f"SELECT bq_cdc.{mend}")
    stack.sync()
    assert [stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table]) for table in PAIR] == [True, True]
    assert len(events(stack, "gap")) == 1 + ("resync" in mend), "one is the unfinished copy's"


@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        ("PERFORM pg_current_xact_id()", "took a transaction id"),
        (
            "LOOP BEGIN PERFORM pg_sleep(60); EXCEPTION WHEN query_canceled THEN END; END LOOP",
            "max_filter_time",
        ),
        ("PERFORM set_config('exit_on_error', 'on', true); PERFORM 1 / (id - id)", "a fatal error"),
    ],
    ids=["xid", "endless", "fatal"],
)
def test_a_filter_that_ends_the_decoder_stops_its_table_and_another_loses_nothing(stack, misdeed, words):
    stack.sql(f"""
        CREATE TABLE t (id int PRIMARY KEY);
        CREATE FUNCTION f(id int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
            AS $$BEGIN IF id = 2 THEN {misdeed}; END IF; RETURN true; END$$;
        SELECT bq_cdc.add_table('t', 'append_only', row_filter => 'f(id)')""")
    stack.sync()
    stack.sql("INSERT INTO t VALUES (1), (2), (3)")
    assert "alter_table" in stopped(stack, "t", words)["hint"]
    assert_others_go_on(stack)
    stack.sql("SELECT bq_cdc.alter_table('t', old_rows => 'keep', row_filter => 'id > 0')")
    assert_in_step(stack, "t")
    assert changes(stack.history("t"), "id")[:3] == [("INSERT", id) for id in (1, 2, 3)]
    assert events(stack, "gap") == []


@pytest.mark.parametrize("capture", ["wal", "full"])
def test_a_filter_that_never_ends_in_a_copy_stops_its_table_and_frees_its_lock(stack, capture):
    stack.sql("""
        CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
        CREATE FUNCTION f(id int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN LOOP BEGIN PERFORM pg_sleep(60); EXCEPTION WHEN query_canceled THEN END; END LOOP; END'""")
    stack.sql("SELECT bq_cdc.add_table('t', row_filter => 'f(id)', capture => %s)", [capture])
    stopped(stack, "t", "max_filter_time")
    stack.sql("SET LOCAL lock_timeout = '5 s'; ALTER TABLE t ADD v int")
    stack.sql("SELECT bq_cdc.alter_table('t', old_rows => 'keep', row_filter => 'id > 0')")
    assert_in_step(stack, "t")


def test_a_filter_leaves_no_lock_behind(stack):
    stack.sql("""
        CREATE TABLE t (id int PRIMARY KEY);
        CREATE FUNCTION f(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_lock(1); RETURN true; END';
        SELECT bq_cdc.add_table('t', row_filter => 'f(id)')""")
    stack.sync()
    stack.sql("INSERT INTO t VALUES (1)")
    assert_in_step(stack, "t")
    assert stack.value("SELECT pg_try_advisory_lock(1)")


@pytest.mark.parametrize("maintenance", ["REINDEX TABLE {t}", "CLUSTER {t} USING {t}_pkey"])
def test_a_locked_table_with_large_values_waits_alone_and_goes_on_by_itself(stack, maintenance):
    add_pair(
        stack,
        """CREATE TABLE {t} (id int PRIMARY KEY, n int, body text); ALTER TABLE {t} ALTER body SET STORAGE EXTERNAL;
           INSERT INTO {t} VALUES (1, 0, repeat('x', 10000))""",
    )
    stack.sidecar.stop()
    on_pair(stack, "UPDATE {t} SET n = 1")
    with stack.pg.connect() as holder, holder.transaction():
        for table in PAIR:
            holder.execute(maintenance.replace("{t}", table))
        stack.sidecar.start()
        for table in PAIR:
            hint = stopped(stack, table, "waits for an exclusive lock")["hint"]
            assert stack.sql(hint.partition("run: ")[2]) == [(holder.info.backend_pid,)]
        assert_others_go_on(stack)
    assert_pair_in_step(stack)
    assert (generations(stack), events(stack, "gap")) == ([0, 0], [])


def test_a_row_of_a_locked_tables_type_stops_only_the_table_that_holds_it(stack):
    stack.sql("CREATE TABLE address (street text); CREATE TABLE t (id int PRIMARY KEY, home address)")
    add(stack, "t")
    stack.sidecar.stop()
    # A wait for each of these would take the others minutes.
    stack.sql("INSERT INTO t SELECT g, ROW('Main')::address FROM generate_series(1, 5000) g")
    stack.sql(
        "DO $$BEGIN FOR n IN 1..1000 LOOP INSERT INTO t VALUES (-n, ROW('Main')); COMMIT; END LOOP; END$$"
    )
    with stack.pg.connect() as holder, holder.transaction():
        holder.execute("LOCK address")
        stack.sidecar.start()
        stopped(stack, "t", "lock_not_available")
        assert_others_go_on(stack)
    assert_in_step(stack, "t")


def test_commits_under_a_replication_origin_have_this_servers_time(stack):
    stack.sql("SELECT pg_replication_origin_create('o'); SELECT pg_replication_origin_session_setup('o')")
    bounds = []
    for setup in ["", "", "SELECT pg_replication_origin_xact_setup('0/1', '2001-01-01');"]:
        bounds.append(datetime.now(UTC))
        stack.sql(f"{setup} INSERT INTO bystander DEFAULT VALUES")
    bounds.append(datetime.now(UTC))
    stack.sync()
    times = [row["_etl_source_timestamp"] for row in stack.history("bystander")]
    assert [bounds[n] <= time <= bounds[n + 1] for n, time in enumerate(times)] == [True] * 3


def in_database(stack, name, statement):
    with stack.pg.connect(name) as connection:
        connection.execute(statement)
        assert connection.execute("SELECT bq_cdc.wait_for_sync()").fetchone() == (True,)
        return connection.execute("SELECT detail FROM bq_cdc.events WHERE event = 'gap'").fetchall()


def new_database(stack, options=""):
    stack.sql(f"CREATE DATABASE shop {options}")
    with stack.pg.connect("shop") as connection:
        connection.execute("CREATE EXTENSION bq_cdc; CREATE TABLE t (id int PRIMARY KEY)")
        connection.execute("SELECT bq_cdc.set_destination(%s, 'shop')", [stack.bq.project])
    in_database(stack, "shop", "SELECT bq_cdc.add_table('t')")


def test_wal_that_cannot_be_decoded_is_a_gap_and_a_new_copy(stack):
    new_database(stack)
    stack.sidecar.stop()
    with stack.pg.connect("shop") as connection:
        connection.execute("INSERT INTO t VALUES (1)")
    (directory := stack.pg.directory / "fast").mkdir()
    workspace.give_to_server(directory)
    stack.sql(f"CREATE TABLESPACE fast LOCATION '{directory}'")
    stack.sql("ALTER DATABASE shop SET TABLESPACE fast")
    stack.sidecar.start()
    ((gap,),) = in_database(stack, "shop", "INSERT INTO t VALUES (2)")
    assert "cannot be decoded" in gap
    assert stack.bq.query("SELECT COUNT(*) AS n FROM shop.t") == [{"n": 2}]


@pytest.mark.parametrize(
    ("encoding", "name"), [("WIN1252", "сайт"), ("SQL_ASCII", "café"), ("EUC_JP", "注文")]
)
def test_a_database_may_have_a_name_that_its_own_encoding_cannot_read(stack, encoding, name):
    new_database(stack, f"TEMPLATE template0 ENCODING '{encoding}'")
    stack.sql(f'ALTER DATABASE shop RENAME TO "{name}"')
    assert in_database(stack, name, "INSERT INTO t VALUES (1)") == []
    assert stack.bq.query("SELECT id FROM shop.t") == [{"id": 1}]


def test_a_filter_follows_the_renames_of_what_it_names(stack):
    stack.sql("""
        CREATE SCHEMA desk; CREATE TYPE desk.state AS ENUM ('it''s open', 'shut');
        CREATE FUNCTION desk.state(int, int) RETURNS bool IMMUTABLE LANGUAGE sql RETURN $1 > $2;
        CREATE OPERATOR desk.>>> (FUNCTION = desk.state, LEFTARG = int, RIGHTARG = int);
        CREATE COLLATION desk."Plain" FROM "C";
        CREATE TABLE t (id int PRIMARY KEY, s desk.state, note text); ALTER TABLE t REPLICA IDENTITY FULL""")
    condition = """s = '{open}' AND {schema}.{function}(id, 0) AND id OPERATOR({schema}.>>>) 0
                   AND note COLLATE {schema}."Plain" = 'desk.state'"""
    give = "SELECT bq_cdc.{}('t', row_filter => %s)"
    stack.sql(
        give.format("add_table"), [condition.format(open="it''s open", schema="desk", function="state")]
    )
    stack.sync()
    stack.sidecar.stop()
    renames = ['ALTER SCHEMA desk RENAME TO "Help Desk"', 'ALTER TYPE "Help Desk".state RENAME TO status',
               'ALTER FUNCTION "Help Desk".state RENAME TO above']  # fmt: skip
    for id, rename in enumerate(renames, start=1):
        stack.sql(rename)
        stack.sql(f"INSERT INTO t VALUES ({id}, 'it''s open', 'desk.state'), (1{id}, 'shut', 'desk.state')")
    stack.sidecar.start()
    assert_holds(stack, "t", "SELECT * FROM t WHERE id < 10")
    anew = condition.format(open="it''s open", schema='"Help Desk"', function="above")
    assert "no new copy" in said(stack, give.format("alter_table"), [anew])
    assert stack.table("t")["generation"] == 0

    stack.sql("""ALTER TYPE "Help Desk".status RENAME VALUE 'it''s open' TO 'active'""")
    assert_holds(stack, "t", "SELECT * FROM t WHERE id < 10")
    until(
        lambda: """'active'::"Help Desk".status""" in stack.pg.run("pg_dump").replace("\\", ""),
        "a dump to have the new names",
    )


@pytest.mark.parametrize("is_noticed", [False, True])
def test_a_filter_follows_its_column_to_a_new_enum(stack, is_noticed):
    stack.sql("""
        CREATE TYPE status AS ENUM ('open', 'shut', 'junk');
        CREATE TABLE t (id int PRIMARY KEY, s status); ALTER TABLE t REPLICA IDENTITY FULL;
        SELECT bq_cdc.add_table('t', row_filter => $$s = 'open'$$)""")
    stack.sync()
    stored = "SELECT filter->>'expression' FROM bq_cdc.sources WHERE added_as = 'public.t'"
    stack.sql("ALTER TYPE status RENAME TO old; CREATE TYPE status AS ENUM ('open', 'shut')")
    until(lambda: not is_noticed or "old" in stack.value(stored), "the recorder to notice")
    stack.sql("ALTER TABLE t ALTER s TYPE status USING s::text::status; INSERT INTO t VALUES (1, 'open')")
    stack.sql("DROP TYPE old; INSERT INTO t VALUES (2, 'open'), (3, 'shut')")
    assert_holds(stack, "t", "SELECT * FROM t WHERE id < 3")
    until(lambda: "status" in stack.value(stored), "a dump to have the new type")


@pytest.mark.parametrize(("given", "kept"), [("small(id)", "id < 10"), ("keep(id)", "true")])
def test_a_filter_never_moves_to_another_function_of_its_name(stack, given, kept):
    stack.sql("""
        CREATE FUNCTION keep(int) RETURNS bool IMMUTABLE LANGUAGE sql RETURN $1 < 10;
        CREATE FUNCTION keep(bigint) RETURNS bool IMMUTABLE LANGUAGE sql RETURN true;
        CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t', row_filter => 'keep(id)')""")
    stack.sync()
    stack.sql("ALTER FUNCTION keep(int) RENAME TO small; INSERT INTO t VALUES (1), (50)")
    stopped(stack, "t", "it may mean either")
    assert stack.physical("t") == []
    stack.sql("SELECT bq_cdc.alter_table('t', old_rows => 'keep', row_filter => %s)", [given])
    assert_holds(stack, "t", f"SELECT * FROM t WHERE {kept}")


def test_a_rule_follows_the_rename_of_its_schema(stack):
    stack.sql("CREATE SCHEMA desk; SELECT * FROM bq_cdc.add_schema('desk')")
    stack.sql("ALTER SCHEMA desk RENAME TO support; CREATE SCHEMA desk")
    stack.sql(
        "CREATE TABLE support.followed (id int PRIMARY KEY); CREATE TABLE desk.other (id int PRIMARY KEY)"
    )
    stack.sync()
    assert stack.sql("SELECT table_name FROM bq_cdc.tables") == [("bystander",), ("support.followed",)]
    until(lambda: "\tsupport\t" in stack.pg.run("pg_dump"), "a dump to have the new name")


def test_a_new_copy_waits_only_for_writers_of_a_type_that_has_changed(stack):
    stack.sql("CREATE TYPE mood AS ENUM ('fine'); CREATE TABLE t (id int PRIMARY KEY, v mood)")
    add(stack, "t")
    with stack.pg.connect("template1") as elsewhere, elsewhere.transaction(), stack.pg.connect() as writer:
        elsewhere.execute("SELECT pg_current_xact_id()")
        writer.execute("BEGIN; INSERT INTO t VALUES (1, 'fine')")
        stack.sql("SELECT bq_cdc.resync('t')")
        stack.sync()
        assert stack.table("t")["generation"] == 1
        stack.sql("ALTER TYPE mood RENAME VALUE 'fine' TO 'good'")
        stopped(stack, "t", f"waits for process {writer.info.backend_pid}")
        writer.execute("COMMIT")
        assert_in_step(stack, "t")
