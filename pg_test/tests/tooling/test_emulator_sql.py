"""The emulator's SQL, and every type's way from an append to a query's result."""

from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
import requests
from support.google_clients import BigQuery, Proto, bigquery, errors, outcome

from harness.wait import until


def orders(bq: BigQuery) -> None:
    stream = bq.table("t", {"id": "INT64", "v": "STRING"}, key=["id"])
    rows = [{"id": n, "v": v, "_CHANGE_TYPE": "UPSERT"} for n, v in enumerate("abb")]
    bq.connect(stream, Proto(id="int64", v="string", _CHANGE_TYPE="string")).append(*rows)


def view(name: str, query: str) -> Any:
    table = bigquery.Table(f"p.d.{name}")
    table.view_query = query
    return table


def test_every_type_reads_the_same_by_listing_and_by_query(bq: BigQuery) -> None:
    moment = datetime(2024, 2, 29, 12, 34, 56, 123456)
    dates = {"type": "RANGE", "rangeElementType": {"type": "DATE"}}
    pair = {
        "type": "STRUCT",
        "fields": [{"name": "start", "type": "INT64"}, {"name": "end", "type": "INT64"}],
    }
    cases: list[tuple[Any, str, Any, Any]] = [
        ("BOOL", "bool", False, False),
        ("INT64", "int64", -(2**63), -(2**63)),
        ("FLOAT64", "double", 1.5e300, 1.5e300),
        ("STRING", "string", "é\0", "é\0"),
        ("BYTES", "bytes", b"\xff\0", b"\xff\0"),
        ("NUMERIC", "bytes", bytes.fromhex("002F6859"), Decimal("1.5")),
        ("NUMERIC", "string", "-0.1234567895", Decimal("-0.12345679")),
        ("BIGNUMERIC", "string", "1e-38", Decimal("1e-38")),
        ("DATE", "int32", -719162, date.min),
        ("TIME", "int64", 53880152640, moment.time()),
        ("TIME", "string", "00:00:00", time()),
        ("DATETIME", "int64", 142439173918417472, moment),
        ("TIMESTAMP", "int64", -1, datetime(1969, 12, 31, 23, 59, 59, 999999, UTC)),
        ("JSON", "string", '{"b": 1, "a": [2.5], "b": 3}', {"a": [2.5], "b": 1}),
        ({"type": "INT64", "mode": "REPEATED"}, "repeated sint64", [0, -1], [0, -1]),
        (dates, "Pair", {"start": 0}, {"start": date(1970, 1, 1), "end": None}),
        (pair, "Pair", {"end": 2}, {"start": None, "end": 2}),
    ]
    columns, declarations, sent, expected = (
        {f"c{n}": case[i] for n, case in enumerate(cases)} for i in range(4)
    )
    proto = Proto([Proto([], "Pair", start="int32", end="int32")], **declarations)
    assert outcome(bq.connect(bq.table("t", columns), proto).append(sent, {})) == "OK"
    rows: list[Any] = [
        tuple(expected.values()),
        tuple([] if isinstance(value, list) else None for value in sent.values()),
    ]
    assert bq.rows("t") == rows
    assert bq.query("SELECT * FROM d.t ORDER BY c0 DESC") == rows

    assert bq.query("SELECT COUNT(*) FROM d.t") == [(2,)]

    interval = "-1-2 3 -4:5:6.000789"
    bq.connect(bq.table("spans", {"i": "INTERVAL"}), Proto(i="string")).append({"i": interval})
    assert bq.query("SELECT CAST(i AS STRING) FROM d.spans") == [(interval,)]


def test_the_column_name_option_reaches_any_column(bq: BigQuery) -> None:
    proto = Proto(placeholder="int64")
    name = "名前 %".encode()
    proto.descriptor.field[0].options.MergeFromString(bytes.fromhex("aa9bbcc70d") + bytes([len(name)]) + name)
    assert (
        outcome(bq.connect(bq.table("größe", {"名前 %": "INT64"}), proto).append({"placeholder": 7})) == "OK"
    )
    [row] = bq.rest.query("SELECT 'é', `名前 %` FROM p.d.`größe`").result()
    assert dict(row) == {"f0_": "é", "名前 %": 7}


