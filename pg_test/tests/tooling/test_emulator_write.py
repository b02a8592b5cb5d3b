"""The emulator's Storage Write API, as Google's own client sees it."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import pytest
from support.google_clients import (
    BigQuery,
    Detail,
    Proto,
    bigquery,
    detail,
    errors,
    grpc,
    outcome,
    storage,
)

from harness.wait import until

COLUMNS = {"id": "INT64", "v": "STRING"}
PLAIN = Proto(id="int64", v="string")
CDC = Proto(id="int64", v="string", _CHANGE_TYPE="string", _CHANGE_SEQUENCE_NUMBER="string")
DAY = 86_400


def change(kind: str, key: int | None, sequence: str, value: str | None = None) -> dict[str, Any]:
    return {"id": key, "v": value, "_CHANGE_TYPE": kind, "_CHANGE_SEQUENCE_NUMBER": sequence}


def test_googles_managed_writer_appends_at_offsets(bq: BigQuery) -> None:
    bq.table("t", COLUMNS)
    stream = bq.stream("t")
    managed = import_module("google.cloud.bigquery_storage_v1.writer")
    writer = managed.AppendRowsStream(bq.write, PLAIN.request(stream, []))
    batches = [{"rows": {"serialized_rows": PLAIN.encode([{"id": n, "v": ""}, {}])}} for n in (0, 2)]
    sent = [
        writer.send(storage.types.AppendRowsRequest(proto_rows=b, offset=2 * n))
        for n, b in enumerate(batches)
    ]
    assert [future.result().append_result.offset for future in sent] == [0, 2]
    writer.close()
    assert bq.finalize(stream) == 4
    assert bq.rows("t", page_size=3) == [(0, ""), (None, None), (2, ""), (None, None)]


def test_wrong_offsets_and_finalize_are_refused_in_band(bq: BigQuery) -> None:
    bq.table("t", COLUMNS)
    connection = bq.connect(bq.stream("t"), PLAIN)
    assert outcome(connection.append({"id": 1}, offset=0)) == "OK"
    overlap = connection.append({"id": 1}, {"id": 2}, offset=0)
    assert (outcome(overlap), detail(overlap)) == ("ALREADY_EXISTS", Detail.OFFSET_ALREADY_EXISTS)
    assert "expected offset 1, received 10" in connection.append({"id": 2}, offset=10).error.message
    assert "Rows must be specified" in connection.append().error.message
    assert bq.finalize(connection.stream) == bq.finalize(connection.stream) == 1
    assert detail(connection.append({"id": 2}, offset=1)) == Detail.STREAM_FINALIZED
    bq.emulator.settings(repeated_finalize="fail")
    with pytest.raises(errors.InvalidArgument):
        bq.finalize(connection.stream)
    assert bq.rows("t") == [(1, None)]


def test_pending_and_buffered_rows_wait(bq: BigQuery) -> None:
    bq.table("t", COLUMNS)
    pending, buffered = bq.stream("t", "PENDING"), bq.stream("t", "BUFFERED")
    bq.connect(pending, PLAIN).append({"id": 1})
    bq.connect(buffered, PLAIN).append({"id": 2}, {"id": 3})
    commit = {"parent": "projects/p/datasets/d/tables/t", "write_streams": [pending]}
    assert bq.write.batch_commit_write_streams(commit).stream_errors[0].code == Detail.INVALID_STREAM_STATE
    assert bq.rows("t") == []
    bq.finalize(pending)
    assert (
        bq.write.batch_commit_write_streams(commit).commit_time
        == bq.write.get_write_stream(name=pending).commit_time
    )
    assert (
        bq.write.batch_commit_write_streams(commit).stream_errors[0].code == Detail.STREAM_ALREADY_COMMITTED
    )
    bq.write.flush_rows({"write_stream": buffered, "offset": 0})
    assert bq.rows("t") == [(1, None), (2, None)]


def test_cdc_is_applied_by_sequence_number(bq: BigQuery) -> None:
    connection = bq.connect(bq.table("t", COLUMNS, key=["id"]), CDC)
    connection.append(
        change("UPSERT", 1, "10/1", "new"), change("UPSERT", 1, "F/FF", "old"), change("DELETE", 2, "5")
    )
    connection.append(change("UPSERT", 2, "4", "late"))
    assert bq.rows("t") == [(1, "new")]
    refused = connection.append(
        change("UPSERT", 3, "1"), change("UPSERT", None, "1"), change("UPSERT", 4, "x"), {"id": 5}
    )
    assert [error.index for error in refused.row_errors] == [1, 2, 3]
    assert outcome(connection.append(change("UPSERT", 3, "1"), offset=0)) == "INVALID_ARGUMENT"
    bq.emulator.advance(2 * DAY + 1)
    assert connection.ending() == "ABORTED"
    bq.connect(connection.stream, CDC).append(change("UPSERT", 2, "4", "late"))
    assert bq.rows("t") == [(1, "new"), (2, "late")]


def test_some_refusals_end_the_connection(bq: BigQuery) -> None:
    default = bq.table("t", COLUMNS, key=["id"])
    cases = [
        (bq.connect(default, PLAIN, routing=""), "INVALID_ARGUMENT", "route"),
        (bq.connect(default, Proto(id="int64", other="string")), "INVALID_ARGUMENT", "extra fields: 'other'"),
        (bq.connect(default, Proto(id="uint64")), "INVALID_ARGUMENT", "mismatched"),
        (bq.connect(bq.stream("t"), CDC), "INVALID_ARGUMENT", "default stream"),
        (bq.connect(bq.table("keyless", COLUMNS), CDC), "INVALID_ARGUMENT", "primary key"),
        (bq.connect(default.replace("/t/", "/missing/"), PLAIN), "PERMISSION_DENIED", "may not exist"),
        (bq.connect(default.replace("_default", "other"), PLAIN), "NOT_FOUND", "not found"),
    ]
    for connection, code, text in cases:
        connection.send({"id": 1})
        assert connection.ending() == code
        assert text in connection.call.details()


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_request_may_hold_20_mb(bq: BigQuery, compression: Any) -> None:
    connection = bq.connect(bq.table("t", COLUMNS), PLAIN, client=bq.write_client(compression=compression))
    assert outcome(connection.append({"v": "x" * 20_488_000})) == "OK"
    connection.send({"v": "x" * 20_989_000})
    assert connection.ending() == "INVALID_ARGUMENT"


def test_headers_wait_for_the_first_request(bq: BigQuery) -> None:
    connection = bq.connect(bq.table("t", COLUMNS), PLAIN)
    with ThreadPoolExecutor() as pool:
        headers = pool.submit(connection.call.initial_metadata)
        until(lambda: bq.emulator.stats()["open_connections"] == 1, "the connection to open")
        came_early = headers.done()
        connection.send({"id": 1})
        headers.result()
    assert not came_early


def test_default_streams_share_a_connection(bq: BigQuery) -> None:
    connection = bq.connect(bq.table("a", COLUMNS), PLAIN)
    connection.append({"id": 1})
    connection.stream, connection.proto = bq.table("b", {"x": "BOOL"}), Proto(x="bool")
    assert connection.append({"x": False}).write_stream == connection.stream
    assert (bq.rows("a"), bq.rows("b")) == ([(1, None)], [(False,)])
    connection.stream = bq.stream("b")
    connection.send({"x": True})
    assert connection.ending() == "INVALID_ARGUMENT"


def test_a_second_connection_evicts_or_is_refused(bq: BigQuery) -> None:
    bq.table("t", COLUMNS)
    stream = bq.stream("t")
    first, second, third = (bq.connect(stream, PLAIN) for _ in range(3))
    assert [outcome(connection.append({"id": 1})) for connection in (first, second)] == ["OK", "OK"]
    first.send({"id": 1})
    assert first.ending() == "ABORTED"
    bq.emulator.settings(second_connection="refuse")
    third.send({"id": 1})
    assert third.ending() == "FAILED_PRECONDITION"
    bq.emulator.advance(3 * DAY + 1)
    with pytest.raises(errors.NotFound):
        bq.finalize(stream)


def test_the_write_path_lags_behind_the_catalog(bq: BigQuery) -> None:
    bq.emulator.settings(
        denied_after_create_ms=60_000, schema_lag_ms=60_000, lost_rows_after_recreate_ms=60_000
    )
    default = bq.table("t", {"id": "INT64"})
    with pytest.raises(errors.PermissionDenied):
        bq.stream("t")
    bq.emulator.advance(60)

    table = bq.rest.get_table("d.t")
    table.schema = [*table.schema, bigquery.SchemaField("v", "STRING")]
    bq.rest.update_table(table, ["schema"])
    old, early = bq.connect(default, Proto(id="int64")), bq.connect(default, PLAIN)
    assert not old.append({"id": 1}).updated_schema.fields
    early.send({"id": 2})
    assert early.ending() == "INVALID_ARGUMENT"
    bq.emulator.advance(60)
    assert [field.name for field in old.append({"id": 3}).updated_schema.fields] == ["id", "v"]
    assert bq.rows("t") == [(1, None), (3, None)]

    bq.rest.delete_table("d.t")
    bq.table("t", COLUMNS)
    assert outcome(old.append({"id": 4})) == "OK"
    assert bq.rows("t") == []
    bq.emulator.advance(60)
    old.send({"id": 5})
    assert old.ending() == "NOT_FOUND"


def test_partitions_take_ten_years_back_and_one_ahead(bq: BigQuery) -> None:
    stream = bq.table("t", {"day": "DATE"}, timePartitioning={"type": "DAY", "field": "day"})
    rows = [{"day": int(time.time()) // DAY + days} for days in (-3660, -3640, 360, 370)]
    assert [error.index for error in bq.connect(stream, Proto(day="int32")).append(*rows).row_errors] == [
        0,
        3,
    ]


def test_injected_failures_leave_gaps_and_doubt(bq: BigQuery) -> None:
    connection = bq.connect(bq.table("t", COLUMNS), PLAIN)
    bq.emulator.inject("append", {"kind": "error", "code": "INTERNAL"}, table="other")
    bq.emulator.inject("append", {"kind": "in_band", "code": "RESOURCE_EXHAUSTED"})
    bq.emulator.inject("append", {"kind": "refuse_rows", "containing": "poison"}, times=None)
    bq.emulator.inject("append", {"kind": "lose_ack", "code": "UNAVAILABLE"}, table="d.t", skip=3)
    for rows in ([{"id": 1}], [{"id": 2}, {"v": "poison"}], [{"id": 3}], [{"id": 4}]):
        connection.send(*rows)
    assert outcome(connection.receive()) == "RESOURCE_EXHAUSTED"
    assert [error.index for error in connection.receive().row_errors] == [1]
    assert outcome(connection.receive()) == "OK"
    assert connection.ending() == "UNAVAILABLE"
    assert bq.rows("t") == [(3, None), (4, None)]
    assert [fault["fired"] for fault in bq.emulator.faults()] == [0, 1, 1, 1]

    bq.emulator.inject("create_stream", {"kind": "lose_ack", "code": "DEADLINE_EXCEEDED"}, table="p.d.t")
    with pytest.raises(errors.DeadlineExceeded):
        bq.stream("t")
    assert bq.emulator.stats()["streams_created"] == 1


@pytest.mark.parametrize(("kind", "stored"), [("hang", 0), ("store_and_hang", 1)])
def test_a_hung_append_outlives_its_client(bq: BigQuery, kind: str, stored: int) -> None:
    connection = bq.connect(bq.table("t", COLUMNS), PLAIN)
    bq.emulator.inject("append", {"kind": kind})
    for key in range(3):
        connection.send({"id": key})
    until(
        lambda: bq.emulator.stats()["peak_unanswered_requests"] == 3 and bq.emulator.faults()[0]["fired"],
        "all three requests to wait",
    )
    connection.close()
    until(
        lambda: bq.emulator.stats()["open_connections"] == 0 and len(bq.rows("t")) == stored,
        "the connection to close",
    )
    bq.emulator.clear_faults()
    until(lambda: len(bq.rows("t")) == 3, "the held rows")


def test_shaping_delays_answers_and_overlaps_round_trips(bq: BigQuery) -> None:
    bq.emulator.settings(round_trip_ms=500, connection_mb_per_s=10)
    connection = bq.connect(bq.table("t", COLUMNS), PLAIN)
    start = time.monotonic()
    for _ in range(40):
        connection.send({"v": "x" * 100_000})
    assert {outcome(connection.receive()) for _ in range(40)} == {"OK"}
    assert 0.9 <= time.monotonic() - start < 15


def test_deferred_rows_are_checked_by_the_first_read(bq: BigQuery) -> None:
    bq.emulator.settings(defer_decoding=True)
    connection = bq.connect(bq.table("t", COLUMNS, key=["id"]), CDC)
    connection.append(change("UPSERT", 1, "2", "a"), change("UPSERT", 1, "1", "b"), change("UPSERT", 2, "1"))
    hashes = [int.from_bytes(hashlib.md5(row).digest()[:8], "big", signed=True) for row in (b"a|1", b"\\N|2")]
    assert bq.emulator.digest("p.d.t", ["v", "id"]) == (2, sum(hashes))
    assert outcome(connection.append(change("MERGE", 3, "1"))) == "OK"
    assert bq.emulator.stats()["tables"]["p.d.t"]["rows"] == 4
    with pytest.raises(RuntimeError, match="not a valid CHANGE_TYPE"):
        bq.emulator.digest("p.d.t", ["id"])
