"""`bq_cdc.check` names what is missing and how to mend it, in any state, and changes nothing."""

import pytest
from support import add

from harness.wait import until

SERVER = ["preload", "version", "wal_level", "database", "slots", "workers", "wal_limit", "failover"]
GOOGLE = ["dataset", "location", "jobs", "permissions", "write_api", "names", "expiry"]
ALL = [*SERVER, "sidecar", "credentials", "destination", *GOOGLE, "limits"]


def faults(stack):
    """The rows that are not ok, by name."""
    rows = stack.rows("SELECT * FROM bq_cdc.check()")
    assert [row["name"] for row in rows] == ALL
    assert all((row["status"] == "ok") == (row["fix"] is None) for row in rows), rows
    return {row["name"]: row for row in rows if row["status"] != "ok"}


def errors(stack):
    return {name: row for name, row in faults(stack).items() if row["status"] == "error"}


def run_fix(stack, row):
    for statement in row["fix"].partition(": ")[2].split("; "):
        stack.sql(statement)


def test_all_is_ok_before_and_after_the_first_table_and_nothing_is_changed(stack):
    assert faults(stack) == {}
    assert stack.bq.request("GET", "datasets").get("datasets", []) == []
    stack.bq.request("POST", "datasets", json={"datasetReference": {"datasetId": stack.bq.dataset}})
    assert faults(stack) == {} and stack.bq.tables() == []

    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE ROLE dba; SELECT bq_cdc.grant_admin('dba')")
    add(stack, "t")
    tables = stack.bq.tables()
    stack.sql("SET ROLE dba; SET default_transaction_read_only = on")
    assert faults(stack) == {} and stack.bq.tables() == tables
    output = stack.pg.run("psql", "-X", "-c", "SELECT * FROM bq_cdc.check()")
    assert max(map(len, output.splitlines())) <= 80, output


def test_its_fixes_lead_from_a_bare_server_to_a_ready_one(make_stack):
    bare = {"shared_preload_libraries": "", "wal_level": "replica", "max_replication_slots": 0}
    stack = make_stack({**bare, "max_worker_processes": 2}, destination=False, start_sidecar=False)
    found = faults(stack)
    assert set(errors(stack)) == {"preload", "wal_level", "slots", "workers", "destination"}
    assert (found["sidecar"]["detail"], found["sidecar"]["fix"]) == ("not checked", "Mend preload first.")
    for name in ["preload", "wal_level", "slots", "workers"]:
        run_fix(stack, found[name])
    stack.pg.restart()

    found = errors(stack)
    assert set(found) == {"sidecar", "destination"} and "Start bq-cdc-sidecar" in found["sidecar"]["fix"]
    stack.sidecar.start()
    found = faults(stack)
    assert set(found) == {"destination", *GOOGLE} and found["dataset"]["fix"] == "Mend destination first."
    run_fix(stack, found["destination"])
    assert faults(stack) == {}

    stack.sidecar.freeze()
    assert errors(stack)["sidecar"]["detail"] == "the sidecar does not answer"


def test_the_wal_limit_and_a_standby_draw_warnings(stack):
    for settings, words in [
        ({"bq_cdc__max_retained_wal": "1000TB"}, "more WAL than its disk has room for"),
        ({"bq_cdc__max_retained_wal": "32MB"}, "only 32 MB"),
        ({"bq_cdc__max_retained_wal": "600MB", "max_slot_wal_keep_size": "400MB"}, "max_slot_wal_keep_size"),
    ]:
        stack.pg.configure(**settings)
        (row,) = faults(stack).values()
        assert (row["name"], row["status"]) == ("wal_limit", "warning") and words in row["detail"]
    run_fix(stack, row)
    until(lambda: faults(stack) == {}, "the fix to take effect")

    stack.clone(standby=True).start()
    row = until(lambda: faults(stack).get("failover"), "the standby to be noticed")
    assert row["status"] == "warning" and "after a failover every table is" in row["detail"]


def test_each_missing_permission_is_named_with_the_role_that_has_it(stack):
    stack.emulator.deny("bigquery.datasets.create")
    assert "Create the dataset" in errors(stack)["permissions"]["fix"]
    stack.emulator.deny()
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    for permission, name, role in [
        ("bigquery.jobs.create", "jobs", "jobUser"),
        ("bigquery.datasets.get", "dataset", "dataEditor"),
        ("bigquery.tables.create", "permissions", "dataEditor"),
        ("bigquery.tables.updateData", "permissions", "dataEditor"),
        ("bigquery.tables.delete", "permissions", "dataEditor"),
    ]:
        stack.emulator.deny(permission)
        (row,) = errors(stack).values()
        assert row["name"] == name and permission in row["detail"] and f"roles/bigquery.{role}" in row["fix"]


def test_a_dataset_in_another_location_is_an_error_also_if_only_one_table_goes_there(stack):
    body = {"datasetReference": {"datasetId": "far"}, "location": "europe-west1"}
    stack.bq.request("POST", "datasets", json=body)
    stack.sql("SELECT bq_cdc.set_destination(%s, %s, 'US')", [stack.bq.project, stack.bq.dataset])
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t', dataset => 'far')")
    (row,) = errors(stack).values()
    assert row["name"] == "location" and "far is in europe-west1, not in US" in row["detail"]


@pytest.mark.parametrize("name", ["credentials", "write_api"])
def test_refused_credentials_and_a_wrong_write_endpoint_are_errors(make_stack, name):
    stack = make_stack(start_sidecar=False)
    if name == "credentials":
        stack.emulator.inject("token", {"kind": "error", "http": 400, "reason": "invalid_grant"}, times=None)
        stack.sidecar.start()
    else:
        stack.sidecar.start("--write-endpoint", stack.emulator.rest_url)
    assert list(errors(stack)) == [name]
