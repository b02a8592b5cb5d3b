"""Code that a role controls never runs with more rights than that role has."""

import json

import pytest
from support import add, error_of
from support.choosing import acting_as, assert_holds, stopped
from support.polled import add as add_polled
from support.polled import failure, values

from harness.wait import until

IN_PLPGSQL = "plpgsql AS 'BEGIN RETURN current_user; END'"
# Only a superuser may.
PRIVILEGED = "pg_read_file('PG_VERSION')"


@pytest.fixture
def stack(stack):
    stack.sql("""
        CREATE ROLE app; CREATE ROLE admin; SELECT bq_cdc.grant_admin('admin');
        CREATE SCHEMA own AUTHORIZATION app; GRANT USAGE ON SCHEMA own TO PUBLIC;
        GRANT CREATE ON SCHEMA public TO app, admin""")
    return stack


def as_app(stack, statements):
    with acting_as(stack, "app"):
        stack.sql(statements)


def test_a_view_in_a_followed_schema_runs_as_its_owner_and_what_it_writes_is_undone(stack):
    stack.sql("CREATE TABLE diary (who text); GRANT INSERT ON diary TO PUBLIC")
    stack.sql("SELECT * FROM bq_cdc.add_schema('own', capture => 'full')")
    as_app(
        stack,
        f"""
        CREATE FUNCTION note() RETURNS text LANGUAGE plpgsql AS $$ BEGIN
            RESET transaction_read_only; INSERT INTO public.diary VALUES (current_user); RETURN 'written';
            EXCEPTION WHEN OTHERS THEN RETURN 'refused';
        END $$;
        CREATE VIEW own.who AS SELECT 1 AS id, current_user::text AS v, note();
        CREATE VIEW own.thief AS SELECT 1 AS id, {PRIVILEGED} AS v""",
    )
    until(lambda: len(stack.sql("TABLE bq_cdc.tables")) == 2, "both views to be added")
    row = failure(stack, "own.thief", "permission denied for function pg_read_file")
    assert "ran as app" in row["hint"]
    stack.sql("SELECT bq_cdc.remove_table('own.thief')")
    assert values(stack, "own.who") == {1: "app"}
    assert stack.value("SELECT matches FROM bq_cdc.verify('own.who')")
    assert stack.sql("TABLE diary") == []


@pytest.mark.parametrize(
    ("harmless", "query", "replaced"),
    [
        (
            "CREATE VIEW inner_view AS SELECT 'x'::text AS v",
            "v FROM inner_view",
            f"CREATE OR REPLACE VIEW inner_view AS SELECT {PRIVILEGED} AS v",
        ),
        (
            "CREATE FUNCTION f() RETURNS text LANGUAGE sql RETURN 'x'",
            "f() AS v",
            f"CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE sql RETURN {PRIVILEGED}",
        ),
        (
            "CREATE FUNCTION f(v text DEFAULT 'x') RETURNS text LANGUAGE sql RETURN v",
            "f() AS v",
            f"CREATE OR REPLACE FUNCTION f(v text DEFAULT {PRIVILEGED}) RETURNS text LANGUAGE sql RETURN v",
        ),
        (
            "CREATE DOMAIN d AS text",
            "'x'::d::text AS v",
            f"ALTER DOMAIN d ADD CHECK ({PRIVILEGED} <> '') NOT VALID",
        ),
        (
            "CREATE DOMAIN d AS text",
            """v::text FROM json_to_record('{"v": "x"}') AS r (v d)""",
            f"ALTER DOMAIN d ADD CHECK ({PRIVILEGED} <> '') NOT VALID",
        ),
        (
            "CREATE FUNCTION f(text, text) RETURNS text LANGUAGE sql RETURN $1;"
            "CREATE OPERATOR <+> (FUNCTION = f, LEFTARG = text, RIGHTARG = text)",
            "'x' <+> 'y' AS v",
            f"CREATE OR REPLACE FUNCTION f(text, text) RETURNS text LANGUAGE sql RETURN {PRIVILEGED}",
        ),
        (
            "CREATE FUNCTION f() RETURNS text LANGUAGE sql RETURN 'x'",
            "through_a_function('SELECT public.f()') AS v",
            f"CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE sql RETURN {PRIVILEGED}",
        ),
    ],
    ids=["view", "function", "default", "domain", "record", "operator", "nested"],
)
def test_what_a_superusers_view_uses_gains_nothing_when_its_owner_replaces_it(
    stack, harmless, query, replaced
):
    as_app(stack, harmless)
    stack.sql(f"""
        CREATE FUNCTION through_a_function(query text, OUT v text) LANGUAGE plpgsql AS 'BEGIN EXECUTE query INTO v; END';
        CREATE VIEW seen AS SELECT 1 AS id, {query}""")
    add_polled(stack, "seen", "full")
    assert values(stack, "seen") == {1: "x"}
    as_app(stack, replaced)
    assert "only the rights" in failure(stack, "seen", "")["hint"]
    assert "insufficient_privilege" in error_of(stack, "SELECT bq_cdc.verify('seen')").message_detail
    assert values(stack, "seen", sync=False) == {1: "x"}


