"""A dump holds names, in rows that cannot fail to load. What does not resolve stays stopped."""

import pytest
from support import shown, wait_for_state
from support.choosing import acting_as, assert_no_secret, hashed, hidden, paste, refusal, stopped
from support.faults import switch_to

SHOP = """CREATE TABLE t (id int PRIMARY KEY, gone int, name text, ssn text); ALTER TABLE t DROP gone;
          INSERT INTO t VALUES (1, 'plain', 'SECRET')"""


@pytest.fixture
def target(stack, make_postgres):
    return make_postgres(
        {"shared_preload_libraries": "bq_cdc", "wal_level": "logical", "bq_cdc.socket": stack.sidecar.socket}
    )


def take_over(stack, target):
    stack.pg.stop()
    switch_to(stack, target)
    stack.sql("SELECT bq_cdc.take_over()")


def restore(stack, target, *scripts):
    for script in scripts:
        target.run("psql", "--set=ON_ERROR_STOP=1", input=script)
    take_over(stack, target)


def test_a_table_whose_role_is_missing_stays_stopped_and_keeps_its_options(stack, target):
    stack.sql(f"{SHOP}; CREATE ROLE dba; SELECT bq_cdc.grant_admin('dba'); GRANT SELECT ON t TO dba")
    with acting_as(stack, "dba"):
        stack.sql("SELECT bq_cdc.add_table('t', exclude_columns => '{ssn}')")
    stack.sql("SELECT bq_cdc.add_schema('public')")
    stack.sync()
    restore(stack, target, stack.pg.run("pg_dump", "--no-owner", "--no-privileges"))
    paste(stack, stopped(stack, "t", "was not restored")["hint"])
    assert_no_secret(stack)


def test_a_restore_without_triggers_finds_the_columns(stack, target):
    stack.sql(f"{SHOP}; SELECT bq_cdc.add_table('t', columns => '{{id, name}}')")
    stack.sync()
    parts = (["--schema-only"], ["--data-only", "--disable-triggers"])
    restore(stack, target, *(stack.pg.run("pg_dump", *part) for part in parts))
    assert shown(stack, "t") == [{"id": 1, "name": "plain"}]


def test_a_dump_has_the_names_of_its_moment_and_what_former_names_hide(stack, target):
    stack.sql(f"""{SHOP}; SELECT bq_cdc.add_table('t', exclude_columns => '{{ssn}}', hide => '{{"pin": "null"}}');
                  SELECT bq_cdc.add_schema('public', exclude => 'secrets')""")
    stack.sync()
    # No worker gets to see any of this.
    stack.sql("""
        UPDATE bq_cdc.destination SET home = 'elsewhere';
        ALTER TABLE t ADD pin text DEFAULT 'SECRET'; ALTER TABLE t RENAME pin TO x; ALTER TABLE t RENAME ssn TO tax;
        CREATE TABLE secrets AS SELECT 'SECRET' AS id; ALTER TABLE secrets ADD PRIMARY KEY (id);
        ALTER TABLE secrets RENAME TO harmless; ALTER TABLE t RENAME TO u""")
    restore(stack, target, stack.pg.run("pg_dump"))
    assert hidden(stack) == {"u": {"tax": "exclude", "x": "null"}}
    assert_no_secret(stack)


def test_options_that_do_not_resolve_stop_their_table_until_a_call(stack, target):
    stack.sql(f"{SHOP}; CREATE TABLE absent (LIKE t INCLUDING ALL)")
    stack.sql(
        "SELECT bq_cdc.add_table(name, exclude_columns => '{ssn}') FROM unnest('{t, absent}'::regclass[]) name"
    )
    # An object that the original is still making would come after the takeover.
    stack.sync()
    schema, data = (
        stack.pg.run("pg_dump", "--schema-only"),
        stack.pg.run("pg_dump", "--data-only", "--exclude-table=public.*"),
    )
    restore(stack, target, schema, "DROP TABLE absent; ALTER TABLE t RENAME ssn TO tax", data)
    stack.sql("INSERT INTO t VALUES (1, 'plain', 'SECRET')")
    paste(stack, stopped(stack, "t", 'the column "ssn"')["hint"])
    assert "not restored" in wait_for_state(stack, "absent", "error")["last_error"]
    stack.sql(SHOP.replace(" t ", " absent "))
    assert hidden(stack) == {"absent": {"ssn": "exclude"}, "t": {"tax": "exclude"}}
    assert_no_secret(stack)


def test_a_superuser_carries_the_salt_to_another_database(stack, make_stack):
    other = make_stack()
    for each in (stack, other):
        each.sql(f"""{SHOP}; SELECT bq_cdc.add_table('t', mask => '{{"ssn": "sha256"}}')""")
    assert shown(stack, "t") != shown(other, "t")
    salt = stack.value("SELECT bq_cdc.get_salt()")
    for _ in range(2):
        other.sql("SELECT bq_cdc.set_salt(%s)", [f"{salt}\r\n"])
    assert shown(other, "t") == [{"id": 1, "name": "plain", "ssn": hashed(stack, "SECRET")}]
    assert other.table("t")["generation"] == 1
    assert refusal(other, "SELECT bq_cdc.set_salt('short')")[0] == "22023"
    other.sql(
        "CREATE ROLE dba; SELECT bq_cdc.grant_admin('dba'); GRANT EXECUTE ON FUNCTION bq_cdc.get_salt, bq_cdc.set_salt TO dba"
    )
    with acting_as(other, "dba"):
        for call in ("get_salt()", "set_salt(repeat('x', 40))"):
            assert refusal(other, f"SELECT bq_cdc.{call}")[0] == "42501"
