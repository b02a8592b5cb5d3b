"""Every value arrives exactly, or is flagged with its exact text. Through copy and stream, in both modes."""

import uuid
from datetime import UTC, datetime

import psycopg
import pytest
from support import add, both_ways, source_columns
from support.edge_values import EXACT, FLAGGED

pytestmark = pytest.mark.live


def definition(cases):
    return ", ".join(f"c{index} {case[0]}" for index, case in enumerate(cases))


def test_values_arrive_exactly_whatever_the_display_settings(make_stack):
    settings = {"DateStyle": "SQL, DMY", "TimeZone": "Asia/Tokyo", "IntervalStyle": "sql_standard"}
    stack = make_stack({**settings, "extra_float_digits": -5, "bytea_output": "escape"})
    stack.sql("""
        SET DateStyle = 'ISO'; SET IntervalStyle = postgres;
        CREATE EXTENSION hstore; CREATE TYPE level AS ENUM ('low', 'high');
        CREATE DOMAIN price AS numeric(6, 2); CREATE TYPE pair AS (l level, at timestamptz)
    """)
    for values, nulls in both_ways(
        stack, definition(EXACT), [[case[1] for case in EXACT], [None] * len(EXACT)]
    ):
        assert [values[f"c{index}"] for index in range(len(EXACT))] == [case[3] for case in EXACT]
        assert values["_etl_exact"] is None
        assert set(source_columns(nulls).values()) == {nulls["id"], None}
    types = stack.sql(
        "SELECT bq_type FROM bq_cdc.columns WHERE table_name = 'mirror' AND column_name <> 'id'"
    )
    assert types == [(case[2],) for case in EXACT]
    assert stack.sql("SELECT * FROM bq_cdc.flagged_values") == []


def test_what_bigquery_cannot_hold_is_flagged_counted_and_kept_as_text(stack):
    for (row,) in both_ways(stack, definition(FLAGGED), [[case[1] for case in FLAGGED]]):
        assert [row[f"c{index}"] for index in range(len(FLAGGED))] == [case[2] for case in FLAGGED]
        assert row["_etl_exact"] == {f"c{index}": case[4] or case[1] for index, case in enumerate(FLAGGED)}
    counts = stack.sql("SELECT table_name, column_name, reason, count FROM bq_cdc.flagged_values")
    assert set(counts) == {
        (table, f"c{index}", case[3], 2)
        for table in ["mirror", "history"]
        for index, case in enumerate(FLAGGED)
    }
    assert all(row["_etl_exact"] for row in stack.mirror("mirror"))


def test_overriding_to_string_gives_the_exact_text(stack):
    types = {f"c{index}": "STRING" for index in range(len(FLAGGED))}
    for (row,) in both_ways(stack, definition(FLAGGED), [[case[1] for case in FLAGGED]], types):
        assert [row[name] for name in types] == [case[4] or case[1] for case in FLAGGED]
        assert row["_etl_exact"] is None


def test_other_overrides_convert_or_flag_and_stay_with_a_renamed_column(stack):
    types = {"ref": "bytes", "s": "BYTES", "n": "INTEGER", "f": "FLOAT64", "i": "NUMERIC", "at": "TIMESTAMP"}
    values = [uuid.UUID(int=1), "é", "2.5", "0.25", 7, "2024-01-01"]
    for (row,) in both_ways(
        stack, "ref uuid, s text, n numeric, f numeric, i int, at timestamp", [values], types
    ):
        expected = [bytes(15) + b"\x01", "é".encode(), 2, 0.25, 7, datetime(2024, 1, 1, tzinfo=UTC)]
        assert ([row[name] for name in types], row["_etl_exact"]) == (expected, {"n": "2.5"})
    stack.sql("ALTER TABLE mirror RENAME ref TO reference; SELECT bq_cdc.resync('mirror')")
    stack.sync()
    assert {row["reference"] for row in stack.mirror("mirror")} == {bytes(15) + b"\x01"}


@pytest.mark.parametrize(
    ("types", "sqlstate", "named"),
    [
        ('{"d": "INT64"}', "42804", 'column "d" cannot be INT64'),
        ('{"d": "TEXT"}', "42804", 'column "d" cannot be TEXT'),
        ('{"e": "STRING"}', "42703", 'column "e"'),
        ('{"d": 1}', "22023", "JSON object"),
        ('["d"]', "22023", "JSON object"),
    ],
)
def test_an_override_that_cannot_work_is_refused_by_name(stack, types, sqlstate, named):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, d date)")
    with pytest.raises(psycopg.Error) as caught:
        stack.sql("SELECT bq_cdc.add_table('t', column_types => %s)", [types])
    assert (caught.value.sqlstate, named in caught.value.diag.message_detail) == (sqlstate, True)


