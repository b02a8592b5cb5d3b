"""bq_cdc.verify finds what differs, in both modes, and mends it on request."""

import json

import pytest
from psycopg import errors
from support import PAIR, add, add_pair, generations, on_pair
from support.verifying import CLEAN, differences, tamper, verify

from harness.wait import until

ORDERS = """
    CREATE TABLE {t} (id int PRIMARY KEY, item text, note text, total numeric(12, 2));
    INSERT INTO {t} SELECT n, 'item ' || n, '', n FROM generate_series(1, 60) n
"""


def clone(stack, table, where, **changed):
    """Adds a row to the table in BigQuery, like one that it has."""
    if stack.table(table)["write_mode"] == "append_only":
        changed |= {"_etl_key": "CONCAT(_etl_key, 'ff')", "_etl_uuid": "GENERATE_UUID()"}
    replaced = ", ".join(f"{value} AS {name}" for name, value in changed.items())
    tamper(stack, table, f"INSERT INTO {{t}} SELECT * REPLACE ({replaced}) FROM {{t}} WHERE {where}")


def test_a_changed_cell_a_missing_row_an_extra_row_and_swapped_values_are_found_and_mended(stack):
    add_pair(stack, ORDERS)
    on_pair(stack, "UPDATE {t} SET total = 0.5 WHERE id > 55; DELETE FROM {t} WHERE id = 60")
    for table in PAIR:
        assert verify(stack, table, repair=True) == CLEAN | {"source_rows": 59, "bigquery_rows": 59}
        tamper(stack, table, "UPDATE {t} SET total = 7.01 WHERE id = 7")
        found = verify(stack, table)
        assert (found["matches"], found["bigquery_rows"], found["differing_rows"]) == (False, 59, 1)
        assert found["differing_keys"] == [{"key": {"id": 7}, "difference": "changed"}]

        tamper(stack, table, "DELETE FROM {t} WHERE id IN (10, 11)")
        clone(stack, table, "id = 1", id="1000")
        tamper(stack, table, "UPDATE {t} SET item = IF(id = 20, 'item 21', 'item 20') WHERE id IN (20, 21)")
        tamper(stack, table, "UPDATE {t} SET note = NULL WHERE id = 30")
        tamper(stack, table, "UPDATE {t} SET item = 'item ', note = '31' WHERE id = 31")
        found = verify(stack, table)
        assert (found["source_rows"], found["bigquery_rows"], found["differing_rows"]) == (59, 58, 8)
        changed = dict.fromkeys([7, 20, 21, 30, 31], "changed")
        assert differences(found) == changed | {10: "missing", 11: "missing", 1000: "extra"}
    assert generations(stack) == [0, 0], "nothing is copied unless it differs and repair is asked for"

    before = stack.history("history")
    for table in PAIR:
        assert verify(stack, table, repair=True)["differing_rows"] == 8
        assert "will be repaired" in stack.notices[-1].message_primary
        assert verify(stack, table) == CLEAN | {"source_rows": 59, "bigquery_rows": 59}
    assert generations(stack) == [0, 0]
    assert stack.history("history")[: len(before)] == before


def test_only_checksums_leave_bigquery_and_a_wide_difference_gives_a_sample(stack):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t SELECT n, n FROM generate_series(1, 4000) n"
    )
    add(stack, "t")
    tamper(stack, "t", "UPDATE {t} SET v = 0 WHERE id = 1234")
    earlier = len(stack.emulator.jobs())
    assert differences(verify(stack, "t")) == {1234: "changed"}
    sums, names = [
        stack.bq.query(f"SELECT COUNT(*) AS n FROM ({job['sql']})")[0]["n"]
        for job in stack.emulator.jobs()[earlier:]
    ]
    assert sums < 2400 and names == 1

    tamper(stack, "t", "UPDATE {t} SET v = -v WHERE MOD(id, 2) = 1")
    found = verify(stack, "t")
    assert (found["matches"], found["differing_rows"]) == (False, None)
    assert len(differences(found)) == 100
    assert all(key % 2 == 1 or key == 1234 for key in differences(found))


def test_identical_rows_without_a_key_are_counted(stack):
    stack.sql("CREATE TABLE log (what text, n int); ALTER TABLE log REPLICA IDENTITY FULL")
    stack.sql("INSERT INTO log VALUES ('a', 1), ('a', 1), ('a', 1), ('b', NULL), ('b', NULL)")
    add(stack, "log", "append_only")
    stack.sql("INSERT INTO log VALUES ('a', 1); UPDATE log SET n = 2 WHERE ctid = '(0,1)'")
    assert verify(stack, "log") == CLEAN | {"source_rows": 6, "bigquery_rows": 6}
    clone(stack, "log", "what = 'b'")
    found = verify(stack, "log")
    assert (found["bigquery_rows"], found["differing_rows"]) == (8, 2)
    assert found["differing_keys"] == [{"key": {"what": "b", "n": None}, "difference": "extra"}]


