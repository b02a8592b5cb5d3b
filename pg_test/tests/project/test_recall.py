"""Tags and policies come back where BigQuery no longer has a table or a column to take them from."""

import pytest
from support import add, assert_in_step, wait_for_state
from support.compaction import assert_compacts
from support.project import (
    WATCHFUL,
    analyst_reads,
    people,
    physical,
    remembered,
    wait_for_problem,
    wait_until_seen,
)

from harness.administrator import ANALYST, RATE_WINDOW_S, TAG, Administrator
from harness.bigquery import BigQueryError
from harness.emulator import ADMINISTRATOR, SERVICE_ACCOUNT
from harness.stack import MODES
from harness.wait import until


@pytest.fixture
def stack(make_stack):
    return make_stack(sidecar_args=WATCHFUL)


def close(stack, table):
    Administrator(stack).tag(table, "ssn")
    Administrator(stack).restrict(table, "region = 'eu'")
    wait_until_seen(stack, TAG, "region = 'eu'")


def assert_closed(stack, table, ssn="ssn"):
    assert ssn in Administrator(stack).tagged(table)
    assert analyst_reads(stack, f"SELECT DISTINCT id FROM {table}") == [(1,)]


def test_a_column_that_is_excluded_and_revealed_has_its_tag_again(make_stack):
    stack = make_stack()
    people(stack)
    Administrator(stack).tag(physical(stack, "t"), "ssn")
    stack.sql("SELECT bq_cdc.alter_table('t', exclude_columns => '{ssn}')")
    stack.sync()
    for statement in [
        "ALTER TABLE t RENAME ssn TO tax_id; ALTER TABLE t ADD ssn text",
        "TRUNCATE t",
        "TRUNCATE t",
    ]:
        stack.sql(statement)
        stack.sync()
    stack.sql("SELECT bq_cdc.alter_table('t', reset => '{exclude_columns}', reveal => '{tax_id}')")
    assert_in_step(stack, "t")
    assert "tax_id" in Administrator(stack).tagged(physical(stack, "t"))


@pytest.mark.parametrize("mode", MODES)
def test_a_table_that_is_deleted_or_moved_is_closed_again(stack, mode):
    people(stack, mode)
    close(stack, deleted := physical(stack, "t"))
    Administrator(stack).call("DELETE", deleted)
    until(lambda: stack.table("t")["generation"] == 1, "a new copy")
    assert_in_step(stack, "t")
    assert_closed(stack, physical(stack, "t"))
    stack.sql("ALTER TABLE t RENAME ssn TO tax_id; SELECT bq_cdc.alter_table('t', bq_name => 'moved')")
    assert_in_step(stack, "t")
    assert_closed(stack, physical(stack, "t"), ssn="tax_id")
    assert "COPY bq_cdc.protections" in stack.pg.run("pg_dump")
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    stack.sync()
    add(stack, "t", mode)
    assert not remembered(stack) and Administrator(stack).tagged(physical(stack, "t")) == []


@pytest.mark.parametrize("mode", MODES)
def test_a_table_that_goes_back_to_an_open_place_or_gets_another_name_stays_closed(stack, mode):
    people(stack, mode)
    stack.sql("SELECT bq_cdc.alter_table('t', bq_name => 'moved')")
    stack.sync()
    close(stack, physical(stack, "t"))
    stack.sql("SELECT bq_cdc.alter_table('t', bq_name => 't')")
    stack.sync()
    assert_closed(stack, physical(stack, "t"))
    stack.sql("ALTER TABLE t RENAME TO u; SELECT bq_cdc.remove_table('u')")
    add(stack, "u", mode)
    assert_closed(stack, physical(stack, "u"))