def test_tables_can_be_named_in_every_way(bq: BigQuery) -> None:
    orders(bq)
    for name in ("`p.d.t`", "`p`.`d`.`t`", "p.d.t", "d.t", "`p.d`.t", "t"):
        assert bq.query(f"SELECT MAX(t.id) FROM {name}", default_dataset="p.d") == [(2,)]
    shadowed = "WITH t AS (SELECT id + 1 AS id FROM t) SELECT id FROM t ORDER BY id DESC"
    assert bq.query(shadowed, default_dataset="p.d") == [(3,), (2,), (1,)]
    with pytest.raises(errors.BadRequest, match="must be qualified"):
        bq.query("SELECT 1 FROM t")
    with pytest.raises(errors.NotFound, match=r"Table p:d\.T"):
        bq.query("SELECT 1 FROM d.T")


def test_a_query_gets_every_column_that_it_reads(bq: BigQuery) -> None:
    orders(bq)
    cases = {
        "SELECT COUNT(*) FROM d.t WHERE v = 'b'": 2,
        "SELECT COUNT(*) FROM (SELECT DISTINCT v FROM d.t)": 2,
        "SELECT COUNT(*) FROM (SELECT v FROM d.t UNION DISTINCT SELECT 'c')": 3,
        "SELECT COUNT(*) FROM d.t a JOIN `p.d.t` b USING (v)": 5,
        "WITH w AS (SELECT * FROM d.t) SELECT MIN(v) FROM w": "a",
        "SELECT (SELECT v FROM d.t ORDER BY id DESC LIMIT 1)": "b",
        "SELECT id FROM (SELECT * FROM d.t ORDER BY 2 DESC, 1 LIMIT 1); -- the end": 1,
        "SELECT 'a' IN (SELECT v FROM d.t)": True,
        "SELECT TO_JSON_STRING(t) FROM d.t QUALIFY ROW_NUMBER() OVER (ORDER BY id) = 1": '{"id":0,"v":"a"}',
    }
    assert {sql: bq.query(sql)[0][0] for sql in cases} == cases
    keys = bigquery.ArrayQueryParameter("keys", "INT64", [0, 1])
    parameters = [keys, bigquery.ScalarQueryParameter("V", "STRING", "b")]
    assert bq.query(
        "SELECT id FROM d.t WHERE id IN UNNEST(@keys) AND v = @V", query_parameters=parameters
    ) == [(1,)]


def test_what_bigquery_refuses_is_refused(bq: BigQuery) -> None:
    orders(bq)
    bq.table("plain", {"id": "INT64"})
    cases = {
        "SELECT nope FROM d.t": "Unrecognized name",
        "SELECT 1 / id FROM d.t": "division by zero",
        "SELECT [1, NULL]": "null element",
        "SELECT JSON '1' = JSON '1'": "Equality is not defined",
        "SELECT id FROM d.t ORDER BY [v]": "ORDER BY does not support",
        "DELETE FROM d.t WHERE TRUE": "UPSERT streams",
        "TRUNCATE TABLE d.t": "UPSERT streams",
        "MERGE d.t USING d.plain s ON t.id = s.id WHEN MATCHED THEN DELETE": "UPSERT streams",
        "DROP SCHEMA d": "does not support",
        "ALTER TABLE d.t SET OPTIONS (max_staleness = 10)": "wrong type",
        "ALTER TABLE d.t ADD COLUMN n INT64 NOT NULL": "REQUIRED|NOT NULL",
        "DROP VIEW d.t": "is a table",
    }
    for sql, message in cases.items():
        with pytest.raises(errors.BadRequest, match=message):
            bq.query(sql)


def test_views_are_analyzed_and_evaluated(bq: BigQuery) -> None:
    orders(bq)
    created = bq.rest.create_table(view("v", "SELECT id AS n, [v] AS list FROM `p.d.t`"))
    assert [(f.name, f.field_type, f.mode) for f in created.schema] == [
        ("n", "INTEGER", "NULLABLE"),
        ("list", "STRING", "REPEATED"),
    ]
    bq.query("CREATE VIEW d.w OPTIONS (description = 'outer') AS SELECT * FROM d.v WHERE n > 1")
    assert bq.query("SELECT list FROM d.w") == [(["b"],)]
    bq.rest.update_table(view("v", "SELECT id + 5 AS n FROM d.t"), ["view_query", "view_use_legacy_sql"])
    assert bq.query("SELECT SUM(n) FROM d.w") == [(18,)]
    for query in (
        "SELECT nope FROM d.t",
        "SELECT id + 1 FROM d.t",
        "SELECT id, id FROM d.t",
        "DROP TABLE d.t",
    ):
        with pytest.raises(errors.BadRequest):
            bq.rest.create_table(view("bad", query))
    with pytest.raises(errors.BadRequest, match="VIEW"):
        bq.rows("v")
    bq.query("CREATE OR REPLACE VIEW d.v AS (SELECT * FROM d.w)")
    with pytest.raises(errors.BadRequest, match="nested"):
        bq.query("SELECT * FROM d.v")
    bq.query("DROP VIEW d.v")
    with pytest.raises(errors.NotFound):
        bq.query("SELECT * FROM d.w")