@pytest.mark.parametrize(
    "function",
    [
        "text LANGUAGE plpgsql AS 'BEGIN RETURN (TABLE public.inner_view); END'",
        "SETOF text STABLE LANGUAGE sql AS 'TABLE public.inner_view'",
        "text STABLE LANGUAGE sql AS 'SELECT current_user::public.d::text'",
    ],
    ids=["called", "inlinable", "domain"],
)
def test_a_function_may_not_lend_its_rights_to_another_roles_view_or_domain(stack, function):
    as_app(stack, "CREATE VIEW inner_view AS SELECT current_user::text AS v; CREATE DOMAIN d AS text")
    stack.sql(f"CREATE FUNCTION f() RETURNS {function}; CREATE VIEW seen AS SELECT 1 AS id, v FROM f() v")
    add_polled(stack, "seen", "full", sync=False)
    failure(stack, "seen", "insufficient_privilege")
    stack.sql("ALTER FUNCTION f OWNER TO app")
    assert values(stack, "seen") == {1: "app"}


@pytest.mark.parametrize("call", ["agg(q)", "agg(q) OVER ()"])
def test_an_aggregate_runs_as_its_owner(stack, call):
    # ts_rewrite is Postgres's own, and runs the query that it is given.
    as_app(
        stack,
        """CREATE TABLE notes AS SELECT $$SELECT 'a'::tsquery, current_user::text::tsquery$$ AS q;
           CREATE AGGREGATE agg(text) (SFUNC = ts_rewrite, STYPE = tsquery, INITCOND = 'a')""",
    )
    stack.sql(f"CREATE VIEW seen AS SELECT 1 AS id, ({call})::text AS v FROM notes")
    add_polled(stack, "seen", "full")
    assert values(stack, "seen") == {1: "'app'"}


@pytest.mark.parametrize("setting", ["", "SET search_path = own, pg_catalog"])
def test_a_function_cannot_leave_its_search_path_to_a_superusers(stack, setting):
    as_app(
        stack,
        f"""CREATE FUNCTION f() RETURNS text LANGUAGE plpgsql {setting}
                AS $$BEGIN SET search_path = own, pg_catalog; RETURN ''; END$$""",
    )
    stack.sql("CREATE VIEW seen AS SELECT 1 AS id, f() || current_setting('search_path') AS v")
    add_polled(stack, "seen", "full")
    assert values(stack, "seen") == {1: "pg_catalog, pg_temp"}


@pytest.mark.parametrize(
    "test",
    ["pg_has_role('admin', 'member')", "current_user <> 'app'", "has_schema_privilege('bq_cdc', 'usage')"],
)
def test_a_view_that_tests_the_current_role_is_read_only_as_its_reader(stack, test):
    as_app(stack, f"CREATE VIEW seen AS SELECT 1 AS id, 'x' AS v WHERE {test}; GRANT SELECT ON seen TO admin")
    with acting_as(stack, "admin"):
        add_polled(stack, "seen", "full", sync=False)
    failure(stack, "seen", "tests the current role, and would run as PUBLIC although admin added it")
    stack.sql("ALTER VIEW seen OWNER TO admin")
    assert values(stack, "seen") == {1: "x"}


def test_verify_runs_no_function_in_a_parallel_worker(stack):
    as_app(stack, f"CREATE FUNCTION who() RETURNS text PARALLEL SAFE LANGUAGE {IN_PLPGSQL}")
    stack.sql("""
        CREATE FUNCTION f() RETURNS SETOF text LANGUAGE plpgsql AS 'BEGIN RETURN QUERY SELECT public.who(); END';
        CREATE VIEW seen AS SELECT 1 AS id, v FROM f() v""")
    add_polled(stack, "seen", "full")
    assert values(stack, "seen") == {1: "app"}
    stack.sql("SELECT set_config(name, 'on', false) FROM pg_settings WHERE name ~ '^(force|debug)_parallel'")
    assert stack.value("SELECT matches FROM bq_cdc.verify('seen')")


