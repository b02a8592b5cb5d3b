"""Whatever a table holds, the workers' walks, waits and memory are bounded, and hold up no statement."""

import contextlib
import json
import resource

import psycopg
import pytest
from support import add, assert_in_step, workers
from support.faults import PATIENT, SMALL_RANGES, fill, held_copy, waits_for, worker
from support.verifying import verify

from harness.processes import MB, peak_memory
from harness.relay import overheard
from harness.stack import MODES
from harness.wait import until

EXPLOSIVE = "'[' || repeat('1e131071,', 1999) || '1e131071]'"
# Each level of a row doubles the quotes in it.
NESTED = "".join(f"CREATE TYPE n{n} AS (a {f'n{n - 1}' if n else 'text'});" for n in range(40))
NESTED_VALUE = "ROW(" * 40 + "'x y'" + "".join(f")::n{n}" for n in range(40))
SLOW = """CREATE FUNCTION slow(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
          AS 'BEGIN PERFORM pg_sleep(0.05); RETURN true; END'"""


@contextlib.contextmanager
def stack_limit(size):
    """For the programs that the block starts."""
    before = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, before)


def test_types_that_nest_deeply_or_widely_are_walked_once_and_without_the_stack(stack):
    stack.sql("""
        CREATE TYPE t0 AS (); CREATE TABLE deep (id int PRIMARY KEY, v t0);
        CREATE TYPE w0 AS (); CREATE TYPE w1 AS (); CREATE TYPE w2 AS (); CREATE TYPE w3 AS (); CREATE TYPE w4 AS ();
        CREATE TABLE wide (id int PRIMARY KEY, v w0)""")
    add(stack, "deep", sync=False)
    add(stack, "wide")
    # Each step checks only downwards, so from the top down Postgres allows any depth, and any fan-out.
    stack.sql("""
        DO $$ BEGIN FOR i IN 1..4000 LOOP
            EXECUTE format('CREATE TYPE t%s AS (); ALTER TYPE t%s ADD ATTRIBUTE a t%1$s', i, i - 1);
            IF i % 500 = 0 THEN COMMIT; END IF;
        END LOOP; END $$""")
    for level in range(4):
        stack.sql(f"ALTER TYPE w{level} " + ", ".join(f"ADD ATTRIBUTE a{n} w{level + 1}" for n in range(200)))
    # A small stack stands in for a much longer chain.
    stack.pg.configure(max_stack_depth="100kB")
    stack.pg.stop()
    with stack_limit(640 << 10):
        stack.pg.launch()
    stack.pg.wait_until_ready()
    stack.sql("INSERT INTO deep VALUES (1); INSERT INTO wide VALUES (1); COMMENT ON TABLE deep IS 'deep'")
    for table in ("deep", "wide"):
        assert_in_step(stack, table)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("jsonb", f"({EXPLOSIVE})::jsonb"),
        ("jsonb[]", f"ARRAY[({EXPLOSIVE})::jsonb]"),
        ("numeric[]", "array_fill(1e131071, '{2000}')"),
        (
            "nummultirange",
            "(SELECT range_agg(numrange(g * 1e131000, (g + 0.5) * 1e131000)) FROM generate_series(1, 1000) g)",
        ),
        ("n39", NESTED_VALUE),
    ],
    ids=["jsonb", "jsonb_array", "numeric_array", "multirange", "nested_rows"],
)
def test_a_small_value_with_a_huge_text_is_flagged_before_that_is_made(stack, column, value):
    stack.sql(f"{NESTED} CREATE TABLE t (id int PRIMARY KEY, v {column}); INSERT INTO t VALUES (1, {value})")
    add(stack, "t")
    decoder = worker(stack, "bq_cdc decoder")
    before = peak_memory(decoder)
    stack.sql("INSERT INTO t SELECT 2, v FROM t")
    stack.sync()
    assert peak_memory(decoder) - before < 30 * MB
    assert [(row["v"], "omitted_bytes" in json.dumps(row["_etl_exact"])) for row in stack.physical("t")] == [
        (None, True)
    ] * 2
    assert [key["difference"] for key in verify(stack, "t")["differing_keys"]] == ["incomplete"] * 2


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        (
            ", ".join(f"v{n} jsonb" for n in range(60)),
            ", ".join(["('[' || repeat('1e131071,', 29) || '0]')::jsonb"] * 60),
        ),
        ("v boxed[]", "ARRAY(SELECT ROW(v)::boxed FROM compressed, generate_series(1, 2500))"),
    ],
    ids=["columns", "compressed_parts"],
)
def test_the_texts_of_many_small_values_do_not_add_up(stack, columns, values):
    stack.sql(f"""
        CREATE TABLE compressed AS SELECT to_jsonb(repeat('x', 150000)) AS v; CREATE TYPE boxed AS (v jsonb);
        CREATE TABLE t (id int PRIMARY KEY, {columns})""")
    add(stack, "t")
    decoder = worker(stack, "bq_cdc decoder")
    before = peak_memory(decoder)
    stack.sql(f"INSERT INTO t SELECT 1, {values}")
    stack.sync()
    assert peak_memory(decoder) - before < 100 * MB