def test_overrides_find_their_columns_in_a_restored_dump(stack):
    stack.sql("CREATE TABLE t (gone int, id int PRIMARY KEY, d date); ALTER TABLE t DROP gone")
    stack.sql(
        """SELECT bq_cdc.add_table('t', column_types => '{"id": "STRING"}'); INSERT INTO t VALUES (1)"""
    )
    stack.sql("CREATE DATABASE restored")
    stack.pg.run("psql", "--set=ON_ERROR_STOP=1", input=stack.pg.run("pg_dump"), dbname="restored")
    stack.sql("DROP EXTENSION bq_cdc")
    with stack.pg.connect("restored") as restored:
        restored.execute("SELECT bq_cdc.take_over()")
        assert restored.execute("SELECT bq_cdc.wait_for_sync()").fetchone() == (True,)
        assert restored.execute("SELECT bq_type FROM bq_cdc.columns").fetchall() == [("STRING",), ("DATE",)]


def test_text_in_another_encoding_is_converted(make_stack):
    stack = make_stack(initdb_args=["--encoding=LATIN1", "--locale=C"])
    for (row,) in both_ways(stack, '"café" text, a text[], j jsonb', [["déjà", "{é}", '{"é": "ü"}']]):
        assert (row["café"], row["a"], row["j"], row["_etl_exact"]) == ("déjà", ["é"], {"é": "ü"}, None)
    assert ("café", "café") in stack.sql("SELECT column_name, bq_name FROM bq_cdc.columns")


def test_bytes_that_are_not_text_are_flagged_and_stay_distinct_as_keys(make_stack):
    stack = make_stack(initdb_args=["--encoding=SQL_ASCII", "--locale=C"])
    stack.sql(r"CREATE TABLE t (s text PRIMARY KEY); INSERT INTO t VALUES (E'caf\351'), ('plain')")
    add(stack, "t")
    stack.sql(r"INSERT INTO t VALUES (E'caf\350')")
    stack.sync()
    assert sorted(((row["s"], row["_etl_exact"]) for row in stack.physical("t")), key=repr) == [
        ("caf\ufffd", {"s": "\\x636166e8"}),
        ("caf\ufffd", {"s": "\\x636166e9"}),
        ("plain", None),
    ]


@pytest.mark.parametrize(
    ("key_type", "keys"),
    [
        ("bytea", ["\\x00ff", "\\x00"]),
        ("float8", ["NaN", "0.1"]),
        ("time", ["24:00", "23:59:59.999999"]),
        ("numeric", ["0." + "1" * 50, "0." + "1" * 51]),
        ("jsonb", ["1e400", "2e400"]),
        ("int[]", ["{1}", "[0:0]={1}"]),
    ],
)
def test_keys_of_any_type_find_their_row(stack, key_type, keys):
    stack.sql(f"CREATE TABLE t (k {key_type} PRIMARY KEY, v int)")
    stack.sql("INSERT INTO t VALUES (%s, 1), (%s, 2)", keys)
    add(stack, "t")
    stack.sql("UPDATE t SET v = 3 WHERE v = 1")
    stack.sync()
    assert sorted(row["v"] for row in stack.physical("t")) == [2, 3]
    stack.sql("DELETE FROM t WHERE v = 2")
    stack.sync()
    assert [row["v"] for row in stack.physical("t")] == [3]


def test_a_key_may_have_more_columns_than_bigquery_allows(stack):
    names = [f"k{index}" for index in range(17)]
    stack.sql(
        f"CREATE TABLE t (v int, {' int DEFAULT 0, '.join(names)} int, PRIMARY KEY ({', '.join(names)}))"
    )
    stack.sql("INSERT INTO t (v, k16) VALUES (1, 1), (2, 2)")
    add(stack, "t")
    stack.sql("UPDATE t SET v = 3, k16 = 3 WHERE v = 2")
    stack.sync()
    assert sorted((row["v"], row["k16"]) for row in stack.physical("t")) == [(1, 1), (3, 3)]


def test_bytes_that_an_encoding_does_not_define_stop_nothing(make_stack):
    stack = make_stack(initdb_args=["--encoding=WIN1252", "--locale=C"])
    # As UTF-8, these two bytes would be a letter.
    stack.sql(r"CREATE TABLE t (s text PRIMARY KEY); INSERT INTO t VALUES (E'\303\201')")
    stack.sql(r"COMMENT ON TABLE t IS E'x\235'")
    add(stack, "t")
    assert [(row["s"], row["_etl_exact"]) for row in stack.physical("t")] == [
        ("\ufffd\ufffd", {"s": "\\xc381"})
    ]
    assert stack.bq.table("t")["description"] == "x?"
