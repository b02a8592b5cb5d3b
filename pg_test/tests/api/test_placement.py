"""Where a table lies in BigQuery and how, and deleting it from there."""

from datetime import UTC, datetime

import pytest
from support import add, add_pair, assert_in_step, events, wait_for_fault, wait_for_state
from support.faults import STORE_AND_HANG, emulator

from harness.stack import MODES
from harness.wait import until

REFUSED = {"kind": "error", "http": 403, "reason": "accessDenied", "message": "refused for the test"}


def layout(stack):
    table = stack.bq.table(stack.table("t")["bq_table"]) or {}
    by = table.get("timePartitioning", {})
    return by.get("type"), by.get("field"), table.get("clustering", {}).get("fields")


def staleness(stack):
    rows = stack.bq.query(
        f"""SELECT option_value FROM {stack.bq.dataset}.INFORMATION_SCHEMA.TABLE_OPTIONS
        WHERE option_name = 'max_staleness' AND table_name = '{stack.table("t")["bq_table"]}'"""
    )
    return rows[0]["option_value"] if rows else "none"


def names_in(stack, dataset):
    path = f"datasets/{dataset}"
    tables = stack.bq.request("GET", f"{path}/tables").get("tables", [])
    routines = stack.bq.request("GET", f"{path}/routines").get("routines", [])
    return sorted(
        [table["tableReference"]["tableId"] for table in tables]
        + [routine["routineReference"]["routineId"] for routine in routines]
    )


def test_a_mirror_is_partitioned_and_clustered_for_as_long_as_its_columns_allow(stack):
    stack.sql(
        """CREATE TABLE t (id int PRIMARY KEY, made timestamptz, day date, region text, n int);
        INSERT INTO t SELECT g, now(), current_date, 'north', 1 FROM generate_series(1, 3) g;
        SELECT bq_cdc.add_table('t', partition_by => 'month(made)', cluster_by => '{region,n}')"""
    )
    stack.sync()
    assert layout(stack) == ("MONTH", "made", ["region", "n"])
    stack.sql("ALTER TABLE t RENAME made TO happened; DELETE FROM t WHERE id = 1")
    stack.sql("UPDATE t SET happened = now() - interval '1 year' WHERE id = 2")
    stack.sync()
    assert sorted((row["id"], row["happened"]) for row in stack.mirror("t")) == stack.sql(
        "SELECT id, happened FROM t ORDER BY id"
    )

    stack.sql("SELECT bq_cdc.alter_table('t', cluster_by => '{n,region}')")
    until(lambda: layout(stack) == ("MONTH", "made", ["n", "region"]), "the new clustering")
    stack.sql("ALTER TABLE t DROP n, DROP happened")
    stack.sync()
    assert layout(stack) == (None, None, ["region"])
    assert stack.table("t")["generation"] == 1

    stack.sql("SELECT bq_cdc.alter_table('t', partition_by => 'day')")
    assert_in_step(stack, "t")
    assert layout(stack) == ("DAY", "day", ["region"])
    assert stack.table("t")["generation"] == 2

    stack.sql("ALTER TABLE t ALTER day TYPE text, ALTER region TYPE bytea USING region::bytea")
    assert_in_step(stack, "t")
    assert layout(stack) == (None, None, ["id"])
    assert {
        "partition_by goes without a column that is gone.",
        'partition_by goes without column "day", which is now STRING in BigQuery.',
        'cluster_by goes without column "region", which is now BYTES in BigQuery.',
    } < set(events(stack, "placement"))


def test_a_value_outside_the_partitions_is_flagged_and_the_view_has_it(stack):
    stack.sql(
        """CREATE TABLE t (id int, at timestamptz, v text, PRIMARY KEY (id, at));
        INSERT INTO t VALUES (1, '1999-12-31 23:00Z', 'old'), (1, 'infinity', 'never'), (1, now(), 'now');
        SELECT bq_cdc.add_table('t', partition_by => 'at')"""
    )
    stack.sync()
    stack.sql("INSERT INTO t VALUES (2, '1999-01-01Z', 'brief'); DELETE FROM t WHERE id = 2")
    stack.sync()
    found = {row["v"]: (row["at"], row["_etl_exact"]) for row in stack.mirror("t")}
    assert found.pop("now")[0] <= datetime.now(UTC)
    assert found == {
        "old": (datetime(1999, 12, 31, 23, tzinfo=UTC), {"at": "1999-12-31 23:00:00+00"}),
        "never": (datetime.max.replace(tzinfo=UTC), {"at": "infinity"}),
    }
    assert stack.sql("SELECT column_name, reason FROM bq_cdc.flagged_values") == [
        ("at", "outside_partitions")
    ]