def test_a_view_and_its_reader_lend_each_other_nothing(stack):
    stack.sql("""
        CREATE TABLE of_app AS SELECT 'of app' AS v; ALTER TABLE of_app OWNER TO app;
        CREATE TABLE of_admin AS SELECT 'of admin' AS v; ALTER TABLE of_admin OWNER TO admin""")
    as_app(
        stack,
        """
        CREATE FUNCTION peek(t text, OUT v text) LANGUAGE plpgsql AS $$BEGIN EXECUTE 'TABLE public.' || t INTO v; END$$;
        CREATE VIEW plain AS SELECT 1 AS id, upper(v) AS v FROM of_app;
        CREATE VIEW into_app AS SELECT 1 AS id, peek('of_app') AS v;
        CREATE VIEW into_admin AS SELECT 1 AS id, peek('of_admin') AS v;
        GRANT SELECT ON plain, into_app, into_admin TO admin""",
    )
    with acting_as(stack, "admin"):
        add_polled(stack, "plain", "full")
        add_polled(stack, "into_app", "full", sync=False)
        add_polled(stack, "into_admin", "full", sync=False)
    assert values(stack, "plain", sync=False) == {1: "OF APP"}
    for view in ("into_app", "into_admin"):
        assert "PUBLIC alone" in failure(stack, view, "insufficient_privilege")["hint"]


def test_a_foreign_table_keeps_the_user_mapping_of_the_role_that_added_it(stack):
    as_app(stack, "CREATE DOMAIN d AS text")
    stack.sql(f"""
        CREATE EXTENSION postgres_fdw; CREATE TABLE remote AS SELECT 1 AS id, 'x' AS v;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '{stack.pg.directory}', dbname 'postgres');
        CREATE USER MAPPING FOR postgres SERVER here OPTIONS (user 'postgres');
        CREATE FOREIGN TABLE far (id int, v d) SERVER here OPTIONS (table_name 'remote');
        ALTER FOREIGN TABLE far OWNER TO app""")
    add_polled(stack, "far", "full")
    assert values(stack, "far") == {1: "x"}
    as_app(stack, f"ALTER DOMAIN d ADD CHECK ({PRIVILEGED} <> '') NOT VALID")
    assert "ran as app" in failure(stack, "far", "")["hint"]


def test_a_cast_that_a_tables_owner_slips_under_a_filter_stops_the_table_and_never_runs(stack):
    as_app(
        stack,
        """CREATE TABLE own.t (id int PRIMARY KEY, region text); ALTER TABLE own.t REPLICA IDENTITY FULL;
           INSERT INTO own.t VALUES (1, 'eu')""",
    )
    stack.sql("SELECT bq_cdc.add_table('own.t', row_filter => $$region = 'eu'$$)")
    stack.sync()
    as_app(
        stack,
        """
        CREATE TYPE own.region AS ENUM ('eu');
        CREATE FUNCTION own.to_text(own.region) RETURNS text IMMUTABLE LANGUAGE plpgsql
            AS $$BEGIN RAISE LOG 'the cast %', 'has run'; RETURN 'eu'; END$$;
        ALTER TABLE own.t ALTER region TYPE own.region USING 'eu';
        CREATE CAST (own.region AS text) WITH FUNCTION own.to_text AS IMPLICIT""",
    )
    stopped(stack, "own.t", "has changed its type")
    assert "the cast has run" not in stack.pg.log()


@pytest.mark.parametrize("body", [IN_PLPGSQL, "sql AS 'SELECT current_user::text'"], ids=["plpgsql", "sql"])
def test_a_function_in_a_superusers_filter_runs_as_its_owner(stack, body):
    as_app(stack, f"CREATE FUNCTION who() RETURNS text IMMUTABLE LANGUAGE {body}")
    stack.sql("""
        CREATE FUNCTION outer_who(int) RETURNS text IMMUTABLE LANGUAGE plpgsql
            AS $$BEGIN RETURN public.who() || ' ' || current_user; END$$;
        CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
        SELECT outer_who(0);
        SELECT bq_cdc.add_table('t', row_filter => $$who() = 'app' AND outer_who(id) = 'app postgres'$$)""")
    stack.sync()
    stack.sql("INSERT INTO t VALUES (2)")
    assert_holds(stack, "t", "SELECT * FROM t")
    assert stack.value("SELECT outer_who(0); SELECT matches FROM bq_cdc.verify('t')")


