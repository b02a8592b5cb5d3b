"""GEOGRAPHY, INTERVAL, arrays and JSON in the emulator's SQL."""

import json

import pytest
from support.google_clients import BigQuery, Proto, errors

VALID = [
    "POINT(1 2)",
    " point ( -1.5e1\t+90 ) ",
    "POINT(190 0)",
    "POINT EMPTY",
    "LINESTRING(0 0,1 1,1 0,0 1,0 0)",
    "POLYGON((0 0,4 0,4 4,0 4,0 0),(1 1,2 1,1 2,1.0 1))",
    "POLYGON((0 80,90 70,180 80,-90 70,0 80))",
    "MULTIPOINT(0 0,1 1)",
    "MULTIPOINT((0 0),(1 1))",
    "MULTILINESTRING((0 0,1 1),(2 2,3 3))",
    "MULTIPOLYGON(((0 0,1 0,0 1,0 0)),((5 5,6 5,5 6,5 5)))",
    "GEOMETRYCOLLECTION EMPTY",
    "GEOMETRYCOLLECTION(POLYGON((0 0,1 0,0 1,0 0)),GEOMETRYCOLLECTION(LINESTRING(0 0,1 1)))",
]
INVALID = [
    "",
    "g",
    "POINT(1)",
    "POINT(1 2",
    "POINT(1 2 3)",
    "POINT Z (1 2 3)",
    "POINT(NaN 0)",
    "POINT(1e999 0)",
    "POINT(0 90.1)",
    "POINT(1 2)POINT(1 2)",
    "SRID=4326;POINT(1 2)",
    "CIRCULARSTRING(0 0,1 1,2 0)",
    "GEOMETRYCOLLECTION(POINT(0 0),POINT(0 -91))",
    "POLYGON((0 0,1 1,0 0))",
    "POLYGON((0 0,1 0,1 1,0 1))",
    "POLYGON((0 0,1 1,1 0,0 1,0 0))",
    "POLYGON((0 0,1 0,0 1,1 1,0 0))",
    "MULTIPOLYGON(((0 0,2 0,1 1,2 2,0 2,1 1,0 0)))",
]


def test_only_valid_wkt_becomes_a_geography(bq: BigQuery) -> None:
    texts = json.dumps([*VALID, *INVALID, None])
    rows = bq.query(f"SELECT x, ST_ASTEXT(SAFE.ST_GEOGFROMTEXT(x, planar => TRUE)) FROM UNNEST({texts}) x")
    assert dict(rows) == {text: text for text in VALID} | dict.fromkeys([*INVALID, None])
    assert bq.query("SELECT ST_GEOGFROMTEXT(NULL), 'ST_X(é) GEOGRAPHY'") == [(None, "ST_X(é) GEOGRAPHY")]


