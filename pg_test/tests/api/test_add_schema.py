"""`add_schema` adds the tables that match, says why not of the others, and follows new ones."""

import psycopg
import pytest
from support import assert_in_step, error_of, events

from harness.wait import until

KEYED = "(id int PRIMARY KEY, v text)"


def create(stack, *names, shape=KEYED):
    stack.sql("; ".join(f"CREATE TABLE {name} {shape}" for name in names))


def add_schema(stack, arguments="'public'"):
    rows = stack.rows(f"SELECT * FROM bq_cdc.add_schema({arguments})")
    return {row["table_name"].removeprefix("public."): row for row in rows}


def results(outcome):
    return {name: row["result"] for name, row in outcome.items()}


def replicated(stack):
    stack.sync()
    return dict(stack.sql("SELECT table_name, write_mode FROM bq_cdc.tables"))


def refused(stack):
    stack.sync()
    return dict(stack.sql("SELECT table_name, reason FROM bq_cdc.refused_tables"))


def test_patterns_choose_tables_and_modes_and_a_refused_table_stops_no_other(stack):
    create(stack, "orders", "order_log", "order_tmp", "order_own", "payments", "users", '"order,x"')
    create(stack, "order_notes", shape="(v text)")
    stack.sql("""
        CREATE UNLOGGED TABLE order_cache (id int PRIMARY KEY);
        CREATE VIEW order_view AS TABLE orders;
        CREATE TABLE order_days (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE order_days_1 PARTITION OF order_days DEFAULT;
        INSERT INTO orders VALUES (1, 'a');
        SELECT bq_cdc.add_table('order_own', 'append_only')""")
    outcome = add_schema(
        stack,
        r"""'public', include => 'order%, payments', exclude => '%\_tmp, order\,x',
            modes => '{"%_log, pay%": "append_only"}'""",
    )
    assert results(outcome) == {
        **dict.fromkeys(["order_days", "order_log", "orders", "payments"], "added"),
        "order_own": "skipped",
        **dict.fromkeys(["order_cache", "order_notes"], "refused"),
    }
    assert (
        "no primary key" in outcome["order_notes"]["reason"]
        and "unlogged" in outcome["order_cache"]["reason"]
    )
    assert replicated(stack) == {
        **dict.fromkeys(["order_days", "orders"], "current_state"),
        **dict.fromkeys(["order_log", "order_own", "payments"], "append_only"),
    }
    assert_in_step(stack, "orders")
    assert stack.sql("SELECT subject FROM bq_cdc.problems") == [("order_cache",), ("order_notes",)]

    # The more exact rule decides, whichever came first.
    assert results(add_schema(stack, "'public', 'order_n%', write_mode => 'append_only'")) == {
        "order_notes": "added"
    }
    add_schema(stack, "'public', 'o%', exclude => '%tmp, %x'")
    create(stack, "order_new", "order_2_log", "other")
    assert replicated(stack).items() >= {
        ("order_new", "append_only"),
        ("order_2_log", "append_only"),
        ("other", "current_state"),
    }

    assert stack.sql("SELECT * FROM bq_cdc.remove_schema('public', 'o%', keep_tables => true)") == []
    assert len(stack.sql("SELECT * FROM bq_cdc.remove_schema('public')")) == 7
    create(stack, "order_last")
    assert set(replicated(stack)) == {"order_own", "other"} and refused(stack) == {}
    assert "orders" in stack.bq.tables()


def test_new_tables_follow_and_late_keys_removals_partitions_and_successors_are_respected(stack):
    assert add_schema(stack) == {}
    stack.sql(f"CREATE TABLE first {KEYED}; INSERT INTO first VALUES (1, 'a')")
    assert_in_step(stack, "first")
    assert events(stack, "table_added") == ["It is new in a followed schema."]

    stack.sql("CREATE TABLE late (id int, v text); INSERT INTO late VALUES (1, 'a')")
    assert "no primary key" in refused(stack)["late"]
    stack.sql("ALTER TABLE late ADD PRIMARY KEY (id)")
    assert_in_step(stack, "late")
    assert refused(stack) == {}

    stack.sql("SELECT bq_cdc.remove_table('late')")
    stack.sql(f"CREATE TABLE days {KEYED} PARTITION BY RANGE (id); CREATE TABLE days_1 {KEYED}")
    assert set(replicated(stack)) == {"first", "days", "days_1"}
    assert add_schema(stack)["late"]["reason"] == "It was removed with remove_table."
    stack.sql("ALTER TABLE days ATTACH PARTITION days_1 DEFAULT")
    until(lambda: set(replicated(stack)) == {"first", "days"}, "the partition to be left to its root")

    stack.sql(f"DROP TABLE first; CREATE TABLE first {KEYED}; INSERT INTO first VALUES (2, 'b')")
    stack.sync()
    assert stack.sql("SELECT table_name, state FROM bq_cdc.tables") == [
        ("days", "streaming"),
        ("first", "streaming"),
    ]
    assert_in_step(stack, "first")


