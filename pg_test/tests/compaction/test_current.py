"""`<name>_current` of a compacted history is exact at every moment, and reads little."""

from support import bag, wait_for_fault
from support.compaction import add_history, assert_compacts, compact, jobs
from support.faults import (
    ABSENT_STANDBY,
    HANG,
    STORE_AND_HANG,
    commit_on_another_day,
    vacuumed_values,
)

from harness.administrator import ANALYST, TAG, Administrator
from harness.calendar import DAY_S, restart_ahead
from harness.emulator import ADMINISTRATOR, SERVICE_ACCOUNT
from harness.wait import until

DAYS = 50
NEWEST = "SELECT COUNT(*), MAX(v) FROM t_current WHERE day >= '2026-02-19'"


def orders(stack, options=""):
    """Copied two days ago, and compacted today."""
    stack.sql(f"""CREATE TABLE t (id int PRIMARY KEY, day date, v text);
                  INSERT INTO t SELECT g, date '2026-01-01' + g % {DAYS}, repeat('v', 200)
                  FROM generate_series(0, {4 * DAYS - 1}) g""")
    restart_ahead(stack.pg, -2 * DAY_S)
    add_history(stack, options=f"partition_by => 'day', compact_every => '1 day'{options}")
    compact(stack)
    stack.pg.restart()
    stack.sql("UPDATE t SET v = 'today' WHERE id = 0")
    compact(stack)


def size(stack, table):
    return stack.emulator.bill()["stored_bytes"][f"{stack.bq.project}.{stack.bq.dataset}.{table}"]


def is_short(stack):
    return "t_compacted" in stack.bq.table("t_current__body")["view"]["query"]


def assert_exact(stack, *statements):
    for statement in statements:
        stack.sql(statement)
        stack.sync()
        rows = [row for row in stack.bq.query("SELECT * FROM t_current") if not row.get("_etl_deleted")]
        assert bag(rows) == bag(stack.rows("TABLE t")), statement


def test_a_query_and_a_merge_read_only_the_partitions_that_they_need(stack):
    orders(stack)
    assert_exact(
        stack,
        """UPDATE t SET day = '2026-02-19' WHERE id = 1; UPDATE t SET day = NULL WHERE id = 49; DELETE FROM t WHERE id = 99;
           UPDATE t SET day = '1900-01-01', id = -2 WHERE id = 2; INSERT INTO t VALUES (-1, '2026-02-20', 'new')""",
    )
    assert [*stack.bq.query(NEWEST)[0].values()] == [4, "v" * 200]
    assert stack.bq.bytes_processed(NEWEST) < size(stack, "t_compacted") / 8
    assert_compacts(stack)
    assert jobs(stack)[-1]["bytes_processed"] < size(stack, "t_compacted") / 5
    assert_exact(stack, "UPDATE t SET day = '2026-01-05' WHERE id IN (49, -2)")
    assert_compacts(stack)
    assert is_short(stack)


def test_it_is_exact_through_a_truncate_a_copy_schema_changes_and_a_late_commit(stack):
    orders(stack)
    commit_on_another_day(stack, -1, "UPDATE t SET v = 'late' WHERE id = 5")
    assert_exact(
        stack,
        "ALTER TABLE t RENAME v TO w; ALTER TABLE t ADD n int DEFAULT 7; UPDATE t SET n = 8 WHERE id = 6",
        "SELECT bq_cdc.resync('t'); DELETE FROM t WHERE id = 7",
        "DELETE FROM t WHERE id = 8; TRUNCATE t; INSERT INTO t VALUES (8, NULL, 'alone')",
    )
    assert is_short(stack)
    # The new table is filled, and then takes the old one's place.
    stack.emulator.inject("job", STORE_AND_HANG, table="ON FALSE")
    stack.sql("SELECT bq_cdc.alter_table('t', compact_every => '1 s')")
    wait_for_fault(stack)
    stack.sidecar.kill()
    stack.emulator.clear_faults()
    stack.emulator.inject("statement", HANG, table="RENAME TO")
    stack.sidecar.start()
    wait_for_fault(stack)
    assert stack.bq.table("t_compacted") is None
    assert_exact(stack, "INSERT INTO t VALUES (9)")
    stack.emulator.clear_faults()
    assert_compacts(stack)
    assert is_short(stack)
    assert_exact(stack, "ALTER TABLE t ALTER n TYPE text")


