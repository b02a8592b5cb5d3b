"""`bq_cdc.estimate` against what the emulator then counts."""

import pytest
from support.choosing import acting_as, refusal, said
from support.compaction import compact

from harness.calendar import DAY_S, restart_ahead

ROWS = 1500
# Every amount is then in bytes.
IN_BYTES = """write_usd_per_gib => 2 ^ 30, storage_usd_per_gib_month => 2 ^ 30, query_usd_per_tib => 2 ^ 40,
              least_mib_per_table => 0"""
SHAPES = {
    "narrow": ("id int PRIMARY KEY, n int", "g, g % 7"),
    "wide": (
        "id uuid PRIMARY KEY, n bigint, total numeric(10, 2), note text, seen timestamptz, doc jsonb, unused text",
        "gen_random_uuid(), g * 1000, g / 4.0, repeat(md5(g::text), 3), now(), jsonb_build_object('g', g)",
    ),
}


def estimate(stack, table, arguments):
    rows = stack.rows(f"SELECT * FROM bq_cdc.estimate('{table}', {arguments}, {IN_BYTES})")
    return {row["way"]: {name.partition("_")[0]: value for name, value in row.items()} for row in rows}


def assert_near(estimated, counted):
    assert float(estimated) == pytest.approx(counted, rel=0.25)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_amount_is_within_a_quarter_of_what_the_emulator_counts(stack, shape):
    (columns, values), emulator = SHAPES[shape], stack.emulator
    for table in ("mirror", "history"):
        stack.sql(f"CREATE TABLE {table} ({columns})")
        stack.sql(f"INSERT INTO {table} SELECT {values} FROM generate_series(1, {ROWS}) g; ANALYZE {table}")

    def counted(table, sizes):
        name = f"{stack.bq.project}.{stack.bq.dataset}.{table}"
        return sum(
            size["bytes"] if isinstance(size, dict) else size
            for of, size in sizes.items()
            if of.startswith(name)
        )

    idle = estimate(stack, "history", "changes_per_day => 0")
    assert [*idle] == ["mirror", "history", "compacted history", "mirror read whole"]
    planned = (
        said(stack, "SELECT FROM bq_cdc.plan('history', 'append_only')")
        .partition("rows and ")[2]
        .partition(".")[0]
    )
    stack.sql(
        "SELECT bq_cdc.add_table('mirror', max_staleness => '1 day'), bq_cdc.add_table('history', 'append_only')"
    )
    stack.sync()
    copied = emulator.stats()["tables"]
    for table in ("mirror", "history"):
        assert_near(idle[table]["first"], counted(table, copied))
        assert_near(idle[table]["storage"], counted(table, emulator.bill()["stored_bytes"]))
    assert_near(
        stack.value("SELECT pg_size_bytes(%s)", [planned]),
        counted("history", emulator.bill()["stored_bytes"]),
    )
    compact(stack, "history")
    assert_near(idle["compacted history"]["storage"], counted("history", emulator.bill()["stored_bytes"]))

    # The history's copy is then in a partition that no job reads.
    restart_ahead(stack.pg, 2 * DAY_S)
    for table in ("mirror", "history"):
        stack.sql(f"UPDATE {table} SET n = n + 1 WHERE id IN (SELECT id FROM {table} LIMIT 50)")
    compact(stack, "history")
    stack.sync()
    emulator.advance(86_400)
    busy, sent = (
        estimate(stack, "history", "'1 day', '1 day', changes_per_day => 50"),
        emulator.stats()["tables"],
    )
    for table in ("mirror", "history"):
        assert_near(busy[table]["write"], 30 * (counted(table, sent) - counted(table, copied)))
    assert_near(busy["mirror"]["upkeep"], 30 * emulator.bill()["merges"][-1]["bytes_processed"])
    assert_near(busy["compacted history"]["upkeep"], 30 * emulator.jobs()[-1]["bytes_processed"])
    assert "measured" in estimate(stack, "history", "NULL")["history"]["assumes"]


def test_compressed_values_count_at_their_length(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, note text, doc jsonb, raw bytea, unused text);
                 INSERT INTO t SELECT g, repeat('n', 4000), to_jsonb(repeat('d', 5000)), repeat('r', 6000)::bytea
                 FROM generate_series(1, 100) g; ANALYZE t""")
    assert_near(estimate(stack, "t", "changes_per_day => 0")["mirror"]["first"], 100 * 15_000)


def test_it_offers_only_the_ways_that_a_table_can_take_and_to_those_who_may_read_it(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql("""CREATE TABLE log (v int); CREATE UNLOGGED TABLE fast (id int PRIMARY KEY, updated_at timestamptz);
                 CREATE VIEW v AS SELECT v::text AS renamed FROM log; CREATE ROLE admin; SELECT bq_cdc.grant_admin('admin')""")
    assert [*estimate(stack, "log", "NULL")] == ["history", "mirror read whole"]
    assert [*estimate(stack, "fast", "NULL")] == ["polled mirror", "mirror read whole"]
    assert "not known" in refusal(stack, "SELECT * FROM bq_cdc.estimate('v')")[1]
    for arguments in (
        "every => '0'",
        "query_usd_per_tib => -1",
        "write_usd_per_gib => NULL",
        "changes_per_day => 'NaN'",
    ):
        assert refusal(stack, f"SELECT * FROM bq_cdc.estimate('log', {arguments})")[0] == "22023"
    with acting_as(stack, "admin"):
        assert refusal(stack, "SELECT * FROM bq_cdc.estimate('log')")[0] == "42501"


def test_a_table_that_even_its_owner_cannot_sample_is_estimated_from_its_statistics(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql("""CREATE ROLE app; CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'); ANALYZE t;
                 ALTER TABLE t OWNER TO app, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""")
    assert "could not be sampled" in said(stack, "SELECT * FROM bq_cdc.estimate('t')")