def test_following_never_holds_up_or_fails_a_users_statement(stack):
    create(stack, "t")
    create(stack, "busy", shape="(id int)")
    add_schema(stack)
    stack.sync()
    with stack.pg.connect() as other, other.transaction():
        other.execute("LOCK bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE; LOCK busy")
        create(stack, "blocked")
        stack.sql("INSERT INTO t VALUES (1)")
        until(lambda: stack.value("SELECT sum(inserts) FROM bq_cdc.traffic"), "the recorder to go on")
    create(stack, "locked")
    with stack.pg.connect() as other, other.transaction():
        other.execute("LOCK locked")
        create(stack, "free")
        until(lambda: stack.sql("SELECT FROM bq_cdc.tables WHERE table_name = 'free'"), "the other table")
    assert set(replicated(stack)) == {"t", "blocked", "locked", "free"}


def test_later_tables_are_added_with_the_rights_of_the_caller(stack):
    stack.sql("CREATE SCHEMA app; CREATE ROLE dba; SELECT bq_cdc.grant_admin('dba')")
    as_dba = "SET LOCAL ROLE dba; SELECT * FROM bq_cdc.add_schema('app')"
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        stack.sql(as_dba)
    stack.sql(f"GRANT USAGE ON SCHEMA app TO dba; {as_dba}")
    stack.sql(
        f"CREATE TABLE app.open {KEYED}; GRANT SELECT ON app.open TO dba; CREATE TABLE app.secret {KEYED}"
    )
    assert list(replicated(stack)) == ["app.open"] and "dba" in refused(stack)["app.secret"]
    assert stack.sql("SELECT added_by::oid::regrole::text FROM bq_cdc.sources") == [("dba",)]
    stack.sql("GRANT SELECT ON app.secret TO dba")
    assert list(replicated(stack)) == ["app.open", "app.secret"]

    stack.sql("SELECT bq_cdc.revoke_admin('dba')")
    stack.sql(f"CREATE TABLE app.last {KEYED}; GRANT SELECT ON app.last TO dba")
    assert "Permission denied" in refused(stack)["app.last"]


def test_rules_and_removals_survive_dump_and_restore_and_wait_for_resume(stack):
    stack.sql("CREATE SCHEMA app")
    create(stack, "app.kept", "app.removed")
    add_schema(stack, """'app', exclude => 'tmp%', modes => '{"%log": "append_only"}'""")
    stack.sql("SELECT bq_cdc.remove_table('app.removed')")
    stack.sync()
    dump = stack.pg.run("pg_dump")
    stack.sql("DROP EXTENSION bq_cdc")
    stack.sql("CREATE DATABASE restored")
    stack.pg.run("psql", "-X", "-v", "ON_ERROR_STOP=1", dbname="restored", input=dump)
    with stack.pg.connect("restored") as restored:
        restored.execute(f"CREATE TABLE app.log {KEYED}; CREATE TABLE app.tmp {KEYED}")
        assert restored.execute("SELECT bq_cdc.wait_for_sync('1.5 s')").fetchone() == (False,)
        tables = "SELECT table_name, write_mode, state FROM bq_cdc.tables"
        assert restored.execute(tables).fetchall() == [("app.kept", "current_state", "paused")]
        restored.execute("SELECT bq_cdc.take_over()")
        assert restored.execute("SELECT bq_cdc.wait_for_sync()").fetchone() == (True,)
        assert restored.execute(tables).fetchall() == [
            ("app.kept", "current_state", "streaming"),
            ("app.log", "append_only", "streaming"),
        ]


def test_polling_names_each_table_without_a_cursor_and_offers_full(stack):
    stack.sql("""
        CREATE UNLOGGED TABLE carts (id int PRIMARY KEY, updated_at timestamptz DEFAULT now());
        CREATE TABLE countries (id int PRIMARY KEY, founded date);
        CREATE VIEW totals AS SELECT count(*) FROM carts;
        INSERT INTO carts VALUES (1); INSERT INTO countries VALUES (1)""")
    outcome = add_schema(stack, "'public', capture => 'poll', every => '1 hour'")
    assert results(outcome) == {"carts": "added", "countries": "refused", "totals": "refused"}
    for name in ["countries", "totals"]:
        assert "cursor" in outcome[name]["reason"] and "capture => 'full'" in outcome[name]["hint"]
        stack.sql(outcome[name]["hint"].partition(": ")[2])
    assert refused(stack) == {} and stack.sql("TABLE bq_cdc.problems") == []
    assert [len(stack.mirror(name)) for name in outcome] == [1, 1, 1]