def test_soft_deletes_take_their_values_from_the_compacted_table(stack):
    orders(stack, ", deletes => 'soft'")
    query = "SELECT * EXCEPT (_etl_exact) FROM t_current WHERE id < 4 ORDER BY id"
    stack.sql(
        "DELETE FROM t WHERE id = 1; UPDATE t SET v = v WHERE id = 2; UPDATE t SET v = 'new' WHERE id = 3"
    )
    stack.sync()
    before = stack.bq.query(query)
    assert is_short(stack) and [row["_etl_deleted"] for row in before] == [False, True, False, False]
    assert stack.bq.bytes_processed(query) < 1.1 * size(stack, "t_compacted")
    compact(stack)
    assert stack.bq.query(query) == before
    assert_exact(stack, "TRUNCATE t")
    assert stack.bq.query(query)[1] == before[1] and not is_short(stack)


def test_a_value_that_was_left_out_is_found_in_another_partition(make_stack):
    stack = make_stack(ABSENT_STANDBY)
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, day date, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
                 INSERT INTO t VALUES (1, '2026-01-01', repeat('b', 3000))""")
    add_history(stack, options="partition_by => 'day'")
    compact(stack)
    assert is_short(stack)
    stack.sidecar.stop()
    stack.sql("UPDATE t SET id = 2, day = '2026-02-02'")
    expected = bag(stack.rows("TABLE t"))
    with vacuumed_values(stack):
        until(lambda: any(row["_etl_unchanged"] for row in stack.physical("t")), "the update")
        assert bag(stack.bq.query("SELECT * FROM t_current")) == expected
    assert_compacts(stack)
    assert is_short(stack)


def test_an_authorized_view_needs_no_update_and_no_policy_or_deletion_makes_it_wrong(make_stack):
    stack = make_stack(sidecar_args=["--watch-every", "0.3"])
    admin = Administrator(stack)
    admin.create_dataset()
    stack.emulator.set_roles(
        ("roles/bigquery.jobUser", None), ("roles/bigquery.dataEditor", stack.bq.dataset)
    )
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1), (2, 2)")
    add_history(stack, options="compact_every => '1 day'")
    stack.sync()
    view = {"projectId": stack.bq.project, "datasetId": stack.bq.dataset, "tableId": "t_current"}
    stack.bq.request("PATCH", admin.dataset, json={"access": [{"view": view}]})
    etag = stack.bq.table("t_current")["etag"]
    stack.sql("SELECT bq_cdc.resync('t')")
    assert_compacts(stack)
    assert is_short(stack) and stack.bq.table("t_current")["etag"] == etag
    assert stack.sql("TABLE bq_cdc.problems") == []

    stack.bq.delete("t_compacted")
    until(lambda: not is_short(stack), "the deletion to be seen")
    assert_exact(stack, "UPDATE t SET v = 3 WHERE id = 2")
    assert_compacts(stack)
    assert is_short(stack)

    clustering = ", ".join(stack.bq.table("t_compacted")["clustering"]["fields"])
    stack.bq.query(
        f"CREATE OR REPLACE TABLE t_compacted CLUSTER BY {clustering} AS SELECT * FROM t_compacted LIMIT 1"
    )
    until(lambda: not is_short(stack), "the stranger to be seen")


def test_what_protects_the_history_protects_it(make_stack):
    stack = make_stack(sidecar_args=["--watch-every", "0.3"])
    admin = Administrator(stack)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'secret')")
    add_history(stack)
    compact(stack)
    stack.emulator.set_tag(TAG, readers=[SERVICE_ACCOUNT, ADMINISTRATOR], masked=[ANALYST])

    def seen(rows):
        with admin.signed_in(ANALYST) as analyst:
            until(lambda: analyst.query("SELECT v FROM t_current") == rows, f"the analyst to see {rows}")

    admin.patch_column("t", "v", policyTags={"names": [TAG]})
    seen([{"v": None}])
    admin.patch_column("t_compacted", "v", policyTags={"names": [TAG]})
    until(lambda: is_short(stack), "the tags to be alike")
    admin.allow("t", "whole", "TRUE", SERVICE_ACCOUNT, ADMINISTRATOR)
    seen([])


def test_rows_do_not_wait_for_a_body_that_cannot_change(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add_history(stack, options="deletes => 'soft'")
    stack.sync()
    stack.bq.query("CREATE TABLE t_current__body (x INT64)")
    compact(stack)
    stack.sql("TRUNCATE t; INSERT INTO t VALUES (5)")
    until(lambda: any(row["id"] == 5 for row in stack.physical("t")), "the row")
    assert stack.bq.query("SELECT x FROM t_current__body") == []