def test_large_values_that_fit_pass_the_measure(stack):
    stack.sql("""
        CREATE TYPE pair AS (n numeric[], j jsonb, r numrange, t text);
        CREATE TABLE t (id int PRIMARY KEY, v pair[]);
        INSERT INTO t SELECT 1, array_agg(ROW(ARRAY[g, NULL, 1e300, -0.001, 'NaN'], jsonb_build_object('a"', g, 'b', NULL),
                                              numrange(g, NULL), E'"\\\\')::pair) FROM generate_series(1, 2000) g""")
    stack.sql("""SELECT bq_cdc.add_table('t', column_types => '{"v": "STRING"}')""")
    stack.sync()
    assert stack.physical("t")[0]["v"] == stack.value("SELECT v::text FROM t")


def slow_copy(stack, mode="current_state"):
    """Starts a copy of `t` that would take minutes, and returns once its copier has locked the table."""
    stack.sql(f"""{SLOW};
        CREATE TABLE t (id int PRIMARY KEY, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t SELECT g, repeat('x', 3000) FROM generate_series(1, 3000) g""")
    stack.sql("SELECT bq_cdc.add_table('t', %s, row_filter => 'slow(id)')", [mode])
    until(lambda: [pid for pid in workers(stack, "copier") if waits_for(stack, pid) == "PgSleep"], "the copy")


@pytest.mark.parametrize("mode", MODES)
def test_a_slow_copy_lets_a_migration_pass_and_is_in_no_deadlock(stack, mode):
    slow_copy(stack, mode)
    with stack.pg.connect() as migration:
        migration.execute("SET lock_timeout = '3 s'; BEGIN; REINDEX TABLE t")
        copier = worker(stack, "bq_cdc copier")
        # The copier either waits for the TOAST index now, or has let go of the table to wait.
        until(lambda: waits_for(stack, copier) != "PgSleep", "the copier to meet the lock")
        migration.execute("ALTER TABLE t ADD x int; COMMIT")
        until(lambda: waits_for(stack, copier) == "PgSleep", "the copy to go on")
        migration.execute("ALTER TABLE t ADD y int")


def test_a_statement_that_waits_for_a_copys_snapshot_shows_in_problems(make_stack):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    stack.sql("CREATE TABLE other (id int)")
    with held_copy(stack):
        add(stack, "t", "append_only", sync=False)
    index = stack.pg.spawn("psql", "--command", "CREATE INDEX CONCURRENTLY ON other (id)")
    query = "SELECT subject, hint FROM bq_cdc.problems WHERE problem LIKE 'process % waits for the snapshot%'"
    ((subject, hint),) = until(lambda: stack.sql(query), "the problem")
    assert subject == "t"
    stack.sql(hint.partition("run: ")[2])
    assert index.wait() == 0


def test_a_cancelled_verify_leaves_no_memory_behind(stack):
    stack.sql(
        f"{SLOW}; CREATE TABLE t (id int PRIMARY KEY, v int[]);"
        "SELECT bq_cdc.add_table('t', row_filter => 'slow(id)')"
    )
    stack.sql("INSERT INTO t SELECT generate_series(1, 60)")
    stack.sync()
    with pytest.raises(psycopg.errors.QueryCanceled):
        stack.sql("SET LOCAL statement_timeout = '1.5 s'; SELECT bq_cdc.verify('t')")
    assert stack.value("SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'bq_cdc'") == 0


def test_progress_does_not_rewrite_a_tables_state(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")

    def version_after(id):
        stack.sql("INSERT INTO t VALUES (%s)", [id])
        stack.sync()
        return stack.value("SELECT xmin::text FROM bq_cdc.table_state")

    version_after(0)
    assert len({version_after(id) for id in range(1, 6)}) == 1
    assert stack.value("SELECT inserts FROM bq_cdc.traffic") == 6


def test_the_decoder_describes_only_what_a_commit_may_have_changed(stack):
    stack.sql(
        "CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY HASH (id); CREATE TABLE unfollowed (id int)"
    )
    for n in range(50):
        stack.sql(f"CREATE TABLE p{n} PARTITION OF parted FOR VALUES WITH (MODULUS 50, REMAINDER {n})")
    stack.sql("INSERT INTO parted SELECT generate_series(1, 1000); COMMENT ON TABLE parted IS 'a mark'")
    with overheard(stack) as heard:
        add(stack, "parted")

        def descriptions(*statements):
            before = b"".join(heard).count(b"a mark")
            for statement in statements:
                stack.sql(statement)
            stack.sync()
            return b"".join(heard).count(b"a mark") - before

        assert descriptions("COMMENT ON COLUMN parted.id IS 'new'") == 1
        assert descriptions("VACUUM ANALYZE parted") <= 3
        assert descriptions(*["COMMENT ON TABLE unfollowed IS 'other'"] * 20) == 0
        assert descriptions("ALTER TABLE p7 REPLICA IDENTITY FULL") == 1
    assert stack.table("parted")["generation"] == 0