def test_it_compares_after_filter_and_mask_and_shows_a_masked_key_hashed(stack):
    definition = """
        CREATE TABLE {t} (email text PRIMARY KEY, region text, card text, secret text);
        ALTER TABLE {t} REPLICA IDENTITY FULL;
        INSERT INTO {t} SELECT n || '@example.com', (ARRAY['eu', 'us'])[n % 2 + 1], n, n FROM generate_series(1, 10) n
    """
    mask = json.dumps({"email": "sha256", "card": "null"})
    add_pair(stack, definition, row_filter="region = 'eu'", mask=mask, exclude_columns="{secret}")
    on_pair(stack, "UPDATE {t} SET region = 'eu' WHERE email = '1@example.com'")
    for table in PAIR:
        assert verify(stack, table) == CLEAN | {"source_rows": 6, "bigquery_rows": 6}
        hashed = stack.value("SELECT bq_cdc.preview(%s, 1)", [table])["email"]
        assert "@" not in hashed
        tamper(stack, table, f"DELETE FROM {{t}} WHERE email = '{hashed}'")
        assert verify(stack, table)["differing_keys"] == [{"key": {"email": hashed}, "difference": "missing"}]


def test_rows_that_are_kept_from_detached_partitions_are_no_difference(stack):
    definition = """
        CREATE TABLE {t} (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
        CREATE TABLE {t}_old PARTITION OF {t} FOR VALUES FROM (0) TO (10);
        CREATE TABLE {t}_new PARTITION OF {t} FOR VALUES FROM (10) TO (100);
        INSERT INTO {t} SELECT n, n FROM generate_series(5, 14) n
    """
    add_pair(stack, definition, keep_detached=True)
    on_pair(stack, "ALTER TABLE {t} DETACH PARTITION {t}_old")
    for table in PAIR:
        assert verify(stack, table) == CLEAN | {"source_rows": 5, "bigquery_rows": 5}
        clone(stack, table, "id = 14", id="15")
        assert differences(verify(stack, table, repair=True)) == {15: "extra"}
        assert verify(stack, table)["matches"]
    assert len(stack.mirror("mirror")) == 10


def test_max_staleness_is_waited_for_and_hides_no_difference(stack):
    stack.sql(ORDERS.replace("{t}", "t"))
    stack.sql("SELECT bq_cdc.add_table('t', max_staleness => '1 hour')")
    stack.sync()
    until(
        lambda: stack.value("SELECT state #>> '{physical,max_staleness_s}' = '3600' FROM bq_cdc.table_state"),
        "the option",
    )
    stack.emulator.freeze(f"{stack.bq.project}.{stack.bq.dataset}.{stack.table('t')['bq_table']}")
    stack.sql("UPDATE t SET total = 0 WHERE id = 1")
    with pytest.raises(errors.ObjectNotInPrerequisiteState) as caught:
        verify(stack, "t", timeout="8 s")
    assert "max_staleness of 3600 s" in caught.value.diag.message_hint
    stack.emulator.advance(3601)
    assert verify(stack, "t")["matches"]
    tamper(stack, "t", "DELETE FROM {t} WHERE id = 2")
    assert differences(verify(stack, "t")) == {2: "missing"}


def test_a_preview_shows_the_first_rows_as_bigquery_has_them(stack):
    add_pair(stack, ORDERS + "; UPDATE {t} SET note = repeat('x', 70000) WHERE id = 3")
    tamper(stack, "mirror", "UPDATE {t} SET item = 'only there' WHERE id = 2")
    rows = [row for (row,) in stack.sql("SELECT * FROM bq_cdc.preview('mirror')")]
    assert rows[0] == {"id": 1, "item": "item 1", "note": "", "total": 1, "_etl_exact": None}
    assert rows[1]["item"] == "only there"
    assert rows[2]["_etl_row"]["omitted_bytes"] > 70000
    assert [row["id"] for row in rows[3:]] == list(range(4, 11))

    stack.sql("DELETE FROM history WHERE id = 1")
    stack.sync()
    stack.sql("SELECT bq_cdc.pause()")
    rows = [row for (row,) in stack.sql("SELECT * FROM bq_cdc.preview('history', rows => 1000)")]
    assert len(rows) == 61 and (rows[-1]["id"], rows[-1]["_etl_change_type"]) == (1, "DELETE")


def test_only_a_role_that_may_read_the_table_sees_its_values(stack):
    stack.sql(ORDERS.replace("{t}", "t"))
    add(stack, "t")
    stack.sql("CREATE ROLE clerk; CREATE ROLE reader; GRANT SELECT ON t TO reader")
    stack.sql("SELECT bq_cdc.grant_admin('clerk'); GRANT SELECT (id, item) ON t TO clerk")
    for role in ["clerk", "reader"]:
        for function in ["verify", "preview"]:
            with pytest.raises(errors.InsufficientPrivilege):
                stack.sql(f"SET LOCAL ROLE {role}; SELECT bq_cdc.{function}('t')")
    stack.sql("GRANT SELECT ON t TO clerk")
    tamper(stack, "t", "DELETE FROM {t} WHERE id = 1")
    assert stack.value("SET LOCAL ROLE clerk; SELECT bq_cdc.preview('t')")["id"] == 2
    assert (
        stack.value("SET LOCAL ROLE clerk; SELECT matches FROM bq_cdc.verify('t', repair => true)") is False
    )
    assert stack.value("SET LOCAL ROLE clerk; SELECT matches FROM bq_cdc.verify('t')")
    stack.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    with pytest.raises(errors.InsufficientPrivilege):
        stack.sql("SET LOCAL ROLE clerk; SELECT bq_cdc.preview('t')")
