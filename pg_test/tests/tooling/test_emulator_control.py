"""The emulator's table functions, permissions, quotas and aids to the benchmark."""

from typing import Any

import pytest
from support.google_clients import BigQuery, Proto, bigquery, errors, grpc, outcome


def function(name: str, body: str) -> Any:
    argument = bigquery.RoutineArgument(
        name="most", data_type=bigquery.StandardSqlDataType(bigquery.StandardSqlTypeNames.INT64)
    )
    return bigquery.Routine(f"p.d.{name}", type_="TABLE_VALUED_FUNCTION", arguments=[argument], body=body)


def test_table_functions_are_kept_analyzed_and_called(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t AS SELECT id FROM UNNEST([1, 2, 3]) id")
    bq.rest.create_routine(function("f", "SELECT id FROM `p.d.t` WHERE id <= most"))
    bq.query(
        "CREATE OR REPLACE TABLE FUNCTION d.g(at_ TIMESTAMP, id INT64) OPTIONS (description = 'outer') AS "
        "(SELECT id FROM d.f(EXTRACT(DAY FROM at_)))"
    )
    bq.query("CREATE VIEW d.v AS SELECT * FROM d.g('2020-01-02', 9)")
    cases = {
        "SELECT SUM(id) FROM d.v": 3,
        "SELECT COUNT(*) FROM `p.d.f`(2) AS a CROSS JOIN p.d.f(3) b WHERE a.id < b.id": 3,
        "SELECT COUNT(*) FROM d.f((SELECT MIN(id) FROM d.t))": 1,
        "SELECT COUNT(*) FROM d.f(NULL)": 0,
    }
    assert {sql: bq.query(sql)[0][0] for sql in cases} == cases
    for sql in ("SELECT * FROM d.f()", "SELECT * FROM d.f('1')", "SELECT nope FROM d.f(1)"):
        with pytest.raises(errors.BadRequest):
            bq.query(sql)

    with pytest.raises(errors.Conflict):
        bq.rest.create_routine(function("f", "SELECT 1 AS id"))
    for routine in (function("bad", "SELECT nope FROM d.t"), function("a-b", "SELECT 1 AS id")):
        with pytest.raises(errors.BadRequest):
            bq.rest.create_routine(routine)
    bq.rest.update_routine(function("f", "SELECT most * 10 AS id"), ["type_", "arguments", "body"])
    assert bq.query("SELECT id FROM d.v") == [(20,)]
    assert [routine.routine_id for routine in bq.rest.list_routines("d")] == ["f", "g"]
    outer = bq.rest.get_routine("p.d.g")
    assert (outer.description, [a.name for a in outer.arguments]) == ("outer", ["at_", "id"])
    bq.rest.delete_routine("p.d.f")
    with pytest.raises(errors.NotFound):
        bq.query("SELECT id FROM d.v")
    bq.query("DROP TABLE FUNCTION d.g")
    assert list(bq.rest.list_routines("d")) == []


def test_a_denied_permission_stops_only_what_needs_it(bq: BigQuery) -> None:
    stream = bq.table("t", {"id": "INT64"})
    actions = {
        "bigquery.datasets.get": lambda: bq.rest.get_dataset("d"),
        "bigquery.tables.list": lambda: list(bq.rest.list_tables("d")),
        "bigquery.tables.create": lambda: bq.query("CREATE TABLE d.u (a INT64)", dry_run=True),
        "bigquery.tables.getData": lambda: bq.query("SELECT * FROM d.t"),
        "bigquery.tables.updateData": lambda: bq.write.get_write_stream(name=stream, retry=None),
    }
    for permission, action in actions.items():
        bq.emulator.deny(permission, dataset="d")
        with pytest.raises(errors.Forbidden):
            action()
        bq.emulator.deny(*(actions.keys() - {permission}))
        action()
        bq.emulator.deny(permission, dataset="other")
        action()
    bq.emulator.deny("bigquery.jobs.create", "bigquery.tables.get")
    with pytest.raises(errors.Forbidden, match=r"jobs\.create"):
        bq.query("SELECT 1", dry_run=True)
    asked = ["bigquery.tables.get", "bigquery.tables.update"]
    assert bq.rest.test_iam_permissions("p.d.t", asked) == {"permissions": asked[1:]}
    assert bq.rest.test_iam_permissions("p.d.missing", asked) == {}


def test_connections_and_refusals_are_counted(bq: BigQuery) -> None:
    proto, streams = Proto(id="int64"), [bq.table(name, {"id": "INT64"}) for name in "ab"]
    bq.emulator.settings(connection_quota=1)
    connection = bq.connect(streams[0], proto, client=bq.write_client(compression=grpc.Compression.Gzip))
    for number in range(4):
        connection.stream = streams[number % 2]
        assert outcome(connection.append({"id": number})) == "OK"
    assert (bq.rows("a"), bq.rows("b")) == ([(0,), (2,)], [(1,), (3,)])
    second = bq.connect(streams[0], proto)
    second.send({"id": 9})
    assert second.ending() == "RESOURCE_EXHAUSTED"
    with pytest.raises(errors.Forbidden):
        for _ in range(50):
            bq.rest.update_table(bigquery.Table("p.d.a"), ["description"], retry=None)
    stats = bq.emulator.stats()
    assert stats["refusals_by_quota"] == {"connections": 1, "table update operations": 1}
    assert [
        stats[key] for key in ("quota_refusals", "compressed_connections", "multiplexed_connections")
    ] == [2, 1, 1]


def test_deferred_appends_can_be_listed_and_drained(bq: BigQuery) -> None:
    bq.emulator.settings(defer_decoding=True)
    for name in "ab":
        connection = bq.connect(bq.table(name, {"id": "INT64", "v": "STRING"}), Proto(id="int64", v="string"))
        connection.append({"id": 1, "v": "x"}, {"id": 2})
        connection.append({"id": 3})
    (first, early), (second, late) = bq.emulator.arrivals("p.d.a", "id")
    assert first <= second and (early, late) == (["1", "2"], ["3"])
    assert bq.emulator.drain("p.d.a", ["id", "v"]) == bq.emulator.digest("p.d.b", ["id", "v"])
    assert (bq.emulator.drain("p.d.a", ["id"]), bq.rows("a")) == ((0, 0), [])
