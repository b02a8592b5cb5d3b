"""`bq_cdc.plan` foretells what `add_table` does, and does none of it."""

import psycopg
import pytest
from support import slots

ODD = """
CREATE TABLE t (id int PRIMARY KEY, "a.b" text, a_b text, "Tag" uuid, tag bytea, _change_type bool,
                total numeric(12, 2), wide numeric, due date, at timestamptz, clock time, doc json,
                tags int[], big bigint, cents numeric(30, 2));
INSERT INTO t (id, total, wide, due, at, clock, doc, tags, big, cents) VALUES
    (1, 'NaN', 'NaN', 'infinity', '-infinity', '24:00', '{"a": 1, "a": 2}', '[0:0]={1}', 9007199254740993, 'NaN'),
    (2, 1, 1e50, '20000-01-01', '20000-01-01', '1:00', '0.12345678901234567890123', '{}', 1, 1e25),
    (3, 1, 1e-50, NULL, NULL, NULL, (repeat('[', 501) || repeat(']', 501))::json, NULL, 1, 0.5),
    (4, 1, 'infinity', NULL, NULL, NULL, NULL, NULL, 1, 1)
"""
TYPES = """column_types => '{"big": "FLOAT64", "cents": "INT64"}'"""


def plan(stack, arguments):
    stack.notices.clear()
    return {row["name"]: row for row in stack.rows(f"SELECT * FROM bq_cdc.plan({arguments})")}


def said(stack):
    return " ".join(f"{n.message_primary} {n.message_detail} {n.message_hint}" for n in stack.notices)


def test_names_types_key_and_flags_are_those_that_come_to_pass(stack):
    stack.sql(ODD)
    stack.sql("SET default_transaction_read_only = on")
    planned = plan(stack, f"'t', {TYPES}")
    assert 'would become the mirror "replica.t"' in said(stack)
    assert stack.sql("TABLE bq_cdc.tables") == [] and slots(stack) == []
    assert [name for name, row in planned.items() if row["note"] == "key"] == ["id"]

    stack.disconnect()
    stack.sql(f"SELECT bq_cdc.add_table('t', {TYPES})")
    stack.sync()
    assert [(name, row["bq_name"], row["bq_type"]) for name, row in planned.items()] == stack.sql(
        "SELECT column_name, bq_name, bq_type FROM bq_cdc.columns"
    )
    foreseen = {(name, reason) for name, row in planned.items() for reason in (row["may_flag"] or "").split()}
    assert foreseen == set(stack.sql("SELECT column_name, reason FROM bq_cdc.flagged_values"))


def test_estimates_follow_the_statistics_and_the_options_and_need_no_set_up(make_stack):
    stack = make_stack({"shared_preload_libraries": ""}, destination=False, start_sidecar=False)
    stack.sql("""
        CREATE TABLE orders (id bigint PRIMARY KEY, note text, email text, ssn text, created_at timestamptz)
            PARTITION BY HASH (id);
        CREATE TABLE even PARTITION OF orders FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE odd PARTITION OF orders FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO orders SELECT i, CASE WHEN i % 2 = 0 THEN repeat('x', 98) END, 'e', 's', now()
        FROM generate_series(1, 5000) i""")
    assert 2500 < plan(stack, "'orders'")["id"]["rows"] < 10000 and "ANALYZE" in said(stack)
    stack.sql("ANALYZE even, odd")
    planned = plan(stack, """'orders', exclude_columns => '{ssn}', mask => '{"email": "sha256"}'""")
    assert {name: (row["note"], row["rows"]) for name, row in planned.items() if row["note"]} == {
        "id": ("key", 5000),
        "email": ("sha256", 5000),
        "ssn": ("excluded", 5000),
    }
    expected = [8 * 5000, 100 * 2500, 66 * 5000, 0, 8 * 5000]
    assert [row["bytes"] for row in planned.values()] == pytest.approx(expected, rel=0.02)
    assert planned["ssn"]["bq_name"] is None and "About 5000 rows and 645 kB." in said(stack)
    output = stack.pg.run("psql", "-X", "-c", "SELECT * FROM bq_cdc.plan('orders')")
    assert max(map(len, output.splitlines())) <= 80, output


def test_refusals_show_and_a_source_without_wal_gets_a_cursor(stack):
    stack.sql("""
        CREATE TABLE keyless (v int);
        CREATE UNLOGGED TABLE carts (id int PRIMARY KEY, deleted_at timestamptz, updated_at timestamptz);
        CREATE VIEW totals AS SELECT count(*) FROM carts;
        CREATE ROLE dba; SELECT bq_cdc.grant_admin('dba')""")
    assert list(plan(stack, "'keyless'")) == ["v"]
    assert "would refuse" in said(stack) and "no primary key" in said(stack)
    assert plan(stack, "'totals'")["count"]["rows"] is None and "capture => 'full'" in said(stack)
    assert plan(stack, "'carts'")["updated_at"]["note"] == "cursor"
    stack.sql(stack.notices[0].message_hint.removeprefix("Run: "))
    assert stack.value("SELECT table_name FROM bq_cdc.tables") == "carts"

    for statement, error in [
        ("SELECT bq_cdc.plan('keyless', 'sideways')", psycopg.errors.InvalidParameterValue),
        ("SELECT bq_cdc.plan(NULL)", psycopg.errors.InvalidParameterValue),
        ("SELECT bq_cdc.plan('pg_class')", psycopg.errors.WrongObjectType),
        ("SET LOCAL ROLE dba; SELECT bq_cdc.plan('keyless')", psycopg.errors.InsufficientPrivilege),
    ]:
        with pytest.raises(error):
            stack.sql(statement)
    arguments = (
        "SELECT array_agg(pg_get_function_arguments(oid) ORDER BY pronargs) FROM pg_proc WHERE proname = %s"
    )
    assert stack.value(arguments, ["plan"]) == stack.value(arguments, ["add_table"])
