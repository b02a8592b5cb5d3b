"""bq_cdc.verify sees every value as BigQuery stores it: equal ones as equal, and any others as different."""

import json

import pytest
from support import PAIR, add, add_pair, both_ways, generations, on_pair
from support.edge_values import EXACT, FLAGGED
from support.literals import Literals
from support.verifying import CLEAN, differences, tamper, verify

TYPES = """
    CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE TYPE level AS ENUM ('low', 'high', 'so, so');
    CREATE DOMAIN price AS numeric(6, 2); CREATE DOMAIN short AS smallint;
"""
LIMITS = {
    "float8": ["NaN", "Infinity", "-0", "5e-324", "1.7976931348623157e308", "2.98023223876953125e-8", "1e23"],
    "real": ["NaN", "-0", "1e-45", "3.4028235e38"],
    "bigint": ["9223372036854775807"],
    "numeric(38,9)": ["-" + "9" * 29 + "." + "9" * 9, "0.000000001", "0", "100"],
    "numeric": ["5" + "0" * 38, "1e-38", "-1e-50", "1.500"],
    "date": ["0001-01-01", "9999-12-31", "1969-12-31"],
    "time": ["00:00", "12:00:00.12"],
    "timestamp": ["0001-01-01 00:00", "9999-12-31 23:59:59.999999"],
    "timestamptz": ["0001-01-01 00:00+00", "1969-12-31 23:59:59.999999+00"],
    "text": ["-", "|", "a\n\\'\"\u2028"],
    "bytea": ["\\x"],
    "json": [
        '{"é": 1, "z": {"b": [], "a": {}}, "Z": "", "aa": "\\u0041\\n\\"\\\\\\/\\u2028\\u0000", "\\ud83d\\ude00": true}',
        "[1.0, 1e2, -0, -0.0, 1E-7, 0.30000000000000004, 1e20, 100000000000000000000, 5e-324, 1e15, 1e16]",
        "[18446744073709551615, -9223372036854775808, 9007199254740993, 1000000000000000, 999999999999999]",
        '"a, b: [c]"',
        "[" * 200 + "]" * 200,
    ],
    "float8[]": ["{1e300,NaN,-0,0.1,1234567890123456}"],
}


def assert_clean(stack, rows):
    for table in PAIR:
        assert verify(stack, table) == CLEAN | {"source_rows": rows, "bigquery_rows": rows}


def test_every_type_at_its_limits_matches_whatever_the_sessions_settings(stack):
    stack.sql(TYPES + "CREATE TYPE pair AS (l level, at timestamptz)")
    values = {name: list(literals) for name, literals in LIMITS.items()}
    for name, literal, *_ in EXACT + FLAGGED:
        values.setdefault(name, []).append(literal)
    count = max(map(len, values.values())) + 1
    rows = [[(literals + [None] * count)[row] for literals in values.values()] for row in range(count)]
    both_ways(stack, ", ".join(f"c{index} {name}" for index, name in enumerate(values)), rows)
    stack.sql("""
        SET DateStyle = 'ISO, DMY'; SET TimeZone = 'Asia/Tokyo'; SET IntervalStyle = sql_standard;
        SET extra_float_digits = -5; SET bytea_output = escape; SET quote_all_identifiers = on
    """)
    assert_clean(stack, 2 * count)
    assert stack.value("SHOW TimeZone") == "Asia/Tokyo"


@pytest.mark.parametrize("as_arrays", [False, True])
def test_random_values_match(stack, as_arrays):
    stack.sql(TYPES + "CREATE TYPE pair AS (l level, n numeric)")
    literals = Literals(seed=7)
    types = literals.by_type()

    def make(name):
        return literals.array(types[name], ";" if name == "box" else ",") if as_arrays else types[name]()

    rows = [[make(name) for name in types] for _ in range(10 if as_arrays else 40)]
    columns = ", ".join(f"c{index} {name}{'[]' * as_arrays}" for index, name in enumerate(types))
    both_ways(stack, columns, rows)
    assert_clean(stack, 2 * len(rows))


def test_the_smallest_change_to_a_value_of_each_type_is_found(stack):
    # The column's type, its value, and another in GoogleSQL.
    cases = [
        ("boolean", "true", "FALSE"),
        ("bigint", "9007199254740993", "9007199254740992"),
        ("float8", "0.1", "0.10000000000000002"),
        ("float8", "NaN", "NULL"),
        ("numeric(38,9)", "10", "NUMERIC '10.000000001'"),
        ("numeric", "10", "BIGNUMERIC '1'"),
        ("text", "", "NULL"),
        ("text", None, "'-'"),
        ("bytea", "\\x00", "b'\\x00\\x00'"),
        ("date", "2024-01-01", "'2024-01-02'"),
        ("time", "10:00", "'10:00:00.000001'"),
        ("timestamp", "2024-01-01", "'2024-01-01 00:00:00.000001'"),
        ("timestamptz", "2024-01-01 00:00+00", "'2024-01-01 00:00:00.000001+00'"),
        ("jsonb", "null", "NULL"),
        ("jsonb", '[{"a": 1}, {"a": 2}]', """JSON '[{"a": 2}, {"a": 1}]'"""),
        ("jsonb", "[9007199254740993]", "JSON '[9007199254740992]'"),
        ("jsonb", '["1"]', "JSON '[1]'"),
    ]
    columns = ", ".join(f"c{index} {case[0]}" for index, case in enumerate(cases))
    stack.sql(f"CREATE TABLE t (id int PRIMARY KEY, {columns}, due date DEFAULT 'infinity')")
    for number in range(len(cases) + 2):
        stack.sql(f"INSERT INTO t VALUES ({number}{', %s' * len(cases)})", [case[1] for case in cases])
    add(stack, "t")
    changes = [f"c{index} = IF(id = {index}, {case[2]}, c{index})" for index, case in enumerate(cases)]
    # The stand-in alone is not the value.
    changes.append(f"_etl_exact = IF(id = {len(cases)}, NULL, _etl_exact)")
    tamper(stack, "t", f"UPDATE {{t}} SET {', '.join(changes)} WHERE TRUE")
    assert differences(verify(stack, "t")) == dict.fromkeys(range(len(cases) + 1), "changed")


