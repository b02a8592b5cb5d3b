"""Random values of every type go through a real server, and are compared with Postgres's own output."""

import base64
import json
import math
from datetime import date, datetime, time
from decimal import Decimal

import pytest
from support import both_ways
from support.literals import Literals

from harness.bigquery import JSON_NULL

ROWS = 150


def exact_json(text):
    value = json.loads(text, parse_float=Decimal)
    return JSON_NULL if value is None else value


def same_float(value, text):
    return float(value) == float(text) or (math.isnan(float(value)) and text == "NaN")


def elements(value, delimiter):
    """An array in JSON, as a literal that Postgres reads."""
    if isinstance(value, list):
        return "{" + delimiter.join(elements(item, delimiter) for item in value) + "}"
    return "NULL" if value is None else '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'


# Whether a value of BigQuery is the one that Postgres printed.
SAME = {
    "BOOL": lambda value, text: value == (text == "t"),
    "INT64": lambda value, text: value == int(text),
    "FLOAT64": same_float,
    "NUMERIC": lambda value, text: value == Decimal(text.replace("$", "").replace(",", "")),
    "BIGNUMERIC": lambda value, text: value == Decimal(text),
    "STRING": lambda value, text: value == text,
    "BYTES": lambda value, text: value == base64.b16decode(text[2:], casefold=True),
    "DATE": lambda value, text: value == date.fromisoformat(text),
    "TIME": lambda value, text: value == time.fromisoformat(text),
    "DATETIME": lambda value, text: value == datetime.fromisoformat(text),
    "TIMESTAMP": lambda value, text: value == datetime.fromisoformat(text),
    "JSON": lambda value, text: value == exact_json(text),
}


@pytest.mark.live
@pytest.mark.parametrize("as_arrays", [False, True])
def test_random_values_are_exact_or_flagged_with_postgres_own_text(stack, as_arrays):
    literals = Literals(seed=20261225)
    types = literals.by_type()
    delimiters = {name: ";" if name == "box" else "," for name in types}
    stack.sql("""
        SET TimeZone = 'UTC'; CREATE EXTENSION citext; CREATE EXTENSION hstore;
        CREATE TYPE level AS ENUM ('low', 'so, so'); CREATE DOMAIN short AS smallint;
        CREATE TYPE pair AS (l level, n numeric)
    """)
    suffix = "[]" if as_arrays else ""
    columns = {f"c{index}": name for index, name in enumerate(types)}
    make = (
        (lambda name: literals.array(types[name], delimiters[name]))
        if as_arrays
        else (lambda name: types[name]())
    )
    rows = [[make(name) for name in types] for _ in range(ROWS // 3 if as_arrays else ROWS)]
    ways = both_ways(stack, ", ".join(f"{column} {name}{suffix}" for column, name in columns.items()), rows)
    bq_types = dict(stack.sql("SELECT column_name, bq_type FROM bq_cdc.columns"))

    flagged = 0
    for column, name in columns.items():
        printed = stack.sql(f"SELECT format('%s', {column}) FROM mirror WHERE id < {len(rows)} ORDER BY id")
        for number, (text,) in enumerate(printed):
            arrivals = [(way[number][column], (way[number]["_etl_exact"] or {}).get(column)) for way in ways]
            assert len({repr(arrival) for arrival in arrivals}) == 1, (
                f"copy and stream differ on {name} {text}"
            )
            value, exact = arrivals[0]
            if exact is not None:
                flagged += 1
                assert exact == text, name
            elif name == "char(10)" and not as_arrays:
                assert value == text.rstrip(" ")
            elif not as_arrays:
                assert SAME[bq_types[column]](value, text), f"{name} {text!r} arrived as {value!r}"
            elif name in ("json", "jsonb"):
                as_json = stack.value(f"SELECT to_json({column})::text FROM mirror WHERE id = {number}")
                assert value == exact_json(as_json), f"{name}[] {text!r}"
            else:
                again = stack.value(
                    f"SELECT format('%%s', %s::{name}[])", [elements(value, delimiters[name])]
                )
                assert again == text, f"{name}[] {text!r} arrived as {value!r}"
    assert 0 < flagged < len(rows) * 3
    counted = stack.value("SELECT sum(count) FROM bq_cdc.flagged_values")
    assert counted == flagged * len(ways)