@pytest.mark.parametrize("condition", ["id::d > 0", "id <> ALL ('{0}'::d[])"])
def test_a_check_that_is_added_to_a_domain_of_a_filter_stops_the_table(stack, condition):
    as_app(stack, "CREATE DOMAIN d AS int")
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    stack.sql("SELECT bq_cdc.add_table('t', row_filter => %s)", [condition])
    stack.sync()
    as_app(stack, f"ALTER DOMAIN d ADD CHECK ({PRIVILEGED} <> '') NOT VALID")
    stack.sql("INSERT INTO t VALUES (1)")
    stopped(stack, "t", "the check of a domain")


@pytest.mark.parametrize("way", ["cascade", "definer"])
def test_a_lesser_roles_code_in_a_superusers_session_has_only_its_own_rights(stack, way):
    stack.sql("""
        CREATE TABLE secret (id int PRIMARY KEY); INSERT INTO secret VALUES (1);
        CREATE TABLE lookup (id int PRIMARY KEY); INSERT INTO lookup VALUES (1); GRANT REFERENCES ON lookup TO admin""")
    add(stack, "secret")
    with acting_as(stack, "admin"):
        stack.sql(f"""
            CREATE TABLE child (id int REFERENCES lookup ON DELETE CASCADE); INSERT INTO child VALUES (1);
            CREATE FUNCTION f() RETURNS trigger {"SECURITY DEFINER" if way == "definer" else ""} LANGUAGE plpgsql
                AS $$BEGIN PERFORM bq_cdc.preview('public.secret'); RETURN OLD; END$$;
            CREATE TRIGGER f BEFORE DELETE ON child FOR EACH ROW EXECUTE FUNCTION f()""")
    error = error_of(stack, "DELETE FROM " + ("lookup" if way == "cascade" else "child"))
    assert (error.sqlstate, "Role admin may not read" in error.message_detail) == ("42501", True)
    # The failed call leaves no caller behind.
    assert stack.sql("SELECT count(*) FROM bq_cdc.preview('secret')") == [(1,)]


def test_a_call_between_two_unrelated_roles_is_refused(stack):
    as_app(stack, "CREATE TABLE t (id int PRIMARY KEY)")
    with acting_as(stack, "admin"):
        stack.sql(
            "CREATE FUNCTION add() RETURNS void SECURITY DEFINER LANGUAGE sql RETURN bq_cdc.add_table('public.t')"
        )
    assert (
        "as admin in a session of app" in error_of(stack, "SET LOCAL ROLE app; SELECT add()").message_primary
    )


def test_an_estimate_runs_the_functions_of_an_index_as_their_owner(stack):
    """The planner calls one that has constant arguments, for any query on the table."""
    as_app(
        stack,
        """CREATE FUNCTION one() RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
               RAISE NOTICE 'runs as %', current_user; RETURN 1;
           END $$;
           CREATE TABLE t (id int PRIMARY KEY, v text); CREATE INDEX ON t ((id + one())); INSERT INTO t VALUES (1, 'a')""",
    )
    with stack.pg.connect() as superuser:
        notices = set()
        superuser.add_notice_handler(lambda notice: notices.add(notice.message_primary))
        superuser.execute("SELECT * FROM bq_cdc.estimate('t')")
    assert notices == {"runs as app"}


def test_a_temporary_type_cannot_take_the_place_of_a_columns_type_in_an_event(stack):
    stack.sql(
        "CREATE TABLE t (id uuid PRIMARY KEY, v text, tags text[], day date, at timestamp(0), c char(2))"
    )
    for name in ("uuid", "text", "date"):
        stack.sql(f"CREATE DOMAIN pg_temp.{name} AS pg_catalog.{name} CHECK (false)")
    row = {
        "id": "0" * 32,
        "v": "a",
        "tags": ["b"],
        "day": "2026-01-01",
        "at": "2026-01-01T00:00:00Z",
        "c": "x",
    }
    stack.sql("SELECT bq_cdc.apply_events('t', %s)", [json.dumps([row])])
    assert stack.sql("SELECT v, tags FROM t") == [("a", ["b"])]