def test_max_staleness_is_set_in_place_and_on_each_new_table(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    emulator(stack).inject(
        "jobs.query", REFUSED | {"message": "lacks bigquery.jobs.create"}, table="SET OPTIONS", times=None
    )
    stack.sql("SELECT bq_cdc.add_table('t', max_staleness => '10 min')")
    failing = wait_for_state(stack, "t", "error")
    assert "max_staleness cannot be set" in failing["last_error"] and "jobUser" in failing["hint"]
    stack.sql("INSERT INTO t VALUES (1)")
    until(lambda: stack.physical("t"), "the row")
    emulator(stack).clear_faults()
    stack.sync()
    assert "0:10:0" in staleness(stack)

    stack.sql("TRUNCATE t")
    stack.sync()
    until(lambda: "0:10:0" in staleness(stack), "the option on the new table")
    stack.sql("SELECT bq_cdc.alter_table('t', max_staleness => '2 hours')")
    until(lambda: "2:0:0" in staleness(stack), "the new option")
    stack.sql("SELECT bq_cdc.alter_table('t', reset => '{max_staleness}')")
    until(lambda: staleness(stack) == "none", "the option to go")
    assert stack.table("t")["generation"] == 0


def test_a_new_sidecar_waits_in_silence_for_its_turn_to_set_max_staleness(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    stack.sidecar.stop()
    stack.sql("SELECT bq_cdc.alter_table('t', max_staleness => '10 min')")
    stack.emulator.advance(11)
    path = f"datasets/{stack.bq.dataset}/tables/{stack.table('t')['bq_table']}"
    for _ in range(5):
        stack.bq.request("PATCH", path, json={"friendlyName": "uses up a turn"})
    stack.sidecar.start()
    until(lambda: "0:10:0" in staleness(stack), "the option")
    stack.sync()
    assert stack.emulator.stats()["quota_refusals"] > 0 and events(stack, "error") == []


def test_drop_data_deletes_the_tables_own_objects_in_its_own_dataset(stack):
    home = {"datasetReference": {"datasetId": stack.bq.dataset}, "location": "EU"}
    stack.bq.request("POST", "datasets", json=home)
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1)", dataset="other")
    assert stack.bq.request("GET", "datasets/other")["location"] == "EU"
    assert stack.bq.tables() == []
    for name in ("mirror", "history_current", "history_as_of(CURRENT_TIMESTAMP())"):
        assert stack.bq.query(f"SELECT id FROM other.{name}") == [{"id": 1}]

    # Adding a mirror again with keep_detached leaves its old table behind.
    stack.sql("SELECT bq_cdc.remove_table('mirror')")
    stack.sql("SELECT bq_cdc.add_table('mirror', dataset => 'other')")
    stack.sync()
    foreign = ["history_compacted", "mirror__g7_1"]
    for name in foreign:
        stack.bq.query(f"CREATE TABLE other.{name} (id INT64)")

    emulator(stack).inject("tables.delete", REFUSED, times=None)
    for table in ("mirror", "history"):
        stack.sql("SELECT bq_cdc.remove_table(%s, drop_data => true)", [table])
    until(
        lambda: len([e for e in events(stack, "error") if "refused for the test" in e]) == 2,
        "the errors",
    )
    emulator(stack).clear_faults()
    until(lambda: len(events(stack, "data_dropped")) == 2, "the deletions")
    assert names_in(stack, "other") == foreign
    assert all(name in " ".join(events(stack, "data_dropped")) for name in foreign)


def test_a_crash_while_dropping_data_is_made_up_for_before_the_table_starts_again(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t", "append_only")
    emulator(stack).inject("tables.delete", STORE_AND_HANG)
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    wait_for_fault(stack)
    stack.sidecar.kill()
    emulator(stack).clear_faults()
    stack.sql("UPDATE t SET id = 2")
    add(stack, "t", "append_only", sync=False)
    stack.sidecar.start()
    stack.sync()
    assert [row["id"] for row in stack.history("t")] == [2]
    assert names_in(stack, stack.bq.dataset) == ["t", "t_as_of", "t_changes", "t_current", "t_versions"]
    assert stack.value("SELECT count(*) FROM bq_cdc.errands") == 0


@pytest.mark.parametrize("mode", MODES)
def test_deleting_a_table_loses_no_row_of_one_with_its_name_in_another_dataset(stack, mode):
    for tenant in "ab":
        stack.sql(f"CREATE SCHEMA {tenant}; CREATE TABLE {tenant}.orders (id int PRIMARY KEY)")
        stack.sql(
            f"SELECT bq_cdc.add_table('{tenant}.orders', %s, dataset => 'tenant_{tenant}', bq_name => 'orders')",
            [mode],
        )
    stack.sql("CREATE TABLE other (id int PRIMARY KEY); SELECT bq_cdc.add_table('other')")
    stack.sync()
    stack.sidecar.stop()
    stack.sql("INSERT INTO b.orders SELECT generate_series(1, 100)")
    stack.sql("SELECT bq_cdc.remove_table('a.orders', drop_data => true)")
    stack.sidecar.start()
    until(lambda: events(stack, "data_dropped"), "the other tenant's table to be deleted")
    stack.sql("INSERT INTO b.orders VALUES (101)")
    stack.sync()
    assert stack.bq.query("SELECT COUNT(id) AS n FROM tenant_b.orders") == [{"n": 101}]
    assert stack.table("b.orders")["generation"] == 0