def test_ddl_is_applied(bq: BigQuery) -> None:
    orders(bq)
    bq.query("ALTER TABLE `p`.`d`.`t` SET OPTIONS (max_staleness = INTERVAL 10 MINUTE)")
    options = bq.query("SELECT table_name, option_name, option_value FROM d.INFORMATION_SCHEMA.TABLE_OPTIONS")
    assert options == [("t", "max_staleness", "0-0 0 0:10:0")]
    bq.query("ALTER TABLE d.t ADD COLUMN n NUMERIC(5, 2), ADD COLUMN a ARRAY<DATE>")
    bq.query("ALTER TABLE d.t ADD COLUMN IF NOT EXISTS v BOOL")
    assert bq.rest.get_table("d.t").schema[2].precision == 5
    assert bq.query("SELECT n, ARRAY_LENGTH(a) FROM d.t WHERE id = 0") == [(None, 0)]
    for sql in ("DROP TABLE d.t", "DROP TABLE IF EXISTS d.t", "ALTER TABLE IF EXISTS d.t ADD COLUMN x BOOL"):
        bq.query(sql)
    assert list(bq.rest.list_tables("d")) == []


def test_jobs_have_ids_pages_locations_and_failures(bq: BigQuery) -> None:
    job = bq.rest.query(
        "SELECT n FROM UNNEST(GENERATE_ARRAY(1, 25)) n ORDER BY n", job_id="mine", job_retry=None
    )
    assert [row.n for row in job.result(page_size=10)] == list(range(1, 26))
    with pytest.raises(errors.Conflict):
        bq.rest.query("SELECT 1", job_id="mine", job_retry=None)
    failed = bq.rest.query("SELECT nope", job_retry=None)
    until(lambda: bq.rest.get_job(failed.job_id).state == "DONE", "the job to end")
    assert bq.rest.get_job(failed.job_id).error_result["reason"] == "invalidQuery"
    assert [entry["id"] for entry in bq.emulator.stats()["jobs"]] == ["mine", failed.job_id]

    dataset = bigquery.Dataset("p.far")
    dataset.location = "asia-east1"
    bq.rest.create_dataset(dataset)
    far = bq.rest.query("SELECT * FROM far.INFORMATION_SCHEMA.TABLES")
    assert bq.rest.get_job(far.job_id, location=far.location).location == "asia-east1"
    with pytest.raises(errors.NotFound):
        bq.rest.get_job(far.job_id)


def test_a_request_id_deduplicates_ddl_for_15_minutes(bq: BigQuery) -> None:
    url = f"{bq.emulator.rest_url}/bigquery/v2/projects/p/queries"
    body = {"query": "CREATE VIEW d.v AS SELECT 1 AS a", "requestId": "once", "timeoutMs": 200_000}
    assert "legacy SQL" in requests.post(url, json=body, timeout=200).json()["error"]["message"]
    body["useLegacySql"] = False
    first, second = (requests.post(url, json=body, timeout=200).json() for _ in range(2))
    assert first["jobReference"] == second["jobReference"]
    bq.emulator.advance(15 * 60)
    assert requests.post(url, json=body, timeout=200).status_code == 409


def test_a_slow_query_blocks_nothing_and_ends_with_the_emulator(bq: BigQuery) -> None:
    numbers = "UNNEST(GENERATE_ARRAY(1, 10000))"
    slow = f"SELECT COUNTIF(EXISTS(SELECT 1 FROM {numbers} b WHERE a + b < 0)) FROM {numbers} a"
    job = bq.rest.query(slow, location="US")
    orders(bq)
    assert bq.query("SELECT COUNT(*) FROM d.t") == [(3,)]
    assert bq.rest.get_job(job.job_id).state == "RUNNING"
    lists = Path(f"/proc/{bq.emulator.pid}/task").glob("*/children")
    children = [Path("/proc", child, "cmdline") for path in lists for child in path.read_text().split()]
    assert len(children) == 2
    bq.emulator.stop()

    def is_gone(command: Path) -> bool:
        try:
            return not command.read_bytes()
        except OSError:
            return True

    until(lambda: all(map(is_gone, children)), "the evaluators to end")
