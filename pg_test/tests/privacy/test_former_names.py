"""Names that columns, tables and schemas have had: what they pass on, and what they do not."""

import json

import pytest
from support.choosing import assert_no_secret, hidden, in_bigquery, refusal

from canary.episode import UNSEEN_DROPS
from harness.relay import overheard
from harness.wait import until

TABLE = "CREATE TABLE t (id int PRIMARY KEY, email text, ssn text, note text)"
ROW = "INSERT INTO t VALUES (1, 'plain', 'SECRET', 'plain')"
REBUILD = """CREATE TABLE t_new (LIKE t INCLUDING INDEXES); INSERT INTO t_new TABLE t; DROP TABLE t;
             ALTER TABLE t_new RENAME TO t"""
# The new table is made first, and then a listed column of the old one takes the hidden one's name.
DISPLACE = """CREATE TABLE t_new (LIKE t INCLUDING INDEXES); INSERT INTO t_new TABLE t;
              ALTER TABLE t RENAME TO t_old; ALTER TABLE t_new RENAME TO t;
              ALTER TABLE t_old RENAME ssn TO former; ALTER TABLE t_old RENAME email TO ssn"""
LISTED = "columns => '{id, email}'"
EXCLUDED = "exclude_columns => '{ssn}'"


def create(stack, options):
    stack.sql(f"{TABLE}; {ROW}; SELECT bq_cdc.add_table('t', {options})")


def actions(stack, config=None):
    config = json.dumps(config or stack.value("SELECT bq_cdc.export_config()"))
    return {row[0] for row in stack.sql("SELECT action FROM bq_cdc.apply_config(%s)", [config])}


def test_an_heir_that_gives_a_hidden_column_a_listed_name_does_not_send_it(stack):
    create(stack, LISTED)
    stack.sql(f"{REBUILD}; ALTER TABLE t DROP email; ALTER TABLE t RENAME ssn TO email")
    stack.sql("SELECT bq_cdc.add_table('t')")
    assert hidden(stack)["t"] == {"email": "exclude", "note": "exclude"}
    assert "SECRET" not in in_bigquery(stack)


def test_an_heir_that_was_made_before_a_listed_column_took_a_hidden_name_does_not_send_that_name(stack):
    create(stack, LISTED)
    stack.sql(DISPLACE)
    stack.sql("SELECT bq_cdc.add_table('t', bq_name => 'heir')")
    assert hidden(stack)["t"]["ssn"] == "exclude"
    assert stack.mirror("t") and "SECRET" not in in_bigquery(stack)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t DROP note; ALTER TABLE t RENAME ssn TO note",
        "ALTER TABLE t DROP note; ALTER TABLE t ADD note text GENERATED ALWAYS AS (ssn || '') STORED",
        "ALTER TABLE t RENAME email TO e; ALTER TABLE t RENAME ssn TO email; ALTER TABLE t RENAME email TO ssn",
    ],
    ids=["renamed", "generated", "renamed and back"],
)
def test_an_heir_that_changes_a_column_with_such_a_name_does_not_send_it(stack, change):
    create(stack, "columns => '{id, email, note}'")
    stack.sql(f"{DISPLACE}; {change}")
    stack.sql("SELECT bq_cdc.add_table('t', bq_name => 'heir')")
    stack.sync()
    assert stack.mirror("t") and "SECRET" not in in_bigquery(stack)


@pytest.mark.parametrize("was_generated", [False, True])
def test_an_heir_sends_a_listed_column_that_it_generates_from_a_hidden_one_only_if_the_old_table_did(
    stack, was_generated
):
    generated = (
        "CREATE TABLE {} (id int PRIMARY KEY, ssn text, note text GENERATED ALWAYS AS (ssn || '') STORED)"
    )
    plain = "CREATE TABLE {} (id int PRIMARY KEY, ssn text, note text)"
    stack.sql((generated if was_generated else plain).format("t"))
    stack.sql("INSERT INTO t VALUES (1, 'SECRET'); SELECT bq_cdc.add_table('t', columns => '{id, note}')")
    stack.sql(f"""{generated.format("t_new")}; INSERT INTO t_new SELECT id, ssn FROM t;
                  DROP TABLE t; ALTER TABLE t_new RENAME TO t; SELECT bq_cdc.add_table('t')""")
    assert ("note" in hidden(stack)["t"]) != was_generated
    assert ("SECRET" in in_bigquery(stack)) == was_generated