def test_a_geography_is_not_a_string(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t AS SELECT ST_GEOGFROMTEXT('POINT(1 2)') g")
    deep = "GEOMETRYCOLLECTION(" * 7 + "POINT(1 2)" + ")" * 7
    for sql, message in {
        "SELECT ST_GEOGFROMTEXT('POINT(0 91)')": "Latitude must be",
        "SELECT ST_GEOGFROMTEXT('POINT(0 0)', planar => TRUE, oriented => TRUE)": "cannot have oriented",
        "SELECT SAFE.ST_GEOGFROMTEXT('POINT(0 0)', make_valid => TRUE)": "emulator does not support",
        f"SELECT SAFE.ST_GEOGFROMTEXT('{deep}')": "emulator does not support",
        "SELECT SAFE.ST_X(g) FROM d.t": "emulator does not support",
        "SELECT TO_JSON_STRING(t) FROM d.t": "emulator does not support",
        "SELECT ST_ASTEXT('POINT(1 2)')": "No matching signature",
        "SELECT g = g FROM d.t": "GEOGRAPHY",
        "SELECT DISTINCT g FROM d.t": "GEOGRAPHY",
        "SELECT g FROM d.t GROUP BY g": "GEOGRAPHY",
        "SELECT g FROM d.t ORDER BY g": "GEOGRAPHY",
        "SELECT CAST(g AS STRING) FROM d.t": "GEOGRAPHY",
        "SELECT g FROM d.t UNION ALL SELECT 'POINT(1 2)'": "GEOGRAPHY",
        "UPDATE d.t SET g = 'POINT(1 2)' WHERE TRUE": "GEOGRAPHY",
    }.items():
        with pytest.raises(errors.BadRequest, match=message):
            bq.query(sql)


def test_a_geography_passes_through_views_functions_and_merge(bq: BigQuery) -> None:
    one, two = "POINT(1 1)", "POINT(2 2)"
    stream = bq.table("log", {"id": "INT64", "wkt": "STRING", "g": "GEOGRAPHY"})
    bq.connect(stream, Proto(id="int64", wkt="string", g="string")).append(
        {"id": 1, "wkt": one, "g": two}, {"id": 2, "wkt": "nowhere"}
    )
    bq.query("""
        CREATE VIEW d.v AS
        SELECT id, SAFE.ST_GEOGFROMTEXT(MAX(wkt) OVER (PARTITION BY id)) g,
            FIRST_VALUE(STRUCT(g AS g)) OVER (ORDER BY id) s FROM d.log
        UNION ALL SELECT 3, CAST(NULL AS GEOGRAPHY), STRUCT<g GEOGRAPHY>(NULL);
        CREATE TABLE FUNCTION d.f(other GEOGRAPHY) AS SELECT id, IF(g IS NULL, other, g) g, s FROM d.v;
        CREATE TABLE d.t (id INT64, g GEOGRAPHY, s STRUCT<g GEOGRAPHY>);
        INSERT d.t (id) VALUES (1)""")
    _, g, s = bq.rest.get_table("p.d.v").schema
    assert (g.field_type, s.fields[0].field_type) == ("GEOGRAPHY", "GEOGRAPHY")
    assert bq.query("SELECT g, s.g FROM d.v ORDER BY id") == [(one, two), (None, two), (None, None)]
    bq.query(f"""
        MERGE d.t USING (SELECT * FROM d.f(ST_GEOGFROMTEXT('{two}'))) n ON t.id = n.id
        WHEN MATCHED AND t.g IS NULL THEN UPDATE SET g = n.g, s = n.s WHEN NOT MATCHED THEN INSERT ROW""")
    rows = bq.query("SELECT ST_ASTEXT(g), s.g FROM d.t ORDER BY id")
    assert rows == [(one, two), (two, two), (two, None)]
    assert bq.query("SELECT (ST_GEOGFROMTEXT(MIN(wkt))) IS NULL FROM d.log") == [(False,)]


def test_intervals_and_arrays_pass_through_views_and_merge(bq: BigQuery) -> None:
    bq.query("""
        CREATE TABLE d.log AS SELECT 1 id, '-1-2 3 -4:5:6.000789' i, '[1,2]' a
            UNION ALL SELECT 2, 'never', NULL UNION ALL SELECT 3, NULL, '[1,null]';
        CREATE VIEW d.v AS SELECT id, SAFE_CAST(i AS INTERVAL) i, JSON_VALUE_ARRAY(a) a FROM d.log;
        CREATE TABLE d.t (id INT64, i INTERVAL, a ARRAY<STRING>);
        INSERT d.t (id, a) VALUES (2, ['old'])""")
    _, i, a = bq.rest.get_table("p.d.v").schema
    assert (i.field_type, a.field_type, a.mode) == ("INTERVAL", "STRING", "REPEATED")
    [(span, _), empty] = bq.query("SELECT i, a FROM d.v WHERE id < 3 ORDER BY id")
    assert (span.years, span.months, empty) == (-1, -2, (None, []))
    merge = """MERGE d.t USING (SELECT * FROM d.v WHERE id < {}) n ON t.id = n.id
        WHEN MATCHED THEN UPDATE SET i = n.i, a = n.a WHEN NOT MATCHED THEN INSERT ROW"""
    bq.query(merge.format(3))
    for sql in ("SELECT a FROM d.v", merge.format(4)):
        with pytest.raises(errors.BadRequest, match="null element"):
            bq.query(sql)
    assert bq.query("SELECT CAST(i AS STRING), a, a IS NULL FROM d.t ORDER BY id") == [
        ("-1-2 3 -4:5:6.000789", ["1", "2"], False),
        (None, [], False),
    ]


def test_an_array_that_was_never_set_is_empty(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t (id INT64, a ARRAY<INT64>); INSERT d.t (id) VALUES (1)")
    bq.query("ALTER TABLE d.t ADD COLUMN b ARRAY<INT64>")
    assert bq.query("SELECT ARRAY_LENGTH(a), ARRAY_LENGTH(b) FROM d.t") == [(0, 0)]


def test_json_can_be_edited_and_split(bq: BigQuery) -> None:
    sql = """SELECT JSON_STRIP_NULLS(JSON_SET(JSON '{"a": null}', '$.b', 2)), JSON_VALUE_ARRAY(JSON '[1, "x"]')"""
    assert bq.query(sql) == [({"b": 2}, ["1", "x"])]
