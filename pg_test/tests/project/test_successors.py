"""Protections through changes that leave no old table to match, or no column that a policy names."""

import pytest
from support import add, assert_in_step, wait_for_state
from support.compaction import assert_compacts
from support.project import PEOPLE, analyst_reads, assert_protected, people, physical, protect, run_command

from harness.administrator import ANALYST, Administrator
from harness.emulator import ADMINISTRATOR
from harness.stack import MODES
from harness.wait import until


def remove(stack):
    stack.sql("SELECT bq_cdc.remove_table('t')")
    stack.sync()


@pytest.mark.parametrize("mode", MODES)
def test_no_row_is_written_that_a_policy_would_see_as_null(stack, mode):
    people(stack, mode)
    old, admin = physical(stack, "t"), Administrator(stack)
    admin.restrict(old, "region IS DISTINCT FROM 'us'")
    stack.sql("ALTER TABLE t DROP region; UPDATE t SET ssn = 'new'")
    assert "policy part" in wait_for_state(stack, "t", "error")["last_error"]
    assert analyst_reads(stack, "SELECT id FROM t WHERE id IS NOT NULL") == [(1,)]
    admin.allow(old, "part", "id = 2", ANALYST)
    stack.sync()
    assert analyst_reads(stack, "SELECT id FROM t WHERE ssn = 'new'") == [(2,)]


def test_protections_outlast_each_deletion_of_old_rows(stack):
    people(stack, "append_only")
    assert_compacts(stack)
    for table in ["t", "t_compacted"]:
        protect(stack, table)
    stack.sql("ALTER TABLE t RENAME ssn TO tax_id; ALTER TABLE t RENAME region TO area")
    assert_compacts(stack)
    stack.sql("SELECT bq_cdc.pause('t')")
    stack.sql("SELECT bq_cdc.alter_table('t', row_filter => 'id > 0', old_rows => 'delete')")
    until(lambda: stack.bq.table("t") is None, "the deletion")
    stack.sql("SELECT bq_cdc.alter_table('t', exclude_columns => '{day}', old_rows => 'delete')")
    stack.sql("SELECT bq_cdc.resume('t')")
    stack.sync()
    assert stack.value("SELECT outcome FROM bq_cdc.compact('t')") == "compacted"
    assert stack.bq.tables() == ["t", "t_compacted", "t_current", "t_current__body", "t_versions"]
    for table in ["t", "t_compacted"]:
        assert_protected(stack, table, region="area", ssn="tax_id")
    assert stack.sql("TABLE bq_cdc.problems") == []


def test_a_tag_that_fits_no_column_after_a_deletion_has_a_hint_that_works(stack):
    people(stack, "append_only")
    admin, bequest = Administrator(stack), "t__bq_cdc_bequest"
    admin.tag("t", "ssn")
    stack.sql("""ALTER TABLE t RENAME ssn TO tax_id;
                 SELECT bq_cdc.alter_table('t', exclude_columns => '{day}', old_rows => 'delete')""")
    assert f"add the column tax_id STRING to {bequest}" in wait_for_state(stack, "t", "error")["hint"]
    assert stack.bq.tables() == [bequest] and stack.bq.list_rows(bequest) == []
    fields = admin.columns(bequest)
    admin.patch(bequest, schema={"fields": [*fields.values(), fields["ssn"] | {"name": "tax_id"}]})
    stack.sync()
    assert admin.tagged("t") == ["tax_id"]


def test_a_column_that_takes_a_forgotten_field_of_a_history_brings_its_tag(stack):
    people(stack, "append_only")
    remove(stack)
    stack.sql("ALTER TABLE t DROP region")
    add(stack, "t", "append_only")
    Administrator(stack).tag("t", "ssn")
    stack.sql("ALTER TABLE t RENAME ssn TO region; INSERT INTO t VALUES (3, 'secret')")
    stack.sync()
    assert Administrator(stack).tagged("t") == ["region", "ssn"]


@pytest.mark.parametrize("mode", MODES)
def test_a_tagged_column_that_was_renamed_aside_meanwhile_stops_a_table_that_is_added_again(stack, mode):
    people(stack, mode)
    Administrator(stack).tag(physical(stack, "t"), "ssn")
    remove(stack)
    stack.sql("CREATE TABLE next (id int PRIMARY KEY, region text, ssn_old text, day date, ssn text)")
    stack.sql("DROP TABLE t; ALTER TABLE next RENAME TO t")
    add(stack, "t", mode, sync=False)
    assert "ssn_old may be that one" in wait_for_state(stack, "t", "error")["last_error"]
    assert not any("ssn_old" in Administrator(stack).columns(name) for name in stack.bq.tables())


def test_the_policy_that_a_hint_gives_the_sidecar_stays_on_a_new_copy(stack):
    people(stack, "current_state")
    Administrator(stack).allow(physical(stack, "t"), "others", "TRUE", ADMINISTRATOR)
    stack.sql("SELECT bq_cdc.resync('t')")
    run_command(stack, wait_for_state(stack, "t", "error")["hint"])
    assert_in_step(stack, "t")
    assert set(Administrator(stack).policies(physical(stack, "t"))) == {"others", "bq_cdc"}


def test_a_revealed_column_takes_the_tag_that_was_set_for_it_beforehand(stack):
    stack.sql(PEOPLE.replace("{t}", "t") + "; SELECT bq_cdc.add_table('t', exclude_columns => '{ssn}')")
    stack.sync()
    old, admin = physical(stack, "t"), Administrator(stack)
    admin.patch(old, schema={"fields": [*admin.columns(old).values(), {"name": "ssn", "type": "STRING"}]})
    admin.tag(old, "ssn")
    stack.sql("SELECT bq_cdc.alter_table('t', reset => '{exclude_columns}', reveal => '{ssn}')")
    assert_in_step(stack, "t")
    assert admin.tagged(physical(stack, "t")) == ["ssn"]
