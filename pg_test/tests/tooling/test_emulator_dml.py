"""The emulator's DML, its tables made by SQL, and the life of a job."""

from decimal import Decimal
from typing import Any

import pytest
from support.google_clients import BigQuery, Proto, bigquery, errors

from harness.wait import until


def submit(bq: BigQuery, sql: str, **configuration: Any) -> Any:
    return bq.rest.query(sql, bigquery.QueryJobConfig(**configuration), retry=None, job_retry=None)


def test_each_clause_of_a_merge_takes_its_rows(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t (id INT64 NOT NULL, v STRING, kept STRING)")
    bq.query("INSERT d.t VALUES (1, 'a', 'k'), (2, 'b', 'k'), (3, 'c', 'k'), (4, 'd', 'k'), (5, 'e', 'k')")
    job = submit(
        bq,
        """MERGE `p.d.t` AS t
        USING (SELECT * FROM UNNEST([STRUCT(1 AS id, 'gone' AS v), (2, '7'), (6, '{f}'), (7, 'gone')])) AS s
        ON (t.id = s.id) AND (s.v != '{t}')
        WHEN MATCHED AND (s.v) = ('gone') THEN DELETE
        WHEN MATCHED THEN UPDATE SET v = CONCAT(t.v, CAST(CAST(s.v AS INT64) + @step AS STRING))
        WHEN NOT MATCHED AND v != 'gone' THEN INSERT (id, v) VALUES (id, v)
        WHEN NOT MATCHED BY SOURCE AND id = 3 THEN DELETE
        WHEN NOT MATCHED BY SOURCE AND id < 5 THEN UPDATE SET t.v = UPPER(v)""",
        query_parameters=[bigquery.ScalarQueryParameter("step", "INT64", 1)],
    )
    job.result()
    assert sorted(bq.rows("t")) == [(2, "b8", "k"), (4, "D", "k"), (5, "e", "k"), (6, "{f}", None)]
    assert (job.statement_type, job.num_dml_affected_rows, tuple(job.dml_stats)) == ("MERGE", 5, (1, 2, 2))

    bq.query("UPDATE d.t SET kept = s.v FROM (SELECT 6 AS id, 'new' AS v) s WHERE t.id = s.id")
    bq.query("UPDATE d.t SET id = id + 10, v = DEFAULT WHERE v = 'D'")
    bq.query("DELETE d.t WHERE id < 6")
    bq.query("INSERT d.t (id) SELECT MAX(id) + 1 FROM d.t")
    assert sorted(bq.rows("t")) == [(6, "{f}", "new"), (14, None, "k"), (15, None, None)]
    bq.query("TRUNCATE TABLE d.t")
    assert bq.rows("t") == []


def test_values_pass_through_a_merge_unchanged(bq: BigQuery) -> None:
    values = """BIGNUMERIC '-1.00000000000000000000000000000000000001' AS k, NUMERIC '0.123456789' AS n,
        CAST('NaN' AS FLOAT64) AS f, -0.0 AS z, b'\\xff\\x00' AS b, JSON '{"a":18446744073709551615}' AS j,
        JSON 'null' AS jn, ['x', ''] AS a, TIMESTAMP '0001-01-01 00:00:00.000001' AS at_, STRUCT(1 AS x) AS r,
        INTERVAL '-1-2 3 4:5:6.000007' YEAR TO SECOND AS i"""
    bq.query(f"CREATE TABLE d.s AS SELECT {values}")
    bq.query("CREATE TABLE d.t AS SELECT * REPLACE (k + BIGNUMERIC '1e-38' AS k) FROM d.s")
    bq.query(
        "MERGE d.t USING d.s n ON t.k = n.k WHEN NOT MATCHED THEN INSERT ROW "
        "WHEN NOT MATCHED BY SOURCE THEN DELETE"
    )
    show = "SELECT FORMAT('%T', t) FROM {} t"
    assert bq.query(show.format("d.t")) == bq.query(show.format(f"(SELECT {values})"))


def test_a_failed_statement_changes_nothing(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t (id INT64 NOT NULL, s STRING(2), n NUMERIC(3, 1), a ARRAY<INT64>)")
    bq.query("INSERT d.t (id, n) VALUES (1, 1.25), (2, NULL)")
    before = [(1, None, Decimal("1.3"), []), (2, None, None, [])]
    twice = "MERGE d.t USING (SELECT 1 AS id UNION ALL SELECT 1) s ON t.id = s.id WHEN MATCHED THEN"
    cases = {
        f"{twice} UPDATE SET n = 0": "at most one source row",
        "UPDATE d.t SET id = NULLIF(id, 2) WHERE TRUE": "Required field",
        "UPDATE d.t SET id = DIV(1, 2 - id) WHERE TRUE": "division by zero",
        "UPDATE d.t SET s = REPEAT('é', id + 1) WHERE TRUE": "too long",
        "UPDATE d.t SET n = id * 50 WHERE TRUE": "out of range",
        "UPDATE d.t SET a = [NULLIF(id, 2)] WHERE TRUE": "null element",
        "UPDATE d.t SET id = '1' WHERE TRUE": "cannot be assigned",
        "CREATE OR REPLACE TABLE d.t AS SELECT ERROR('no') AS id": "no",
        "CREATE OR REPLACE TABLE d.t CLUSTER BY id AS SELECT 1 AS id": "different partitioning",
    }
    for sql, message in cases.items():
        with pytest.raises(errors.BadRequest, match=message):
            bq.query(sql)
        assert sorted(bq.rows("t")) == before
    bq.query(f"{twice} DELETE")
    assert bq.rows("t") == before[1:]


def test_a_job_changes_at_most_4000_partitions(bq: BigQuery) -> None:
    days = "SELECT DATE '2000-01-01' + n AS day FROM UNNEST(GENERATE_ARRAY(1, 4000)) n"
    more = f"{days} UNION ALL SELECT NULL"
    create = "CREATE OR REPLACE TABLE d.t PARTITION BY day CLUSTER BY day OPTIONS (labels = [('a', 'b')]) AS"
    bq.query(f"{create} {days}")
    table = bq.rest.get_table("d.t")
    assert (table.time_partitioning.type_, table.clustering_fields, table.labels) == (
        "DAY",
        ["day"],
        {"a": "b"},
    )
    bq.query("INSERT d.t VALUES (NULL)")
    for sql in (f"{create} {more}", "DELETE d.t WHERE TRUE"):
        with pytest.raises(errors.BadRequest, match="allowed 4000, query produces 4001"):
            bq.query(sql)
    bq.query("CREATE TABLE d.months PARTITION BY DATE_TRUNC(day, MONTH) AS SELECT * FROM d.t")
    assert len(bq.rows("months")) == 4001
    with pytest.raises(errors.BadRequest, match="PARTITION BY expression"):
        bq.query("CREATE TABLE d.bad (t TIMESTAMP) PARTITION BY t")


def test_a_script_runs_in_order_and_stops_at_its_first_error(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t AS SELECT ';é' AS v;")
    script = """CREATE TABLE `p`.`d`.`t__next` CLUSTER BY v AS SELECT CONCAT(v, ';é') AS v FROM d.t;
        DROP TABLE `p.d.t`; ALTER TABLE `p`.`d`.`t__next` RENAME TO `t`"""
    bq.query(script, dry_run=True)
    assert bq.query(f"{script}; SELECT v FROM d.t") == [(";é;é",)]
    assert (bq.rest.get_table("d.t").clustering_fields, bq.emulator.jobs()[-1]["type"]) == (["v"], "SCRIPT")
    bq.emulator.inject("statement", {"kind": "error"}, table="DROP")
    with pytest.raises(errors.BadRequest, match="Injected"):
        bq.query(script)
    assert [table.table_id for table in bq.rest.list_tables("d")] == ["t", "t__next"]
    with pytest.raises(errors.Conflict):
        bq.query("ALTER TABLE d.t__next RENAME TO t")
    bq.table("keyed", {"id": "INT64"}, key=["id"])
    with pytest.raises(errors.BadRequest, match="primary key"):
        bq.query("ALTER TABLE d.keyed RENAME TO other")


def test_concurrent_statements_lose_no_update(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t AS SELECT 0 AS n")
    bq.emulator.inject("job", {"kind": "hang"}, times=None)
    jobs = [submit(bq, "UPDATE d.t SET n = n + 1 WHERE TRUE") for _ in range(3)]
    bq.emulator.clear_faults()
    for job in jobs:
        job.result()
    assert bq.rows("t") == [(3,)]


def test_jobs_can_be_held_failed_cancelled_and_looked_up(bq: BigQuery) -> None:
    bq.query("CREATE TABLE d.t (n INT64)")

    def insert(n: int, effect: dict[str, Any], **configuration: Any) -> Any:
        bq.emulator.inject("job", effect, table=f"({n})")
        return submit(bq, f"INSERT d.t VALUES ({n})", **configuration)

    def ending(job: Any) -> str | None:
        until(lambda: bq.rest.get_job(job.job_id).state == "DONE", "the job to end")
        return (bq.rest.get_job(job.job_id).error_result or {}).get("reason")

    assert ending(insert(1, {"kind": "error"})) == "jobBackendError"
    cancelled = insert(2, {"kind": "hang"}, labels={"by": "me"})
    cancelled.cancel()
    assert ending(cancelled) == "stopped"
    assert bq.rest.get_job(cancelled.job_id).labels == {"by": "me"}
    timed = insert(3, {"kind": "hang"}, job_timeout_ms=600_000)
    delayed = insert(4, {"kind": "delay", "ms": 600_000}, default_dataset="p.d")
    assert [job["state"] for job in bq.emulator.jobs()[-2:]] == ["RUNNING", "RUNNING"]
    bq.emulator.advance(600)
    assert (ending(timed), ending(delayed)) == ("stopped", None)

    late = insert(5, {"kind": "store_and_hang"})
    until(lambda: (5,) in bq.rows("t"), "the row")
    bq.emulator.settings(unstoppable_jobs=True)
    deaf = insert(6, {"kind": "hang"})
    late.cancel(), deaf.cancel()
    lookup = "SELECT state, error_result.reason FROM `region-us`.INFORMATION_SCHEMA.JOBS WHERE job_id = '{}'"
    assert bq.query(lookup.format(deaf.job_id)) == [("RUNNING", None)]
    assert bq.query(lookup.format(timed.job_id)) == [("DONE", "stopped")]
    bq.emulator.clear_faults()
    assert (ending(late), ending(deaf)) == (None, None)
    assert sorted(bq.rows("t")) == [(4,), (5,), (6,)]
    [entry] = [job for job in bq.emulator.jobs() if job["id"] == deaf.job_id]
    assert (entry["cancel_requested"], entry["type"], entry["affected_rows"]) == (True, "INSERT", 1)


def test_a_test_can_tamper_with_a_cdc_table_and_make_it_stale(bq: BigQuery) -> None:
    stream = bq.table("t", {"id": "INT64", "v": "STRING"}, key=["id"])
    connection = bq.connect(stream, Proto(id="int64", v="string", _CHANGE_TYPE="string"))

    def upsert(value: str) -> None:
        connection.append(*[{"id": n, "v": value, "_CHANGE_TYPE": "UPSERT"} for n in (1, 2)])

    upsert("a")
    assert bq.emulator.tamper("UPDATE p.d.t SET v = 'x' WHERE id = 1") == 1
    bq.emulator.tamper("DELETE p.d.t WHERE id = 2")
    bq.emulator.tamper("INSERT p.d.t VALUES (3, 'y')")
    assert (sorted(bq.rows("t")), bq.emulator.jobs()) == ([(1, "x"), (3, "y")], [])
    upsert("b")
    assert sorted(bq.rows("t")) == [(1, "b"), (2, "b"), (3, "y")]

    bq.query("ALTER TABLE d.t SET OPTIONS (max_staleness = INTERVAL 15 MINUTE)")
    watermark = "SELECT upsert_stream_apply_watermark FROM d.INFORMATION_SCHEMA.TABLES"
    bq.emulator.freeze("p.d.t")
    frozen = bq.query(watermark)
    upsert("c")
    assert (bq.query("SELECT v FROM d.t WHERE id = 1"), bq.query(watermark)) == ([("b",)], frozen)
    bq.emulator.advance(900)
    assert bq.query("SELECT v FROM d.t WHERE id = 1") == [("c",)]
    assert bq.query(watermark) > frozen