def test_keys_read_the_same_whichever_side_has_the_row(make_stack):
    stack = make_stack(initdb_args=["--encoding=LATIN1", "--locale=C"], fresh=True)
    stack.sql("""
        CREATE TABLE t (at timestamptz, f float8, "größe" text, b bytea, v int, PRIMARY KEY (at, f, "größe", b));
        INSERT INTO t SELECT '2024-01-01 10:00:00.5+00', n / 10.0, 'café', '\\x00ff', n FROM generate_series(1, 3) n
    """)
    add(stack, "t")
    tamper(stack, "t", "DELETE FROM {t} WHERE v = 1")
    tamper(stack, "t", "UPDATE {t} SET v = 0 WHERE v = 2")
    key = {"at": "2024-01-01 10:00:00.5", "größe": "café", "b": "00ff"}
    stack.sql("SET client_encoding = 'UTF8'")
    assert verify(stack, "t")["differing_keys"] == [
        {"key": key | {"f": 0.1}, "difference": "missing"},
        {"key": key | {"f": 0.2}, "difference": "changed"},
    ]
    tamper(stack, "t", "UPDATE {t} SET `größe` = '漢' WHERE v = 3")
    assert "?" in {entry["key"]["größe"] for entry in verify(stack, "t")["differing_keys"]}
    assert stack.value("SELECT * FROM bq_cdc.preview('t') OFFSET 1")["größe"] == "漢"


def test_renamed_added_and_dropped_columns_are_no_difference(stack):
    definition = """
        CREATE TABLE {t} (id int PRIMARY KEY, due date, gone date, n numeric);
        INSERT INTO {t} VALUES (1, 'infinity', 'infinity', 2.5)
    """
    add_pair(stack, definition, column_types=json.dumps({"n": "INT64"}))
    on_pair(
        stack, 'ALTER TABLE {t} RENAME due TO "Due date"; ALTER TABLE {t} DROP gone, ADD rank int DEFAULT 7'
    )
    on_pair(stack, "INSERT INTO {t} VALUES (2, '-infinity')")
    assert_clean(stack, 2)


def test_a_value_that_bigquery_has_in_no_form_is_a_difference_and_a_problem(stack):
    add_pair(
        stack,
        "CREATE TABLE {t} (id int PRIMARY KEY, body text); INSERT INTO {t} VALUES (1, repeat('x', 17 << 20))",
    )
    for table in PAIR:
        found = verify(stack, table, repair=True)
        assert (found["matches"], found["differing_rows"], differences(found)) == (
            False,
            1,
            {1: "incomplete"},
        )
    assert generations(stack) == [0, 0], "no copy would have it"
    assert stack.sql("""SELECT subject FROM bq_cdc.problems WHERE problem ~ '"body"'""") == [
        ("history",),
        ("mirror",),
    ]
    stack.emulator.inject("append", {"kind": "refuse_rows", "containing": "poison"}, times=None)
    on_pair(stack, "UPDATE {t} SET body = 'short'; INSERT INTO {t} VALUES (2, 'poison')")
    for table in PAIR:
        assert differences(verify(stack, table, repair=True)) == {2: "incomplete"}
    assert generations(stack) == [0, 0]


@pytest.mark.parametrize("column", ["date", "timestamptz"])
def test_values_outside_a_mirrors_partitions_are_compared_by_their_exact_text(stack, column):
    stack.sql(f"CREATE TABLE t (id serial PRIMARY KEY, at {column})")
    times = [
        "now",
        None,
        "1990-05-06 07:08:09.5+00",
        "2990-01-01",
        "infinity",
        "-infinity",
        "0044-03-15 BC",
        "20231-05-01",
    ]
    stack.sql(f"INSERT INTO t (at) SELECT unnest(%s::{column}[])", [times])
    stack.sql("SELECT bq_cdc.add_table('t', partition_by => 'at')")
    assert verify(stack, "t") == CLEAN | {"source_rows": 8, "bigquery_rows": 8}
    tamper(stack, "t", """UPDATE {t} SET _etl_exact = JSON '{"at": "1990-05-07"}' WHERE id = 3""")
    assert differences(verify(stack, "t")) == {3: "changed"}