def test_a_column_that_was_generated_between_two_rebuilds_is_left_out(stack):
    create(stack, EXCLUDED)
    stack.sql(f"{REBUILD}; ALTER TABLE t ADD short text GENERATED ALWAYS AS (left(ssn, 9)) STORED; {REBUILD}")
    stack.sql("SELECT bq_cdc.add_table('t')")
    assert hidden(stack)["t"] == {"ssn": "exclude", "short": "exclude"}


def test_an_inherited_filter_follows_a_column_that_the_heir_has_renamed(stack):
    stack.sql("""
        CREATE TABLE t (id int PRIMARY KEY, region text, note text) PARTITION BY RANGE (id);
        CREATE TABLE t_1 PARTITION OF t DEFAULT; ALTER TABLE t_1 REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1, 'us', 'plain'), (2, 'eu', 'SECRET');
        SELECT bq_cdc.add_table('t', row_filter => $$region <> 'eu'$$); ALTER TABLE t DETACH PARTITION t_1;
        ALTER TABLE t_1 RENAME region TO region_old; ALTER TABLE t_1 ADD region text DEFAULT 'unknown';
        SELECT bq_cdc.add_table('t_1')""")
    assert "region_old" in stack.value("SELECT row_filter FROM bq_cdc.options WHERE table_name LIKE '%t_1'")
    assert_no_secret(stack)


@pytest.mark.parametrize(
    "between, after",
    [
        ("SELECT bq_cdc.alter_table('t', max_staleness => '5 min')", "SELECT"),
        ("SELECT", f"{REBUILD}; SELECT bq_cdc.add_table('t')"),
    ],
)
def test_a_list_from_before_a_rename_reveals_nothing(stack, between, after):
    create(stack, LISTED)
    stack.sql(f"ALTER TABLE t RENAME email TO mail; {between}; ALTER TABLE t RENAME ssn TO email; {after}")
    assert "would reveal" in refusal(stack, f"SELECT bq_cdc.alter_table('t', {LISTED})")[1]


def test_a_table_that_is_swapped_in_hides_the_former_names_of_hidden_columns(stack):
    create(stack, EXCLUDED)
    stack.sql("""ALTER TABLE t RENAME ssn TO tax; CREATE TABLE t_new (LIKE t INCLUDING ALL);
                 ALTER TABLE t RENAME TO t_old; ALTER TABLE t_new RENAME TO t;
                 SELECT bq_cdc.add_table('t', bq_name => 't2'); ALTER TABLE t ADD ssn text""")
    assert hidden(stack)["t"] == {"tax": "exclude", "ssn": "exclude"}


def test_a_backup_is_compared_with_a_former_schema_that_has_been_renamed(stack):
    stack.sql(f"""CREATE SCHEMA a; CREATE SCHEMA old; {TABLE.replace(" t ", " a.t ")};
                  SELECT bq_cdc.add_table('a.t', {EXCLUDED}); CREATE TABLE a.backup (LIKE a.t INCLUDING ALL);
                  ALTER TABLE a.backup SET SCHEMA old; ALTER SCHEMA a RENAME TO b;
                  SELECT bq_cdc.alter_table('b.t', max_staleness => '5 min'); SELECT bq_cdc.add_schema('old')""")
    assert hidden(stack)["old.backup"] == {"ssn": "exclude"}


def test_a_backup_hides_a_column_that_a_pattern_hid_and_that_has_been_dropped(stack):
    create(stack, """hide => '{"%token%": "exclude"}'""")
    stack.sql("""ALTER TABLE t ADD api_token text; CREATE TABLE backup (LIKE t INCLUDING ALL);
                 ALTER TABLE t DROP api_token; SELECT bq_cdc.add_schema('public')""")
    assert hidden(stack)["backup"] == {"api_token": "exclude"}


def test_commits_from_before_a_table_was_added_do_not_leave_postgres(stack):
    create(stack, EXCLUDED)
    stack.sync()
    with overheard(stack) as heard:
        stack.sidecar.stop()
        stack.sql(
            "CREATE TABLE late (LIKE t INCLUDING ALL); INSERT INTO late TABLE t; ALTER TABLE late DROP ssn"
        )
        stack.sql("SELECT bq_cdc.add_schema('public')")
        stack.sidecar.start()
        stack.sync()
    assert b"plain" in b"".join(heard) and b"SECRET" not in b"".join(heard)