def with_kept_rows(stack):
    """Returns the earlier table that has them."""
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, region text, ssn text) PARTITION BY LIST (id);
                 CREATE TABLE old PARTITION OF t FOR VALUES IN (2); CREATE TABLE rest PARTITION OF t DEFAULT;
                 INSERT INTO t VALUES (1, 'eu'), (2, 'us'); SELECT bq_cdc.add_table('t', keep_detached => true)""")
    stack.sync()
    archive = physical(stack, "t")
    for statement in ["DROP TABLE old", "SELECT bq_cdc.resync('t')"]:
        stack.sql(statement)
        stack.sync()
    return archive


def test_kept_rows_get_what_is_set_on_the_present_table(stack):
    archive = with_kept_rows(stack)
    close(stack, physical(stack, "t"))
    until(
        lambda: analyst_reads(stack, f"SELECT id FROM {archive}") == [(1,)],
        "the policy to reach the kept rows",
    )
    assert Administrator(stack).tagged(archive) == ["ssn"]


def test_a_compacted_table_that_is_deleted_is_closed_again(stack):
    people(stack, "append_only")
    assert_compacts(stack)
    close(stack, "t_compacted")
    Administrator(stack).call("DELETE", "t_compacted")
    stack.emulator.set_tag(TAG + "1", readers=[SERVICE_ACCOUNT, ADMINISTRATOR])
    Administrator(stack).patch_column("t", "ssn", policyTags={"names": [TAG + "1"]})
    stack.emulator.advance(RATE_WINDOW_S)
    assert_compacts(stack)
    assert_closed(stack, "t_compacted")
    assert Administrator(stack).columns("t_compacted")["ssn"]["policyTags"] == {"names": [TAG]}


def test_a_remembered_policy_that_does_not_fit_keeps_the_new_table_empty(stack):
    people(stack)
    close(stack, physical(stack, "t"))
    stack.sql("SELECT bq_cdc.pause('t')")
    stack.sql("ALTER TABLE t DROP region; SELECT bq_cdc.alter_table('t', bq_name => 'moved')")
    stack.sql("SELECT bq_cdc.resume('t')")
    hint = until(lambda: "Create it on" in (hint := stack.table("t")["hint"] or "") and hint, "the hint")
    (heir,) = [name for name in stack.bq.tables() if name.startswith("moved__")]
    assert heir in hint and stack.bq.list_rows(heir) == []
    Administrator(stack).allow(heir, "part", "id = 1", ANALYST)
    wait_for_state(stack, "t", "streaming")
    assert_closed(stack, heir)


@pytest.mark.parametrize("mode", MODES)
def test_columns_that_swap_names_while_a_table_is_removed_keep_their_own(stack, mode):
    people(stack, mode)
    close(stack, physical(stack, "t"))
    stack.sql("SELECT bq_cdc.remove_table('t')")
    stack.sync()
    stack.sql("ALTER TABLE t RENAME ssn TO spare; ALTER TABLE t RENAME region TO ssn")
    stack.sql("ALTER TABLE t RENAME spare TO region; UPDATE t SET region = 'eu'")
    add(stack, "t", mode)
    table = physical(stack, "t")
    names = set(Administrator(stack).columns(table)) - {*Administrator(stack).tagged(table), "day"}
    rows = analyst_reads(
        stack, f"SELECT id, ARRAY_TO_STRING([{', '.join(n for n in names if n[0] in 'rs')}], '') FROM {table}"
    )
    assert set(rows) == {(1, "eu")}
    assert len(Administrator(stack).tagged(table)) == (1 if mode == "current_state" else 2)


def test_the_view_fails_while_kept_rows_cannot_be_given_a_policy(stack):
    archive = with_kept_rows(stack)
    refusal = {"kind": "error", "http": 403, "reason": "accessDenied"}
    stack.emulator.inject("rowAccessPolicies.insert", refusal, table=archive, times=None)
    Administrator(stack).restrict(physical(stack, "t"), "region = 'eu'")
    wait_for_problem(stack, "its kept rows lack")
    with pytest.raises(BigQueryError, match="kept rows"):
        analyst_reads(stack, "SELECT id FROM t")
    stack.sql("INSERT INTO t VALUES (3, 'eu'); ALTER TABLE t ADD note text")
    stack.sync()
    with pytest.raises(BigQueryError, match="kept rows"):
        analyst_reads(stack, "SELECT id FROM t")

    stack.emulator.clear_faults()
    until(lambda: stack.sql("TABLE bq_cdc.problems") == [], "the policy to reach the kept rows")
    assert analyst_reads(stack, "SELECT id, note FROM t") == [(1, None), (3, None)]


def test_a_hidden_column_that_is_renamed_in_a_successor_has_its_tag_when_it_is_revealed(stack):
    people(stack)
    Administrator(stack).tag(physical(stack, "t"), "ssn")
    for statement in [
        "SELECT bq_cdc.alter_table('t', exclude_columns => '{ssn}')",
        "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL, note text); DROP TABLE old",
        "TRUNCATE t; ALTER TABLE t RENAME ssn TO tax_id",
        "ALTER TABLE t ADD added text",
        "SELECT bq_cdc.alter_table('t', reset => '{exclude_columns}', reveal => '{tax_id}')",
    ]:
        stack.sql(statement)
        stack.sync()
    assert Administrator(stack).tagged(physical(stack, "t")) == ["tax_id"]
