"""Input as people type it, and output that they can read."""

import pytest
from support import events
from support.choosing import refusal

from harness.wait import until

TABLE = 'CREATE TABLE t (id int PRIMARY KEY, "Email" text, at timestamptz, ref uuid)'


def test_letter_case_and_surrounding_spaces_do_not_matter(make_stack):
    stack = make_stack(start_sidecar=False)
    clean = """write_mode => 'append_only', bq_name => 'orders', dataset => 'other', capture => 'wal',
               mask => '{"Email": "sha256"}', column_types => '{"ref": "BYTES"}', partition_by => 'month(at)'"""
    typed = """write_mode => 'APPEND_ONLY ', bq_name => E'orders \\r\\n', dataset => ' other', capture => 'WAL',
               mask => '{" email": "SHA256"}', column_types => '{"REF": "bytes "}', partition_by => ' Month( AT )'"""
    stack.sql(f"{TABLE}; SELECT bq_cdc.add_table('t', {typed})")
    stack.sql(f"SELECT bq_cdc.add_table('t', {clean})")
    assert "skipping" in stack.notices[-1].message_primary
    stack.sql("SELECT bq_cdc.alter_table('t', reset => '{\" Partition_By\"}')")
    stack.sql("SELECT bq_cdc.set_destination(' Acme-1 ', E'replica\\n', ' EU')")
    assert stack.sql("SELECT project, dataset, location FROM bq_cdc.destination") == [
        ("acme-1", "replica", "EU")
    ]


def test_what_is_ambiguous_is_refused_and_no_hint_suggests_the_opposite(make_stack):
    stack = make_stack(start_sidecar=False)
    stack.sql(f"{TABLE}; ALTER TABLE t ADD email text")
    words = refusal(stack, "SELECT bq_cdc.add_table('t', write_mode => 'log')")[1]
    assert words.endswith("Choose one of: current_state, append_only.")
    for call in ("add_table('t', bq_name => ' ')", "set_destination('acme:replica', 'replica')"):
        assert refusal(stack, f"SELECT bq_cdc.{call}")[0] == "22023"
    assert refusal(stack, "SELECT bq_cdc.add_table('t', exclude_columns => '{EMAIL}')")[0] == "42703"
    stack.sql(
        "SELECT bq_cdc.add_table('t', write_mode => 'history'), bq_cdc.set_destination('acme.com:shop', 'replica')"
    )
    assert stack.table("t")["write_mode"] == "append_only"


def test_a_call_with_exactly_the_first_releases_arguments_works(stack):
    stack.sql(f"{TABLE}; SELECT bq_cdc.add_table('t', 'append_only'{', NULL' * 17})")
    assert stack.table("t")["write_mode"] == "append_only"


def test_all_works_without_standard_conforming_strings(make_stack):
    stack = make_stack({"standard_conforming_strings": "off", "escape_string_warning": "on"})
    stack.sql(f"{TABLE}; CREATE TABLE a_tmp (id int); CREATE TABLE keyless (updated_at timestamptz)")
    stack.sql("SELECT bq_cdc.add_schema('public', exclude => $$%\\_tmp$$, partition_by => 'day( at )')")
    stack.sql(
        "SELECT bq_cdc.alter_table('t', row_filter => $$id::text <> E'\\\\'$$); ALTER TABLE t RENAME id TO key"
    )
    stack.sql("SELECT bq_cdc.plan('keyless', capture => 'poll'), bq_cdc.check()")
    stack.sync()
    assert [name for (name,) in stack.sql("SELECT table_name FROM bq_cdc.tables")] == ["t"]
    assert "keyless" in stack.value("TABLE bq_cdc.diagnosis")
    assert stack.value("SELECT row_filter FROM bq_cdc.options") == "((\"key\")::text <> E'\\\\'::text)"
    assert not [notice for notice in stack.notices if "nonstandard" in notice.message_primary]


def test_events_join_with_the_other_views_and_tell_of_an_outage(stack):
    stack.sql(f"{TABLE}; SELECT bq_cdc.add_table('t'); ALTER TABLE t RENAME TO orders")
    stack.sync()
    joined = stack.sql("SELECT event FROM bq_cdc.events JOIN bq_cdc.tables USING (table_name)")
    assert joined == [("copy_started",), ("copy_complete",)]
    stack.sidecar.stop()
    until(lambda: events(stack, "outage"), "the outage to be noted")
    stack.sidecar.start()
    until(lambda: events(stack, "outage_ended"), "its end to be noted")
    assert ["sidecar" in detail for detail in events(stack, "outage")] == [True]


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_clash_of_names_is_seen_under_an_older_snapshot(stack, level):
    stack.sql(f"{TABLE}; CREATE TABLE u (id int PRIMARY KEY)")
    stack.sql(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
    with stack.pg.connect() as other:
        other.execute("SELECT bq_cdc.add_table('t', bq_name => 'same')")
    assert refusal(stack, "SELECT bq_cdc.add_table('u', bq_name => 'same')")[0] == "42710"
