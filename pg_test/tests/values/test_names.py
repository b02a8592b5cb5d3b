"""Any name that Postgres allows works, and stays text in every statement."""

import re

import pytest
from psycopg.sql import Identifier
from support import PAIR, add, add_pair, both_ways, events, generations, on_pair, shown, source_columns

from harness.stack import MODES

pytestmark = pytest.mark.live

NAMES = {
    "hash": "hash",
    "current": "current",
    "select": "select",
    "Tag": "Tag",
    "tag": "tag_2",
    "a.b": "a_b_2",
    "a_b": "a_b",
    "_CHANGE_TYPE": "pg_CHANGE_TYPE",
    "_partitiontime": "pg_partitiontime",
    "_etl_uuid": "pg_etl_uuid",
    "имя": "имя",
    "注文": "注文",
    "unit price": "unit price",
    "2nd": "2nd",
    "it's": "it's",
    "q`x": "q_x",
    'x"); DROP TABLE t; --': "x___ DROP TABLE t_ --",
    "line\nbreak\\": "line_break_",
    "mirror": "mirror",
}


def quoted(name):
    return Identifier(name).as_string()


def test_odd_column_names_stay_distinct_and_the_mapping_is_shown(stack):
    columns = ", ".join(f"{quoted(name)} int" for name in NAMES)
    expected = dict(zip(NAMES.values(), range(len(NAMES)), strict=True))
    for (row,) in both_ways(stack, columns, [list(expected.values())]):
        assert source_columns(row) == {"id": row["id"], **expected}
    assert shown(stack, "mirror")[0] == {"id": 0, **expected}

    # A new column, a new generation and a restart rename no old one.
    on_pair(stack, "ALTER TABLE {t} ADD \"TAG\" text; SELECT bq_cdc.resync('{t}')")
    stack.sidecar.stop()
    stack.sidecar.start()
    stack.sync()
    for table in PAIR:
        mapping = stack.sql(
            "SELECT column_name, bq_name, pg_type, bq_type FROM bq_cdc.columns WHERE table_name = %s", [table]
        )
        assert mapping[1:-1] == [(name, there, "integer", "INT64") for name, there in NAMES.items()]
        assert mapping[-1] == ("TAG", "TAG_3", "text", "STRING")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("name", "there"), [("заказы 2", "заказы 2"), ("a`b.c'; --", "a_b_c__ --")])
def test_odd_table_names_work(stack, mode, name, there):
    stack.sql(f"CREATE TABLE {quoted(name)} (id int PRIMARY KEY); INSERT INTO {quoted(name)} VALUES (1)")
    add(stack, quoted(name), mode)
    assert stack.bq.query(f"SELECT id FROM `{there}` WHERE id IS NOT NULL") == [{"id": 1}]


def test_a_look_alike_loads_as_latin_with_one_warning_whose_alter_changes_nothing_there(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, pri\u0441e int); INSERT INTO {t} VALUES (1, 5)")
    assert len(stack.notices) == len(PAIR)
    for warning in list(stack.notices):
        stack.sql(re.search("ALTER .*;", warning.message_hint).group())
    on_pair(stack, "UPDATE {t} SET price = 6")
    assert shown(stack, "mirror") == [{"id": 1, "price": 6}]
    assert [source_columns(row) for row in stack.history("history")] == [
        {"id": 1, "price": 5},
        {"id": 1, "price": 6},
    ]
    assert events(stack, "look_alike") == []

    stack.sql("ALTER TABLE mirror ADD c\u043est int; UPDATE mirror SET id = 2")
    assert shown(stack, "mirror") == [{"id": 2, "price": 6, "cost": None}]
    (event,) = events(stack, "look_alike")
    assert 'RENAME COLUMN "c\u043est" TO "cost"' in event


def test_comments_become_descriptions_and_follow_changes(stack):
    def descriptions(name):
        stack.sync()
        table = stack.bq.table(name)
        fields = {field["name"]: field.get("description") for field in table["schema"]["fields"]}
        return table.get("description") or None, fields["id"] or None, fields["v"] or None

    add_pair(
        stack,
        """CREATE TABLE {t} (id int PRIMARY KEY, v text);
        COMMENT ON TABLE {t} IS '''); DROP TABLE `t` --'; COMMENT ON COLUMN {t}.id IS 'the "key"'""",
    )
    for table in PAIR:
        assert descriptions(table) == ("'); DROP TABLE `t` --", 'the "key"', None)
    on_pair(stack, f"COMMENT ON COLUMN {{t}}.id IS NULL; COMMENT ON COLUMN {{t}}.v IS '{'é' * 2000}'")
    for name in [*PAIR, stack.table("mirror")["bq_table"]]:
        assert descriptions(name)[1:] == (None, "é" * 1024)
    assert generations(stack) == [0, 0]


@pytest.mark.parametrize("encoding", ["LATIN1", "EUC_JP"])
def test_a_sessions_encoding_does_not_change_which_objects_are_a_tables(stack, encoding):
    stack.sql(
        """CREATE TABLE "café" (id int PRIMARY KEY); SELECT bq_cdc.add_table('"café"', bq_name => 't')"""
    )
    stack.sync()
    relation = stack.value("""SELECT '"café"'::regclass::oid""")
    stack.pg.run(
        "psql",
        "--set=ON_ERROR_STOP=1",
        input=f"SET client_encoding = '{encoding}'; SELECT bq_cdc.remove_table({relation}, drop_data => true)",
    )
    stack.sync()
    assert stack.bq.tables() == []
