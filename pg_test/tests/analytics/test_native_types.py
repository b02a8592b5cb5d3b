"""With `types => 'native'`, views and compacted tables have ARRAY, INTERVAL and GEOGRAPHY."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from support import PAIR, add_pair, error_of, on_pair
from support.compaction import compact

from harness.administrator import Administrator
from harness.installation import installation

READ = ["mirror", "history_current", "history_compacted"]


def arrive(stack, columns, rows):
    """Each row as every object shows it, both copied and streamed."""
    values = ", ".join(f"({number}, {row})" for number, row in enumerate(rows))
    add_pair(
        stack,
        f"CREATE TABLE {{t}} (id int PRIMARY KEY, {columns}); INSERT INTO {{t}} VALUES {values}",
        types="native",
    )
    compact(stack, "history")
    names = ", ".join(column.split()[0] for column in columns.split(", "))
    on_pair(stack, f"INSERT INTO {{t}} SELECT id + 100, {names} FROM {{t}}")
    assert compact(stack, "history")["error"] is None
    found = [stack.bq.query(f"SELECT {names}, _etl_exact FROM {name} ORDER BY id") for name in READ]
    assert found[0] == found[1] == found[2] and found[0][: len(rows)] == found[0][len(rows) :]
    assert [stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table]) for table in PAIR] == [True, True]
    return [tuple(row.values()) for row in found[0][: len(rows)]]


def reasons(stack):
    return {reason for (reason,) in stack.sql("SELECT reason FROM bq_cdc.flagged_values")}


def require(stack, extension):
    if not installation().has_extension(extension):
        pytest.skip(f"this Postgres has no {extension}")
    stack.sql(f"CREATE EXTENSION {extension}")


def test_arrays_of_scalars_and_intervals(stack):
    columns = (
        "a bigint[], b text[], c bool[], d float8[], e numeric[], "
        "f date[], g timestamptz[], h bytea[], i interval"
    )
    row = r"""'{9007199254740993,-1}', '{"NULL","a,\"b"}', '{true}', '{0.1,Infinity}', '{1.50}', '{2024-02-29}',
              '{"2024-02-29 12:00+01"}', ARRAY['\x00ff'::bytea], '-14 mons 3 days 04:05:06.7'"""
    assert arrive(stack, columns, [row]) == [
        (
            [9007199254740993, -1],
            ["NULL", 'a,"b'],
            [True],
            [0.1, float("inf")],
            [Decimal("1.5")],
            [date(2024, 2, 29)],
            [datetime(2024, 2, 29, 11, tzinfo=UTC)],
            [b"\x00\xff"],
            "-1-2 3 4:5:6.700",
            None,
        )
    ]
    types = "SELECT DISTINCT bq_type FROM bq_cdc.columns WHERE column_name IN ('a', 'i') ORDER BY 1"
    assert stack.sql(types) == [("ARRAY<INT64>",), ("INTERVAL",)]
    assert Administrator(stack).columns("history_compacted")["a"]["mode"] == "REPEATED"
    assert len(stack.sql("SELECT * FROM bq_cdc.preview('mirror')")) == 2


def test_what_they_cannot_hold_is_flagged(stack):
    rows = [
        "'{}', '{}', '10001 years'",
        "'{1,NULL}', '{infinity}', NULL",
        "'{{1},{2}}', NULL, NULL",
        "'[0:0]={1}', '{}', NULL",
    ]
    assert arrive(stack, "a int[], d date[], i interval", rows) == [
        ([], [], None, {"i": "10001 years"}),
        ([1], [], None, {"a": "{1,NULL}", "d": "{infinity}"}),
        ([], [], None, {"a": "{{1},{2}}", "d": "NULL"}),
        ([1], [], None, {"a": "[0:0]={1}"}),
    ]
    assert reasons(stack) == {"out_of_range", "null_element", "array_dimensions", "array_bounds"}


def test_pgvector(stack):
    require(stack, "vector")
    assert arrive(stack, "v vector(3)", ["'[0.1,-2,3e-9]'", "NULL"]) == [
        ([0.1, -2, 3e-9], None),
        ([], {"v": "NULL"}),
    ]


def test_postgis(stack):
    require(stack, "postgis")
    bow_tie, lost = (
        "POLYGON((0 0,1 1,1 0,0 1,0 0))",
        ["SRID=3857;POINT(1 2)", "SRID=4326;CIRCULARSTRING(0 0,1 1,2 0)"],
    )
    shapes = [
        "SRID=4326;POINT(1.5 2)",
        "SRID=4326;POINT EMPTY",
        "SRID=4326;POINT(1 2 3)",
        "SRID=4326;POINT(0 91)",
        *lost,
    ]
    rows = [f"'{shape}', 'LINESTRING(0 0,1 1)'" for shape in [*shapes, f"SRID=4326;{bow_tie}"]]
    found = arrive(stack, "a geometry, b geography", rows)
    assert [row[0] for row in found] == ["POINT(1.5 2)", "POINT EMPTY", "POINT(1 2)", None, None, None, None]
    assert {row[1] for row in found} == {"LINESTRING(0 0,1 1)"}
    exact = [{"a": stack.value("SELECT %s::geometry::text", [shape])} for shape in shapes[2:]]
    assert [row[2] for row in found] == [None, None, *exact, {"a": bow_tie}]
    assert reasons(stack) == {"unsupported_shape", "out_of_range", "not_wgs84"}
    previewed = stack.sql("SELECT * FROM bq_cdc.preview('mirror', 99)")
    assert len(stack.bq.query("SELECT a FROM history_versions")) == len(previewed) == 2 * len(rows)
    stack.sql("CREATE TABLE projected (id int PRIMARY KEY, a geometry(Point, 3857))")
    assert (
        stack.value("SELECT bq_type FROM bq_cdc.plan('projected', types => 'native') WHERE name = 'a'")
        == "STRING"
    )


def test_a_column_is_chosen_alone_and_a_historys_old_rows_follow(stack):
    add_pair(
        stack,
        "CREATE TABLE {t} (id int PRIMARY KEY, a int[], b int[], j jsonb[]);"
        "INSERT INTO {t} VALUES (1, '{1,NULL}', '{2}')",
    )
    stack.sql("DELETE FROM history; INSERT INTO history VALUES (1, '{3}', '{2}')")
    compact(stack, "history")
    on_pair(stack, """SELECT bq_cdc.alter_table('{t}', column_types => '{"a": "array"}')""")
    compact(stack, "history")
    for name in READ:
        columns = Administrator(stack).columns(name)
        assert (columns["a"]["mode"], columns["b"]["type"]) == ("REPEATED", "JSON")
    rows = stack.bq.query("SELECT a, _etl_exact FROM history_versions ORDER BY valid_from")
    assert rows == [{"a": [1], "_etl_exact": {"a": "[1,null]"}}, {"a": [3], "_etl_exact": None}]
    for options in ["""column_types => '{"j": "native"}'""", """column_types => '{"a": "INTERVAL"}'"""]:
        assert error_of(stack, f"SELECT bq_cdc.alter_table('mirror', {options})").sqlstate == "42804"


def test_an_array_that_was_stored_as_text_keeps_that_text(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, a int[]); INSERT INTO t VALUES (1, '{1,2}')")
    stack.sql("""SELECT bq_cdc.add_table('t', 'append_only', column_types => '{"a": "STRING"}')""")
    stack.sync()
    stack.sql("""SELECT bq_cdc.alter_table('t', column_types => '{"a": "ARRAY"}')""")
    stack.sync()
    old, new = stack.bq.query(
        "SELECT a, TO_JSON_STRING(_etl_exact) AS exact FROM t_versions ORDER BY valid_from"
    )
    assert "{1,2}" in old["exact"]
    assert new == {"a": [1, 2], "exact": "null"}
