"""The emulator bills what Google would, and prunes only where Google promises to."""

from support.google_clients import BigQuery, bigquery

# Ten partitions of one row. Its columns have 8, 8 and 100 bytes.
TABLE = """CREATE TABLE d.t PARTITION BY DATE(ts) AS
           SELECT n AS id, TIMESTAMP '2026-01-01' + INTERVAL n DAY AS ts, REPEAT('x', 98) AS s
           FROM UNNEST(GENERATE_ARRAY(0, 9)) n"""
LAST = "ts >= '2026-01-10'"


def processed(bq: BigQuery, sql: str, dry_run: bool = True) -> int:
    job = bq.rest.query(sql, bigquery.QueryJobConfig(dry_run=dry_run))
    if not dry_run:
        job.result()
    return int(job.total_bytes_processed)


def test_a_query_pays_for_the_columns_that_it_needs_in_the_partitions_that_constants_leave(
    bq: BigQuery,
) -> None:
    bq.query(TABLE)
    bq.query(
        """CREATE VIEW d.v AS WITH w AS (SELECT id, ts AS made, UPPER(s) AS s FROM d.t)
           SELECT * FROM w UNION ALL SELECT 0, NULL, 'x'"""
    )
    bq.query("CREATE TABLE FUNCTION d.f(since TIMESTAMP) AS SELECT * FROM d.t WHERE ts >= since")
    expected = {
        "SELECT * FROM d.t LIMIT 1": 1160,
        "SELECT COUNT(*) FROM d.t": 0,
        "SELECT a.id FROM d.t a JOIN d.t b USING (id)": 80,
        f"SELECT s FROM d.t WHERE {LAST} AND id > 0": 116,
        "SELECT id FROM d.t WHERE DATE(ts) IN ('2026-01-01', '2026-01-03') OR ts IS NULL": 32,
        "SELECT id FROM d.t WHERE TIMESTAMP '2026-01-02 12:00:00' = ts": 16,
        "SELECT id FROM d.t WHERE ts < TIMESTAMP_SUB(CURRENT_TIMESTAMP(), INTERVAL 20000 DAY)": 0,
        "SELECT id FROM d.v WHERE made >= '2026-01-09'": 32,
        "SELECT id FROM d.f('2026-01-10')": 16,
        f"SELECT id FROM d.t WHERE {LAST} OR id = 0": 160,
        "SELECT id FROM d.t WHERE ts + INTERVAL 1 DAY > '2026-01-10'": 160,
        "SELECT id FROM d.t WHERE ts >= (SELECT TIMESTAMP '2026-01-10')": 160,
        "SELECT id FROM d.f((SELECT MAX(ts) FROM d.t))": 160,
        f"SELECT n FROM (SELECT ts, RANK() OVER (ORDER BY id) AS n FROM d.t) WHERE {LAST}": 160,
    }
    assert {sql: processed(bq, sql) for sql in expected} == expected
    job = bq.rest.query("SELECT id FROM d.t")
    job.result()
    assert (job.total_bytes_processed, job.total_bytes_billed) == (80, 10 << 20)


def test_dml_also_pays_for_the_partitions_that_it_changes(bq: BigQuery) -> None:
    bq.query(TABLE)
    merge = (
        "MERGE d.t USING (SELECT 9 AS id) s ON t.id = s.id{} WHEN MATCHED{} THEN UPDATE SET id = 9{}".format
    )
    insert, last = " WHEN NOT MATCHED THEN INSERT (id) VALUES (0)", f" AND {LAST}"
    expected = {
        merge("", "", ""): 80 + 116,
        merge("", last, ""): 16 + 116,
        merge(last, "", ""): 160 + 116,
        merge("", last, insert): 160 + 116,
        merge(last, last, insert): 16 + 116,
        f"DELETE d.t WHERE {LAST}": 8 + 116,
        "INSERT d.t (id) SELECT MAX(id) FROM d.t": 72,
        "TRUNCATE TABLE d.t": 0,
    }
    assert {sql: processed(bq, sql, dry_run=False) for sql in expected} == expected
