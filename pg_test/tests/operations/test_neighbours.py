"""What worked before CREATE EXTENSION works after it: dumps, publications and a database's own settings."""

import psycopg
import pytest
from support import add, assert_in_step, error_of, slots
from support.choosing import acting_as, hashed, said
from support.faults import switch_to, terminate, worker

from harness.postgres import PORT
from harness.wait import until

MASKED = """CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, 'a@example.com');
            SELECT bq_cdc.add_table('t', mask => '{"email": "sha256"}')"""


def test_the_owners_dump_works_without_the_salt_and_can_be_restored(stack, make_postgres):
    stack.sql(f"CREATE ROLE app LOGIN; CREATE ROLE backup LOGIN IN ROLE pg_read_all_data; {MASKED}")
    stack.sql("ALTER DATABASE postgres OWNER TO app; ALTER TABLE t OWNER TO app")
    stack.sql("CREATE SCHEMA later AUTHORIZATION app; SELECT * FROM bq_cdc.add_schema('later')")
    stack.sync()
    salt = stack.value("SELECT secret FROM bq_cdc.salt")
    dump = stack.pg.run("pg_dump", "--username=app")
    assert len(salt) == 72 and salt not in dump
    assert salt in stack.pg.run("pg_dump") and salt in stack.pg.run("pg_dump", "--username=backup")
    with acting_as(stack, "app"):
        assert stack.sql("SELECT secret, secret || '', s::text FROM bq_cdc.salt s") == [("", "", '(t,"")')]
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            stack.sql("SELECT s *< '(t,8)'::bq_cdc.salt FROM bq_cdc.salt s")

    stack.pg.stop()
    restored = make_postgres(
        {"shared_preload_libraries": "bq_cdc", "wal_level": "logical", "bq_cdc.socket": stack.sidecar.socket}
    )
    restored.run("psql", "--set=ON_ERROR_STOP=1", input=f"CREATE ROLE app; {dump}")
    switch_to(stack, restored)
    assert "no salt" in said(stack, "SELECT bq_cdc.take_over()")
    stack.sync()
    assert stack.physical("t")[0]["email"] == hashed(stack, "a@example.com")
    assert stack.sql("SELECT schema FROM bq_cdc.schemas") == [("later",)]


def test_a_hashed_column_without_a_salt_stops_its_table(stack):
    stack.sql(MASKED)
    stack.sync()
    stack.sql("DELETE FROM bq_cdc.salt; SELECT bq_cdc.resync('t')")
    hint = until(lambda: stack.table("t")["hint"], "the table to stop")
    stack.sql(hint.partition("run: ")[2])
    stack.sync()
    assert stack.physical("t")[0]["email"] == hashed(stack, "a@example.com")


def test_a_publication_of_all_tables_is_refused_with_a_replacement_that_its_subscriber_survives(
    make_stack, make_postgres
):
    stack = make_stack(extension=False)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION everything FOR ALL TABLES")
    with make_postgres().connect() as subscriber:
        subscriber.execute("CREATE TABLE t (id int PRIMARY KEY)")
        source = f"host={stack.pg.directory} port={PORT} user=postgres dbname=postgres"
        subscriber.execute(f"CREATE SUBSCRIPTION s CONNECTION '{source}' PUBLICATION everything")
        stack.sql("INSERT INTO t VALUES (1)")
        error = error_of(stack, "CREATE EXTENSION bq_cdc")
        assert '"everything" is FOR ALL TABLES' in error.message_primary
        stack.sql(error.message_hint.partition("Run: ")[2])
        stack.sql("CREATE EXTENSION bq_cdc")
        stack.sql("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])
        add(stack, "t")
        subscriber.execute("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
        stack.sql("INSERT INTO t VALUES (2)")
        until(lambda: subscriber.execute("SELECT FROM t").rowcount == 2, "the subscriber to go on")
    assert_in_step(stack, "t")


def test_a_later_publication_of_all_tables_is_named_and_never_gets_the_salt(make_stack):
    stack = make_stack(destination=False)
    stack.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    destination = f"SELECT bq_cdc.set_destination('{stack.bq.project}', '{stack.bq.dataset}')"
    assert "FOR ALL TABLES" in error_of(stack, destination).message_primary
    assert "FOR ALL TABLES" in str(stack.sql("SELECT detail FROM bq_cdc.check() WHERE status = 'error'"))
    stack.sql(f"DROP PUBLICATION everything; {destination}; CREATE PUBLICATION everything FOR ALL TABLES")
    stack.sql("SELECT pg_create_logical_replication_slot('reader', 'pgoutput')")
    stack.sql(MASKED)
    stack.sync()
    assert "FOR ALL TABLES" in stack.value("SELECT problem FROM bq_cdc.problems")
    salt = stack.value("SELECT secret FROM bq_cdc.salt")
    stream = stack.value("""SELECT string_agg(data, '') FROM pg_logical_slot_peek_binary_changes(
        'reader', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything', 'binary', 'true')""")
    assert b"secret" in stream and salt.encode() not in stream
    # A subscription copies its tables over such a connection.
    copied = stack.pg.run(
        "psql", "--dbname=dbname=postgres replication=database", "--command=COPY bq_cdc.salt TO STDOUT"
    )
    assert copied == "t\t\n"


def test_no_setting_that_a_databases_owner_may_give_it_reaches_the_workers(stack):
    stack.sql(
        "CREATE ROLE owner; CREATE TABLE t (id int PRIMARY KEY); ALTER DATABASE postgres OWNER TO owner"
    )
    stack.sql("SELECT bq_cdc.add_table('t', row_filter => 'id > 0')")
    stack.sync()
    for setting in [
        "role = owner",
        "exit_on_error = on",
        "standard_conforming_strings = off",
        "array_nulls = off",
        "transform_null_equals = on",
        "plpgsql.extra_errors = 'all'",
        "row_security = off",
    ]:
        stack.sql(f"ALTER DATABASE postgres SET {setting}")
    terminate(stack, worker(stack, "bq_cdc recorder"))
    stack.sql("INSERT INTO t VALUES (1); SELECT bq_cdc.resync('t')")
    assert_in_step(stack, "t")


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
def test_drop_extension_takes_the_slot_with_it_without_the_preload(stack, ending):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE EXTENSION pg_stat_statements")
    add(stack, "t")
    stack.pg.configure(shared_preload_libraries="")
    stack.pg.restart()
    stack.sql("DROP EXTENSION pg_stat_statements")
    stack.sql("BEGIN; SAVEPOINT s; DROP EXTENSION bq_cdc; ROLLBACK TO s; COMMIT")
    assert slots(stack)
    stack.sql(f"BEGIN; DROP EXTENSION bq_cdc; {ending}")
    assert bool(slots(stack)) == (ending == "ROLLBACK")


def test_no_table_has_a_column_that_pg_upgrade_refuses(stack):
    types = stack.sql("""
        SELECT DISTINCT atttypid::regtype::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        WHERE relnamespace = 'bq_cdc'::regnamespace AND relkind = 'r' AND atttypid::regtype::text ~ '^(reg|aclitem)'""")
    assert types == [("regclass",)]


def test_every_table_of_the_extension_can_be_changed_under_a_publication(stack):
    assert (
        stack.sql("""
        SELECT relname FROM pg_class c
        WHERE relnamespace = 'bq_cdc'::regnamespace AND relkind = 'r' AND relpersistence = 'p' AND relreplident <> 'f'
          AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)""")
        == []
    )