def test_a_scratch_name_passes_nothing_on(stack):
    stack.sql(
        f"{TABLE.replace(' t ', ' tmp ')}; ALTER TABLE tmp RENAME TO t; SELECT bq_cdc.add_table('t', {EXCLUDED})"
    )
    stack.sql("""CREATE TABLE tmp (id int PRIMARY KEY, total int); ALTER TABLE tmp RENAME TO orders;
                 SELECT bq_cdc.add_table('orders')""")
    assert hidden(stack)["orders"] == {}


def test_a_refusal_names_the_table_that_an_option_was_inherited_from(stack):
    create(stack, "row_filter => 'id <> 13'")
    stack.sql("ALTER TABLE t RENAME TO t_old; CREATE TABLE t (number int PRIMARY KEY)")
    _, refused = refusal(stack, "SELECT bq_cdc.add_table('t', bq_name => 't2')")
    assert "table public.t_old" in refused and "row_filter => 'true'" in refused


def test_a_partition_that_left_before_its_parent_was_added_passes_nothing_on(stack):
    create(stack, EXCLUDED)
    stack.sql("""CREATE TABLE top (LIKE t INCLUDING ALL) PARTITION BY RANGE (id);
                 ALTER TABLE top ATTACH PARTITION t DEFAULT; ALTER TABLE top DETACH PARTITION t;
                 SELECT bq_cdc.add_table('top')""")
    assert actions(stack) == {"unchanged"}


def test_remembered_names_change_no_option(stack):
    create(stack, EXCLUDED)
    stack.sql(f"ALTER TABLE t RENAME ssn TO tax; {REBUILD}; SELECT bq_cdc.add_table('t')")
    stack.sql("SELECT bq_cdc.add_table('t'), bq_cdc.add_table('t', exclude_columns => '{tax}')")
    assert actions(stack) == {"unchanged"}


def test_a_reveal_also_ends_the_hiding_of_the_columns_former_names(stack):
    create(stack, EXCLUDED)
    stack.sql(
        f"ALTER TABLE t RENAME ssn TO tax; {REBUILD}; SELECT bq_cdc.add_table('t', reveal => '{{tax}}')"
    )
    stack.sql("CREATE TABLE other (id int PRIMARY KEY, ssn text); SELECT bq_cdc.add_schema('public')")
    assert hidden(stack) == {"t": {}, "other": {}}


def test_the_heir_of_an_excluded_table_stays_out_after_a_restore(stack):
    stack.sql(
        f"{TABLE}; {ROW}; SELECT bq_cdc.add_schema('public', exclude => 't'), bq_cdc.remove_schema('public')"
    )
    stack.sql(f"{REBUILD}; ALTER TABLE t RENAME TO moved_on; SELECT bq_cdc.add_schema('public', 'v%')")
    until(lambda: not stack.sql(UNSEEN_DROPS), "the recorder to see the drop")
    stack.sql("CREATE DATABASE restored")
    stack.pg.run("psql", "--set=ON_ERROR_STOP=1", dbname="restored", input=stack.pg.run("pg_dump"))
    with stack.pg.connect("restored") as restored:
        assert restored.execute("SELECT result FROM bq_cdc.add_schema('public')").fetchall() == [("skipped",)]


@pytest.mark.parametrize(
    "call",
    [
        """add_table('t', mask => '{"ssn": "null"}')""",
        "add_table('t', exclude_columns => '{ssn}')",
        """add_schema('public', hide => '{"ssn": "exclude"}')""",
    ],
)
def test_an_inherited_list_does_not_send_what_is_generated_from_a_column_that_the_call_hides(stack, call):
    stack.sql(f"{TABLE}; SELECT bq_cdc.add_table('t', columns => '{{id, email, ssn, note}}')")
    stack.sync()
    # In one transaction, or the new table could go on under the old one's list before the call.
    stack.sql(f"""DROP TABLE t;
                 CREATE TABLE t (id int PRIMARY KEY, email text, ssn text,
                                 note text GENERATED ALWAYS AS (ssn || '') STORED);
                 INSERT INTO t VALUES (1, 'plain', 'SECRET'); SELECT bq_cdc.{call}""")
    assert_no_secret(stack)
    assert hidden(stack)["t"]["note"] == "exclude"
