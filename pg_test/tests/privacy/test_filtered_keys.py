"""`send_filtered_keys` holds for the filter that it was given with, and for no other."""

import json

import pytest
from support import events
from support.choosing import paste, said, stopped
from support.polled import NEVER, add, alter

from harness.relay import overheard
from harness.wait import until

COLUMNS = "(id text PRIMARY KEY, gone bool, is_private bool, updated_at timestamptz DEFAULT now())"
SOFT, PRIVATE = "NOT gone", "NOT is_private"


def sends(stack):
    return stack.value("SELECT send_filtered_keys FROM bq_cdc.options WHERE table_name = 't'")


def assert_keeps_keys(stack):
    with overheard(stack) as heard:
        stack.sync()
        stack.sql("INSERT INTO t VALUES ('SECRET', true, true), ('witness', false, false)")
        stack.sync()
    sent = b"".join(heard)
    assert (b"witness" in sent, b"SECRET" in sent, bool(sends(stack))) == (True, False, False)


def add_schema(stack, row_filter, is_sent):
    call = f"""SELECT bq_cdc.add_schema('public', 't', capture => 'poll', every => '{NEVER}', row_filter => %s,
                                        send_filtered_keys => %s)"""
    stack.sql(call, [row_filter, is_sent])


def wait_for_succession(stack):
    followed = "SELECT FROM bq_cdc.sources WHERE relation = 't'::regclass AND bq_name = 't'"
    until(lambda: stack.sql(followed), "the name to be followed")


@pytest.fixture
def sending(stack):
    stack.sql(f"CREATE TABLE t {COLUMNS}")
    add(stack, "t", row_filter=SOFT, send_filtered_keys=True)
    return stack


def test_a_new_filter_ends_it_unless_the_call_gives_it_again(sending):
    alter(sending, "t", f"row_filter => ' {SOFT.lower()}'")
    assert sends(sending)
    alter(sending, "t", "row_filter => 'gone IS NOT TRUE', send_filtered_keys => true")
    assert sends(sending)
    assert "stops passing" in said(sending, f"SELECT bq_cdc.alter_table('t', row_filter => '{PRIVATE}')")
    assert_keeps_keys(sending)


@pytest.mark.parametrize("has_own_filter", [False, True])
def test_a_successor_keeps_it_only_without_a_filter_of_its_own(sending, has_own_filter):
    sending.sql(f"CREATE TABLE new {COLUMNS}")
    if has_own_filter:
        add(sending, "new", row_filter=PRIVATE)
    sending.sql("DROP TABLE t; ALTER TABLE new RENAME TO t")
    wait_for_succession(sending)
    if has_own_filter:
        assert_keeps_keys(sending)
        assert any("send_filtered_keys is off" in detail for detail in events(sending, "hidden"))
    else:
        assert sends(sending)


def test_a_rebuilt_table_keeps_it_for_the_filter_of_its_rule(stack):
    stack.sql(f"CREATE TABLE t {COLUMNS}")
    add_schema(stack, SOFT, False)
    alter(stack, "t", "send_filtered_keys => true")
    stack.sql(f"DROP TABLE t; CREATE TABLE t {COLUMNS}")
    wait_for_succession(stack)
    assert sends(stack)


@pytest.mark.parametrize(("own_filter", "is_restated"), [(SOFT, False), (SOFT, True), (PRIVATE, False)])
def test_a_partition_that_keeps_its_keys_stops_a_parent_that_would_send_them(stack, own_filter, is_restated):
    stack.sql(f"CREATE TABLE t {COLUMNS} PARTITION BY HASH (id); CREATE TABLE part {COLUMNS}")
    add(stack, "t", row_filter=SOFT, send_filtered_keys=True)
    add(stack, "part", row_filter=own_filter)
    stack.sql("ALTER TABLE t ATTACH PARTITION part FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
    stack.sql("SELECT bq_cdc.resync('t')")
    hint = stopped(stack, "t", "became its partition")["hint"]
    paste(stack, f"SELECT bq_cdc.alter_table('t', row_filter => '{SOFT}')" if is_restated else hint)
    assert_keeps_keys(stack)


def test_a_rule_does_not_give_it_for_a_filter_that_a_table_inherits(stack):
    stack.sql(f"""CREATE TABLE whole {COLUMNS} PARTITION BY HASH (id);
                  CREATE TABLE t PARTITION OF whole FOR VALUES WITH (MODULUS 1, REMAINDER 0)""")
    add(stack, "whole", row_filter=PRIVATE)
    stack.sql("ALTER TABLE whole DETACH PARTITION t")
    add_schema(stack, SOFT, True)
    assert_keeps_keys(stack)


@pytest.mark.parametrize("row_filter", [SOFT, PRIVATE])
def test_a_rule_takes_it_back_from_its_tables(stack, row_filter):
    stack.sql(f"CREATE TABLE t {COLUMNS}")
    add_schema(stack, "gone IS NOT TRUE", True)
    add_schema(stack, SOFT, True)
    assert sends(stack)
    add_schema(stack, row_filter, False)
    assert_keeps_keys(stack)


def test_a_dry_run_and_an_event_say_that_it_begins(stack):
    stack.sql(f"CREATE TABLE t {COLUMNS}")
    add(stack, "t", row_filter=SOFT)
    document = stack.value("SELECT bq_cdc.export_config()")
    document["tables"][0]["send_filtered_keys"] = True
    call = "SELECT detail FROM bq_cdc.apply_config(%s, dry_run => %s)"
    assert "keys of its filtered rows" in stack.value(call, [json.dumps(document), True])
    stack.sql(call, [json.dumps(document), False])
    assert events(stack, "revealed") == ["The keys of its filtered rows."]
