"""The configuration as one thing: bq_cdc.options, export_config and apply_config."""

import json
from datetime import timedelta

import pytest
from support import error_of, events, every_option
from support.choosing import acting_as, hidden, paste, refusal, said

TABLES = """CREATE TABLE a (id int PRIMARY KEY, email text, ssn text); INSERT INTO a VALUES (1, 'x', 'y');
            CREATE TABLE b (LIKE a INCLUDING ALL); CREATE TABLE c (LIKE a INCLUDING ALL)"""
APPLY = "SELECT table_name, action, copied_again, revealed FROM bq_cdc.apply_config(%s, dry_run => %s)"


def apply(stack, document, dry_run=False):
    return {
        name.removeprefix("public."): tuple(rest)
        for name, *rest in stack.sql(APPLY, [json.dumps(document), dry_run])
    }


def export(stack):
    return stack.value("SELECT bq_cdc.export_config()")


def assert_does_nothing(stack, document):
    stack.sql("BEGIN")
    assert set(action for action, *_ in apply(stack, document).values()) == {"unchanged"}
    versions = (
        "SELECT xmin::text FROM bq_cdc.sources UNION SELECT xmin::text FROM bq_cdc.watched_schemas ORDER BY 1"
    )
    inside = stack.sql(versions)
    stack.sql("ROLLBACK")
    assert inside == stack.sql(versions)


@pytest.fixture
def tables(stack):
    stack.sql(TABLES)
    return stack


def test_the_view_has_a_real_column_for_each_option_under_the_present_names(tables):
    tables.sql("""SELECT bq_cdc.add_table('a', mask => '{"email": "sha256"}', row_filter => 'id>0', max_staleness => '90 s',
                                          hide => '{"S%": "exclude"}', cluster_by => '{email, id}');
                  ALTER TABLE a RENAME email TO address; CREATE ROLE watcher IN ROLE pg_monitor""")
    with acting_as(tables, "watcher"):
        row = tables.row("TABLE bq_cdc.options")
    assert {name: value for name, value in row.items() if value is not None} == {
        "table_name": "a", "write_mode": "current_state", "bq_name": "a", "keep_detached": False, "capture": "wal",
        "row_filter": "id>0", "mask": {"address": "sha256"}, "hide": {"s%": "exclude"}, "cluster_by": ["address", "id"],
        "max_staleness": timedelta(seconds=90), "hidden": {"address": "sha256", "ssn": "exclude"},
    }  # fmt: skip


def test_every_option_goes_from_staging_to_production_and_a_second_run_does_nothing(stack, make_stack):
    every_option.create(stack)
    stack.sql("ALTER TABLE filtered RENAME region TO area")
    document = export(stack)
    salt = stack.value("SELECT bq_cdc.get_salt()")
    assert not any(f'"{word}"' in json.dumps(document) for word in (stack.bq.project, stack.bq.dataset, salt))
    assert [table["table"] for table in document["tables"]] == sorted(
        table["table"] for table in document["tables"]
    )
    assert_does_nothing(stack, document)

    production = make_stack()
    every_option.create_tables(production)
    production.sql("ALTER TABLE filtered RENAME region TO area")
    planned = apply(production, document, dry_run=True)
    assert production.sql("TABLE bq_cdc.tables") == production.sql("TABLE bq_cdc.schemas") == []
    assert apply(production, document) == planned == dict.fromkeys(every_option.TABLES, ("added", False, []))
    assert export(production) == document
    assert_does_nothing(production, document)
    every_option.assert_in_step(production)


def test_it_says_what_is_done_to_each_table_and_deletes_no_data(tables):
    masked = {"table": "a", "mask": {"email": "sha256"}, "exclude_columns": ["ssn"]}
    apply(tables, {"tables": [masked, {"table": "b"}, {"table": "c"}]})
    tables.sync()
    document = {
        "tables": [
            {"table": "a", "exclude_columns": ["ssn"], "reveal": ["email"]},
            {"table": "B", "max_staleness": "1 h"},
        ]
    }
    expected = {"a": ("altered", True, ["email"]), "b": ("altered", False, []), "c": ("removed", False, [])}
    assert apply(tables, document, dry_run=True) == apply(tables, document) == expected
    assert hidden(tables) == {"a": {"ssn": "exclude"}, "b": {}}
    assert "c" in tables.bq.tables() and events(tables, "data_dropped") == []
    assert_does_nothing(tables, document)


