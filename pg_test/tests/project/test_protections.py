"""What users set on a table in BigQuery goes to each table that replaces it, or else the old one stays."""

import pytest
from support import add, add_pair, assert_in_step, events, on_pair, shown, wait_for_fault
from support.compaction import assert_compacts, base, compact, is_equal
from support.faults import HANG, PATIENT, STORE_AND_HANG
from support.project import (
    PEOPLE,
    analyst_reads,
    assert_protected,
    people,
    physical,
    protect,
    wait_for_problem,
)

from harness.administrator import ANALYST, RATE_WINDOW_S, Administrator
from harness.wait import until

FAILS = {"kind": "error", "http": 400, "reason": "resourcesExceeded", "message": "failed for the test"}


def test_each_new_table_of_a_mirror_is_protected_before_its_first_row(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    people(stack)
    protect(stack, physical(stack, "t"))
    stack.emulator.inject("append", HANG)
    stack.sql("TRUNCATE t; INSERT INTO t VALUES (3, 'eu', 'c'), (4, 'us', 'd')")
    wait_for_fault(stack)
    assert_protected(stack, stack.bq.tables()[-1])
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert analyst_reads(stack, "SELECT id FROM t") == [(3,)]

    # The names change places, so that a match by name would tag the wrong column.
    stack.sql("ALTER TABLE t RENAME ssn TO spare; ALTER TABLE t RENAME region TO ssn")
    stack.sql("ALTER TABLE t RENAME spare TO region; SELECT bq_cdc.resync('t')")
    assert_in_step(stack, "t")
    assert_protected(stack, physical(stack, "t"), region="ssn", ssn="region")
    assert analyst_reads(stack, "SELECT id, ssn FROM t") == [(3, "eu")]


def test_what_is_set_during_a_copy_is_carried_over_too(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    people(stack)
    old = physical(stack, "t")
    stack.emulator.inject("append", HANG)
    stack.sql("SELECT bq_cdc.resync('t')")
    wait_for_fault(stack)
    protect(stack, old)
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
    assert physical(stack, "t") != old
    assert_protected(stack, physical(stack, "t"))


def test_a_crash_between_any_two_steps_leaves_nothing_open(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    people(stack)
    protect(stack, physical(stack, "t"))
    for call in ["tables.insert", "rowAccessPolicies.insert", "tables.setIamPolicy", "tables.delete"]:
        stack.emulator.advance(RATE_WINDOW_S)
        stack.emulator.inject(call, STORE_AND_HANG)
        stack.sql("SELECT bq_cdc.resync('t')")
        wait_for_fault(stack)
        stack.sidecar.kill()
        stack.emulator.clear_faults()
        assert analyst_reads(stack, "SELECT id FROM t") == [(1,)]
        stack.sidecar.start()
        assert_in_step(stack, "t")
        assert_protected(stack, physical(stack, "t"))


def test_protections_outlast_a_table_swap_and_a_removal_that_keeps_the_data(stack):
    people(stack)
    protect(stack, physical(stack, "t"))
    stack.sql(PEOPLE.replace("{t}", "next") + "; DROP TABLE t; ALTER TABLE next RENAME TO t")
    stack.sql("UPDATE t SET id = id + 10")
    assert_in_step(stack, "t")
    assert_protected(stack, physical(stack, "t"))
    stack.sql("SELECT bq_cdc.remove_table('t')")
    until(lambda: not stack.sql("TABLE bq_cdc.tables"), "the removal")
    add(stack, "t")
    assert_protected(stack, physical(stack, "t"))
    assert analyst_reads(stack, "SELECT id FROM t") == [(11,)]


def test_a_policy_that_cannot_be_carried_stops_the_table_and_the_old_one_stays(stack):
    people(stack)
    old, admin = physical(stack, "t"), Administrator(stack)
    admin.restrict(old, "region = 'eu'")
    stack.sql("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, ssn text); INSERT INTO t VALUES (3, 'c')")
    wait_for_problem(stack, "policy part")
    assert old in stack.bq.table("t")["view"]["query"]
    assert analyst_reads(stack, "SELECT id FROM t") == [(1,)]
    admin.allow(old, "part", "id > 2", ANALYST)
    assert_in_step(stack, "t")
    assert analyst_reads(stack, "SELECT id FROM t") == [(3,)]


def test_a_renamed_column_of_a_history_keeps_its_tag_and_its_policy(stack):
    people(stack, "append_only")
    protect(stack, "t")
    stack.sql("ALTER TABLE t RENAME ssn TO tax_id; ALTER TABLE t RENAME region TO area")
    stack.sql("INSERT INTO t VALUES (3, 'eu', 'c'), (4, 'us', 'd')")
    stack.sync()
    assert Administrator(stack).tagged("t") == ["ssn", "tax_id"]
    assert analyst_reads(stack, "SELECT id FROM t") == [(1,), (3,)]
    # A first compacted table takes after its history.
    assert_compacts(stack)
    assert Administrator(stack).tagged("t_compacted") == ["tax_id"]
    assert analyst_reads(stack, "SELECT id FROM t_compacted") == [(1,), (3,)]


@pytest.mark.parametrize("rename_inherits_expiry", [False, True])
def test_every_rebuild_of_a_compacted_table_keeps_what_is_set(stack, rename_inherits_expiry):
    Administrator(stack).create_dataset(defaultTableExpirationMs=86_400_000)
    stack.emulator.settings(rename_inherits_expiry=rename_inherits_expiry)
    people(stack, "append_only")
    assert_compacts(stack)
    protect(stack, "t_compacted")
    for change, names in [
        ("TRUNCATE t; INSERT INTO t VALUES (3, 'eu', 'c'), (4, 'us', 'd')", {}),
        ("SELECT bq_cdc.alter_table('t', partition_by => 'day')", {}),
        ("ALTER TABLE t RENAME ssn TO tax_id; INSERT INTO t VALUES (5, 'us', 'e')", {"ssn": "tax_id"}),
    ]:
        stack.emulator.advance(RATE_WINDOW_S)
        stack.sql(change)
        assert_compacts(stack)
        assert_protected(stack, "t_compacted", **names)
        assert "expirationTime" not in stack.bq.table("t_compacted")


@pytest.mark.parametrize("crashes", [False, True])
def test_a_rebuild_that_fails_after_its_drop_is_finished(stack, crashes):
    people(stack, "append_only")
    assert_compacts(stack)
    protect(stack, "t_compacted")
    stack.sql("SELECT bq_cdc.alter_table('t', partition_by => 'day')")
    stack.emulator.inject("statement", FAILS, table="RENAME TO", times=None)
    assert compact(stack)["outcome"] == "failed"
    assert stack.bq.table("t_compacted") is None and len(stack.bq.list_rows("t_compacted__next")) == 2
    if crashes:
        stack.sidecar.kill()
        stack.sidecar.start()
    stack.emulator.clear_faults()
    # The rows cannot be had from the history again, so only the rename brings them back.
    stack.emulator.tamper(f"DELETE FROM `{stack.bq.project}.{stack.bq.dataset}.t` WHERE id IS NOT NULL")
    until(lambda: stack.bq.table("t_compacted"), "the rename")
    assert is_equal(stack) and len(base(stack)) == 2
    assert_protected(stack, "t_compacted")


@pytest.mark.parametrize("keeps", [False, True])
def test_a_views_new_query_keeps_its_descriptions_and_labels(stack, keeps):
    stack.emulator.settings(view_keeps_descriptions=keeps)
    add_pair(stack, PEOPLE)
    admin, views = Administrator(stack), ["mirror", "history_current"]
    for view in views:
        admin.patch_column(view, "region", description="Where they live")
        admin.patch(view, labels={"team": "finance"})
    on_pair(stack, "ALTER TABLE {t} ADD added int; INSERT INTO {t} (id, added) VALUES (3, 3)")
    assert shown(stack, "mirror")[-1]["added"] == 3

    def is_described(view):
        columns = admin.columns(view)
        return "added" in columns and columns["region"].get("description") == "Where they live"

    until(lambda: all(map(is_described, views)), "the descriptions")
    assert all(stack.bq.table(view)["labels"]["team"] == "finance" for view in views)
    assert events(stack, "error") == []