def test_bad_arguments_are_refused_at_the_call_and_rollback_undoes_it(stack):
    create(stack, "t")
    for arguments in [
        *("NULL", "'pg_catalog'", "'bq_cdc'", "'public', ''", r"'public', 'a\'"),
        *("'public', exclude => '{a,b}'", "'public', write_mode => 'sideways'", "'public', modes => '[]'"),
        *("""'public', modes => '{"a": 1}'""", "'public', dataset => 'a.b'", "'public', every => '1 min'"),
        *("'public', compact_every => '1 min'", "'public', capture => 'guess'"),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue) as error:
            add_schema(stack, arguments)
        assert error.value.diag.message_detail and error.value.diag.message_hint
    stack.sql("BEGIN; SELECT bq_cdc.add_schema('public'); ROLLBACK")
    assert stack.sql("TABLE bq_cdc.schemas") == [] and replicated(stack) == {}
    with pytest.raises(psycopg.errors.UndefinedObject):
        stack.sql("SELECT bq_cdc.remove_schema('public')")

    stack.sql("CREATE SCHEMA app; SELECT bq_cdc.add_schema('app'); DROP SCHEMA app")
    assert stack.sql("TABLE bq_cdc.schemas") == []


def test_soft_deletes_pass_over_the_mirrors_of_a_rule_and_over_a_proposal_to_poll(stack):
    create(stack, "orders", "order_log")
    add_schema(stack, """'public', modes => '{"%_log": "append_only"}', deletes => 'soft'""")
    soft = "SELECT table_name FROM bq_cdc.options WHERE deletes = 'soft'"
    assert (len(stack.sql("TABLE bq_cdc.tables")), stack.sql(soft)) == (2, [("order_log",)])
    stack.sql("CREATE UNLOGGED TABLE fast (id int PRIMARY KEY)")
    assert stack.sql("SELECT FROM bq_cdc.plan('fast', 'append_only', deletes => 'soft')")


@pytest.mark.parametrize("hiding", ["""mask => '{"emial": "sha256"}'""", "exclude_columns => '{email, sn}'"])
def test_a_misspelt_column_is_refused_unless_there_is_no_table_yet(stack, hiding):
    stack.sql(
        'CREATE TABLE t (id int PRIMARY KEY, "Email" text, ssn text); CREATE TABLE u (emial text, sn text)'
    )
    error = error_of(stack, f"SELECT bq_cdc.add_schema('public', 't%', {hiding})")
    assert error.sqlstate == "42703" and "hide" in error.message_hint
    assert (
        error_of(stack, f"SELECT bq_cdc.add_schema('public', exclude => 'u', {hiding})").sqlstate == "42703"
    )
    stack.sql(f"SELECT bq_cdc.add_schema('public', 'later%', {hiding})")
    assert stack.sql("TABLE bq_cdc.tables") == []


def test_a_column_counts_as_spelt_right_in_just_the_tables_that_a_rule_would_hide_it_in(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, email text); CREATE VIEW seen AS SELECT email AS e_mail FROM t;
                 CREATE TABLE named (id int PRIMARY KEY, ssn text)""")
    error = error_of(stack, "SELECT bq_cdc.add_schema('public', exclude_columns => '{e_mail}')")
    assert error.sqlstate == "42703"
    stack.sql("""SELECT bq_cdc.apply_config('{"tables": [{"table": "named"}],
        "schemas": [{"schema": "public", "exclude": ["named"], "exclude_columns": ["ssn"]}]}', dry_run => true)""")
    stack.sql("SELECT bq_cdc.add_schema('public', 'named')")
    excluding = "SELECT bq_cdc.add_schema('public', exclude => 'named', exclude_columns => '{ssn}')"
    assert error_of(stack, excluding).sqlstate == "42703"
    stack.sql("SELECT bq_cdc.remove_table('named'); SELECT bq_cdc.add_table('named')")
    stack.sql(excluding)
    assert stack.value("SELECT hidden FROM bq_cdc.options WHERE table_name = 'named'") == {"ssn": "exclude"}


def test_a_rule_can_be_repeated_after_its_hidden_column_is_dropped(stack):
    stack.sql('CREATE TABLE t (id int PRIMARY KEY, "Last_Name" text)')
    call = "SELECT result FROM bq_cdc.add_schema('public', exclude_columns => '{last_name}')"
    assert stack.sql(call) == [("added",)]
    stack.sql('ALTER TABLE t DROP "Last_Name"')
    assert stack.sql(call) == [("skipped",)]
    stack.sql("""SELECT bq_cdc.apply_config(
        '{"schemas": [{"schema": "public", "exclude": ["u"], "exclude_columns": ["last_name"]}]}')""")