def test_it_reveals_nothing_by_omission_and_an_error_changes_nothing(tables):
    masked = {"table": "a", "mask": {"email": "sha256"}, "row_filter": "id > 0", "hide": {"pin": "null"}}
    apply(tables, {"tables": [masked, {"table": "b", "write_mode": "append_only"}]})
    before = export(tables)
    history = {"table": "b", "write_mode": "append_only"}
    for entry, words in [
        ({**masked, "mask": None}, '"email"'),
        ({**masked, "hide": {}}, '"pin"'),
        ({**masked, "row_filter": None}, "filtered rows"),
        ({**masked, "masks": {}}, "unknown key \"masks\" in table 'a'"),
        ({**masked, "every": "soon"}, "invalid every, in table 'a'"),
        ({**masked, "write_mode": "append_only"}, "another bq_name"),
        ({"table": "nope"}, '"nope"'),
        ({"table": "public.c"}, "twice"),
        ({**history, "exclude_columns": ["ssn"]}, "old_rows"),
        ({**history, "exclude_columns": ["ssn"], "old_rows": "delete"}, "never deletes"),
    ]:
        document = json.dumps({"tables": [{"table": "c"}, entry], "schemas": [{"schema": "public"}]})
        assert words in refusal(tables, APPLY, [document, False])[1], entry
    assert export(tables) == before
    document = {
        "tables": [
            {**masked, "row_filter": "TRUE"},
            {**history, "exclude_columns": ["ssn"], "old_rows": "keep"},
        ]
    }
    assert [outcome[:2] for outcome in apply(tables, document).values()] == [("altered", True)] * 2
    assert_does_nothing(tables, document)


def test_a_document_of_rules_alone_keeps_the_tables_that_they_name(tables):
    rule = {"schema": "public", "exclude": "public.c", "hide": {"ssn": "exclude"}}
    assert apply(tables, {"schemas": [rule]}) == dict.fromkeys("ab", ("added", False, []))
    assert_does_nothing(tables, {"schemas": [rule]})
    document = {"schemas": [{**rule, "exclude": []}], "left_out": ["b"]}
    assert apply(tables, document) == {"a": ("unchanged", False, []), "b": ("removed", False, [])}
    assert export(tables)["left_out"] == ["public.b", "public.c"]
    assert apply(tables, {"tables": []}) == {"a": ("removed", False, [])}
    assert export(tables) == {"tables": [], "schemas": [], "left_out": []}


def test_it_runs_in_the_callers_transaction_and_with_its_rights(tables):
    tables.sql(
        "CREATE ROLE dba; SELECT bq_cdc.grant_admin('dba'); GRANT SELECT ON b TO dba; SELECT bq_cdc.add_table('a')"
    )
    with acting_as(tables, "dba"):
        for names in ("b", "abc"):
            document = json.dumps({"tables": [{"table": name} for name in names]})
            assert refusal(tables, APPLY, [document, False])[0] == "42501"
        tables.sql("BEGIN; CREATE TEMP TABLE migration ()")
        assert apply(tables, {"tables": [{"table": "a"}, {"table": "b"}]})["b"][0] == "added"
        tables.sql("ROLLBACK")
    assert list(hidden(tables)) == ["a"]


def test_a_rules_filter_reaches_listed_tables_and_a_rule_reveals_nothing_by_omission(tables):
    tables.sql("SELECT bq_cdc.add_schema('public')")
    document = export(tables)
    rule = {**document["schemas"][0], "row_filter": "id > 0", "hide": {"pin": "null"}}
    assert set(action for action, *_ in apply(tables, {**document, "schemas": [rule]}).values()) == {
        "altered"
    }
    assert tables.sql("SELECT DISTINCT row_filter FROM bq_cdc.options") == [("id > 0",)]
    assert_does_nothing(tables, {**document, "schemas": [rule]})
    for laxer in ({"row_filter": None}, {"hide": None}, {"hide": None, "include": "%%"}):
        assert (
            "what a rule hides" in refusal(tables, APPLY, [json.dumps({"schemas": [rule | laxer]}), False])[1]
        )
    apply(tables, {"schemas": [rule | {"row_filter": "true", "hide": None, "reveal": ["PIN"]}]})
    assert "hide" not in export(tables)["schemas"][0]


def test_the_order_of_the_entries_does_not_matter_and_a_listed_table_counts_as_named(tables):
    tables.sql("""CREATE TABLE t (LIKE a INCLUDING ALL) PARTITION BY RANGE (id); CREATE TABLE p PARTITION OF t DEFAULT;
                  SELECT bq_cdc.add_schema('public', 'a')""")
    listed = [{"table": "a"}, {"table": "p"}, {"table": "t", "exclude_columns": ["ssn"]}]
    apply(tables, {"tables": listed, "schemas": [{"schema": "public", "include": "a", "exclude": "a"}]})
    tables.sql("SELECT bq_cdc.add_schema('public', 'z%')")
    assert hidden(tables) == {"a": {}, "p": {"ssn": "exclude"}, "t": {"ssn": "exclude"}}


def test_the_hint_for_an_omitted_list_of_columns_runs_and_keeps_the_list(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text, w text, ssn text)")
    stack.sql("SELECT bq_cdc.add_table('t', columns => '{id, v, w}')")
    for entry, listed in [({}, ["id", "v", "w"]), ({"exclude_columns": ["w"]}, ["id", "v"])]:
        document = json.dumps({"tables": [{"table": "t", **entry}]})
        paste(stack, error_of(stack, "SELECT bq_cdc.apply_config(%s)", [document]).message_hint)
        assert stack.value("SELECT columns FROM bq_cdc.options") == listed


def test_a_dry_run_says_last_that_nothing_has_changed(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t', capture => 'full')")
    told = said(stack, """SELECT bq_cdc.apply_config('{"tables": []}', dry_run => true)""")
    assert told.index("no longer read") < told.index("nothing has changed")
