"""From CREATE EXTENSION to a verified replica of a schema. BQ_CDC_TEST_TABLES sets its size."""

import os
import time

TABLES = int(os.environ.get("BQ_CDC_TEST_TABLES", "6"))
ROWS = 100


def test_a_few_statements_give_a_verified_replica_of_a_schema(make_stack):
    stack = make_stack(extension=False)
    for number in range(TABLES):
        name = f"t{number}_log" if number % 5 == 4 else f"t{number}"
        stack.sql(f"""
            CREATE TABLE {name} (id bigint PRIMARY KEY, name text, total numeric(12, 2), at timestamptz);
            INSERT INTO {name} SELECT i, md5(i::text), i / 7.0, now() FROM generate_series(1, {ROWS}) i""")

    def step(statement, params=None):
        started = time.monotonic()
        rows = stack.sql(statement, params)
        print(f"{time.monotonic() - started:6.1f} s  {statement}")
        return rows

    step("CREATE EXTENSION bq_cdc")
    step("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])
    assert step("SELECT * FROM bq_cdc.check() WHERE status <> 'ok'") == []
    added = step("""SELECT result FROM bq_cdc.add_schema('public', modes => '{"%_log": "append_only"}')""")
    assert added == [("added",)] * TABLES
    assert step("SELECT bq_cdc.wait_for_sync('20 min')") == [(True,)]
    verified = step("SELECT matches, bigquery_rows FROM bq_cdc.tables, bq_cdc.verify(table_name::regclass)")
    assert verified == [(True, ROWS)] * TABLES
    assert stack.sql("TABLE bq_cdc.diagnosis") == [("Nothing is wrong.",)]
