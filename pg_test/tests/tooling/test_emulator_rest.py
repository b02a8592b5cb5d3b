"""The emulator's datasets, tables, tokens and control API."""

from typing import Any

import pytest
import requests
from support.google_clients import BigQuery, Proto, bigquery, errors


def http(bq: BigQuery, method: str, path: str, **arguments: Any) -> requests.Response:
    return requests.request(method, bq.emulator.rest_url + path, timeout=30, **arguments)


def test_tables_come_back_as_bigquery_returns_them(bq: BigQuery) -> None:
    columns = {"id": "INT64", "f": "FLOAT64", "b": "bool"}
    bq.table("t", columns, key=["id"], labels={"a": "1", "b": "2"}, maxStaleness="0-0 0 0:10:0")
    table = bq.rest.get_table("d.t")
    assert [field.field_type for field in table.schema] == ["INTEGER", "FLOAT", "BOOLEAN"]
    assert (table.table_constraints.primary_key.columns, table.max_staleness) == (["id"], None)
    table.labels = {"a": None, "c": "3"}
    assert bq.rest.update_table(table, ["labels"]).labels == {"b": "2", "c": "3"}
    with pytest.raises(errors.PreconditionFailed):
        bq.rest.update_table(table, ["labels"])
    with pytest.raises(errors.Conflict):
        bq.table("t", columns)


@pytest.mark.parametrize(
    ("name", "columns", "resource"),
    [
        ("a.b", {"a": "INT64"}, {}),
        ("t", {"_change_type": "STRING"}, {}),
        ("t", {"a": "INT64", "A": "INT64"}, {}),
        ("t", {"a": "FLOAT64"}, {"key": ["a"]}),
        ("t", {"a": "BYTES"}, {"clustering": {"fields": ["a"]}}),
        ("t", {"a": "INT64"}, {"labels": {"a": "Upper"}}),
        ("t", {}, {"view": {"query": "SELECT 1 AS a"}}),
    ],
)
def test_an_invalid_table_is_refused(bq: BigQuery, name: str, columns: dict[str, str], resource: Any) -> None:
    with pytest.raises(errors.BadRequest) as refusal:
        bq.table(name, columns, **resource)
    assert refusal.value.errors[0]["reason"] == "invalid"


def test_metadata_updates_are_rate_limited(bq: BigQuery) -> None:
    bq.table("t", {"a": "INT64"})
    path = "/bigquery/v2/projects/p/datasets/d/tables/t"
    answers = [http(bq, "PATCH", path, json={"description": "x"}) for _ in range(5)]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 200, 403]
    assert answers[-1].json()["error"]["errors"][0]["reason"] == "rateLimitExceeded"
    bq.emulator.advance(10)
    assert http(bq, "PATCH", path, json={"description": "x"}).ok


def test_listings_page_and_datasets_keep_their_tables(bq: BigQuery) -> None:
    streams = [bq.table(name, {"a": "INT64", "b": "INT64"}) for name in "xyz"]
    assert [table.table_id for table in bq.rest.list_tables("d", page_size=2)] == ["x", "y", "z"]
    bq.connect(streams[0], Proto(b="int64")).append(*({"b": n} for n in range(9)))
    only_b = [bigquery.SchemaField("b", "INT64")]
    assert bq.rows("x", selected_fields=only_b, start_index=4, max_results=3, page_size=2) == [
        (4,),
        (5,),
        (6,),
    ]
    with pytest.raises(errors.BadRequest, match="still in use"):
        bq.rest.delete_dataset("d")
    bq.rest.delete_dataset("d", delete_contents=True)
    assert list(bq.rest.list_datasets()) == []


def test_tokens_are_checked_and_expire(bq: BigQuery) -> None:
    stream = bq.table("t", {"a": "INT64"})
    bq.emulator.settings(require_token=True, token_lifetime_s=100)
    grant = {"grant_type": "refresh_token", "refresh_token": "anything"}
    tokens = [http(bq, "POST", "/token", **{body: grant}).json()["access_token"] for body in ("json", "data")]
    assert http(bq, "POST", "/token", data={}).json()["error"] == "unsupported_grant_type"

    def status(token: str | None) -> int:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return http(bq, "GET", "/bigquery/v2/projects/p/datasets", headers=headers).status_code

    assert [status(token) for token in (*tokens, "made-up", None)] == [200, 200, 401, 401]
    assert (
        bq.write.get_write_stream(name=stream, metadata=[("authorization", f"Bearer {tokens[0]}")]).location
        == "us"
    )
    with pytest.raises(errors.Unauthenticated):
        bq.stream("t")
    bq.emulator.advance(100)
    assert status(tokens[0]) == 401


def test_rest_faults_fire_before_or_after_the_work(bq: BigQuery) -> None:
    bq.emulator.inject("tables.insert", {"kind": "error", "http": 403, "reason": "quotaExceeded"})
    bq.emulator.inject("tables.insert", {"kind": "lose_ack"})
    for expected in (errors.Forbidden, errors.ServiceUnavailable, errors.Conflict):
        with pytest.raises(expected):
            bq.table("t", {"a": "INT64"})
    assert bq.emulator.stats()["calls"]["tables.insert"] == 3


def test_the_control_api_refuses_what_it_does_not_know(bq: BigQuery) -> None:
    with pytest.raises(RuntimeError, match="unknown field"):
        bq.emulator.settings(schema_lag=1)
    for call, effect in [
        ("apend", {"kind": "hang"}),
        ("append", {"kind": "hang", "seconds": "1"}),
        ("append", {"kind": "error", "cod": "INTERNAL"}),
        ("append", {"kind": "error", "code": "BROKEN"}),
        ("finalize", {"kind": "in_band"}),
    ]:
        with pytest.raises(RuntimeError):
            bq.emulator.inject(call, effect)
    assert bq.emulator.faults() == []
