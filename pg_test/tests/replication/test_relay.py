"""A Postgres that cannot load the extension, replicated through a small one that subscribes to it."""

import re

import pytest
from support import PAIR, bag, changes, current, generations
from support.manual import skipped_examples

from harness.postgres import PORT
from harness.wait import until

TABLE = "CREATE TABLE {t} (id int PRIMARY KEY, v text, large text); ALTER TABLE {t} ALTER large SET STORAGE EXTERNAL"


class Relay:
    def __init__(self, stack, managed):
        self.stack, self.managed = stack, managed

    def upstream(self, statement):
        with self.managed.connect() as connection:
            for table in PAIR:
                connection.execute(statement.replace("{t}", table))

    def assert_in_step(self):
        for table in PAIR:
            query = f"SELECT * FROM {table} ORDER BY id"
            with self.managed.connect() as connection:
                source = connection.execute(query).fetchall()
            until(lambda q=query, s=source: self.stack.sql(q) == s, f"the relay to have {table}")
            self.stack.sync()
            assert bag(current(self.stack, table)) == bag(self.stack.rows(query))


def address(server):
    return f"host={server.directory} port={PORT} user=postgres dbname=postgres"


@pytest.fixture
def relay(make_stack, make_postgres):
    stack = make_stack({"wal_retrieve_retry_interval": "100ms"})
    relay = Relay(stack, make_postgres({"wal_level": "logical"}))
    relay.upstream(TABLE + "; INSERT INTO {t} VALUES (1, 'copied', repeat('x', 10000)), (2, 'copied', NULL)")
    relay.managed.run("psql", "--command", "CREATE PUBLICATION to_bigquery FOR TABLE mirror, history")
    schema = relay.managed.run(
        "pg_dump", "--schema-only", "--no-owner", "--no-privileges", "--no-publications"
    )
    stack.pg.run("psql", "--set=ON_ERROR_STOP=1", input=schema)
    stack.sql(
        f"CREATE SUBSCRIPTION from_managed CONNECTION '{address(relay.managed)}' PUBLICATION to_bigquery"
    )
    stack.sql("SELECT * FROM bq_cdc.add_schema('public', modes => '{\"history\": \"append_only\"}')")
    relay.assert_in_step()
    return relay


def test_the_manuals_examples_run(stack, make_postgres):
    publish, subscribe = skipped_examples("relay.md")
    managed = make_postgres({"wal_level": "logical"})
    tables = "CREATE TABLE orders (id int PRIMARY KEY); CREATE TABLE payments (id int PRIMARY KEY);"
    managed.run("psql", "--set=ON_ERROR_STOP=1", input=f"{tables} INSERT INTO orders VALUES (1); {publish}")
    subscribe = re.sub(r"'host=.*?'", f"'{address(managed)}'", subscribe)
    stack.pg.run("psql", "--set=ON_ERROR_STOP=1", input=tables + subscribe)
    stack.sync()
    assert [row["id"] for row in stack.mirror("orders")] == [1]


def test_every_kind_of_change_passes_once_also_through_a_crash_of_the_relay(relay):
    stack = relay.stack
    before, seen = generations(stack), len(stack.history("history"))
    relay.upstream("UPDATE {t} SET v = 'updated' WHERE id = 1; DELETE FROM {t} WHERE id = 2")
    relay.assert_in_step()
    stack.pg.crash()
    relay.upstream("TRUNCATE {t}; INSERT INTO {t} VALUES (3, 'while it was down')")
    stack.pg.start()
    relay.assert_in_step()
    assert changes(stack.history("history")[seen:], "id") == [
        ("UPDATE-INSERT", 1),
        ("DELETE", 2),
        ("TRUNCATE", None),
        ("INSERT", 3),
    ]
    assert generations(stack) == before


def test_a_new_column_waits_until_the_relay_has_it_too(relay):
    stack = relay.stack
    relay.upstream("ALTER TABLE {t} ADD extra int; INSERT INTO {t} VALUES (3, 'wider', NULL, 7)")
    until(lambda: "missing replicated column" in stack.pg.log(), "the subscription to stop")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('1 s')")
    assert "from_managed" in stack.notices[-1].message_detail
    problems = stack.sql("SELECT severity, subject FROM bq_cdc.problems WHERE problem ~ 'from_managed'")
    assert problems == [("error", "history"), ("error", "mirror")]
    for table in PAIR:
        stack.sql(f"ALTER TABLE {table} ADD extra int")
    relay.assert_in_step()
    assert stack.sql("TABLE bq_cdc.problems") == []
    stack.sql("CREATE VIEW seen AS TABLE mirror; SELECT bq_cdc.add_table('seen', capture => 'full')")
    stack.sql("ALTER SUBSCRIPTION from_managed DISABLE")
    assert stack.sql("SELECT subject FROM bq_cdc.problems") == [("history",), ("mirror",), ("seen",)]
    assert "ALTER SUBSCRIPTION from_managed ENABLE" in stack.value("SELECT hint FROM bq_cdc.problems")
