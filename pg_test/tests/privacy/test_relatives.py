"""What a table hides stays hidden in its successors, partitions, children, backups and views."""

import pytest
from support import assert_in_step, changes, events, wait_for_state
from support.choosing import assert_no_secret, hidden, in_bigquery, paste, refusal, stopped

from harness.relay import overheard
from harness.stack import MODES
from harness.wait import until

COLUMNS = "(id int PRIMARY KEY, email text, ssn text, note text)"
ROWS = "VALUES (1, 'SECRET-a', 'SECRET-b', 'plain'), (13, '', '', 'SECRET-c')"
OPTIONS = """mask => '{"email": "sha256"}', exclude_columns => '{ssn}', row_filter => 'id <> 13'"""
HIDDEN = {"email": "sha256", "ssn": "exclude"}
REBUILD = """CREATE TABLE t_new (LIKE t INCLUDING ALL); INSERT INTO t_new TABLE t; DROP TABLE t;
             ALTER TABLE t_new RENAME TO t"""


def create(stack, mode="current_state"):
    stack.sql(
        f"CREATE TABLE t {COLUMNS}; INSERT INTO t {ROWS}; SELECT bq_cdc.add_table('t', '{mode}', {OPTIONS})"
    )
    stack.sync()


def partitioned(stack):
    stack.sql(f"""CREATE TABLE t {COLUMNS} PARTITION BY RANGE (id);
                  CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (100); INSERT INTO t {ROWS}""")


def hint_of(stack, table):
    return wait_for_state(stack, table, "error")["hint"]


def test_a_detached_partition_inherits_the_options(stack):
    partitioned(stack)
    stack.sql(f"SELECT bq_cdc.add_table('t', {OPTIONS}, keep_detached => true); CREATE SCHEMA old")
    stack.sql("SELECT bq_cdc.add_schema('public', exclude => 't'), bq_cdc.add_schema('old')")
    stack.sync()
    stack.sql("ALTER TABLE t DETACH PARTITION t_1 CONCURRENTLY")
    # No worker ever sees this one as a partition.
    stack.sql("""CREATE TABLE t_2 PARTITION OF t DEFAULT; INSERT INTO t_2 TABLE t_1; ALTER TABLE t DETACH PARTITION t_2;
                 ALTER TABLE t_2 SET SCHEMA old; ALTER TABLE old.t_2 RENAME ssn TO tax""")
    assert hidden(stack) == {"t": HIDDEN, "t_1": HIDDEN, "old.t_2": {"email": "sha256", "tax": "exclude"}}
    assert_no_secret(stack)
    assert len(events(stack, "hidden")) == 2


def test_a_partition_or_a_parent_that_is_added_by_name_inherits_the_options(stack):
    partitioned(stack)
    stack.sql(f"SELECT bq_cdc.add_table('t', {OPTIONS}), bq_cdc.add_table('t_1')")
    stack.sql(
        f"CREATE TABLE top {COLUMNS} PARTITION BY RANGE (id); ALTER TABLE top ATTACH PARTITION t DEFAULT"
    )
    stack.sql("SELECT bq_cdc.add_table('top', 'append_only')")
    assert hidden(stack) == dict.fromkeys(["t", "t_1", "top"], HIDDEN)
    assert_no_secret(stack)


@pytest.mark.parametrize("mode", MODES)
def test_a_table_stops_when_one_that_hides_more_becomes_its_partition(stack, mode):
    create(stack)
    stack.sql(f"CREATE TABLE top {COLUMNS} PARTITION BY RANGE (id); SELECT bq_cdc.add_table('top', '{mode}')")
    stack.sync()
    stack.sql("ALTER TABLE top ATTACH PARTITION t DEFAULT; UPDATE top SET email = 'SECRET-d'")
    hint = stopped(stack, "top", "became its partition")["hint"]
    paste(stack, hint.replace("');", "', old_rows => 'keep');"))
    assert hidden(stack)["top"] == HIDDEN
    assert_no_secret(stack)


def test_the_default_of_a_new_partition_s_hidden_column_is_not_sent_either(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); ALTER TABLE t ADD ssn text DEFAULT 'SECRET-a';
                 SELECT bq_cdc.add_table('t', exclude_columns => '{ssn}');
                 CREATE TABLE top (id int PRIMARY KEY, ssn text) PARTITION BY RANGE (id); SELECT bq_cdc.add_table('top')""")
    stack.sync()
    with overheard(stack) as heard:
        stack.sql("ALTER TABLE top ATTACH PARTITION t DEFAULT")
        stopped(stack, "top", "became its partition")
    assert heard and b"SECRET" not in b"".join(heard)


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_archive_hides_what_the_former_parent_of_its_partition_hides(stack, when):
    partitioned(stack)
    stack.sql(
        f"CREATE TABLE archive {COLUMNS} PARTITION BY RANGE (id); SELECT bq_cdc.add_table('t', {OPTIONS})"
    )
    add = "SELECT bq_cdc.add_table('archive', row_filter => 'id > 0')" if when == "before" else "SELECT"
    stack.sql(add)
    stack.sync()
    stack.sql("ALTER TABLE t DETACH PARTITION t_1; ALTER TABLE archive ATTACH PARTITION t_1 DEFAULT")
    if when == "before":
        paste(stack, stopped(stack, "archive", "became its partition")["hint"])
    else:
        stack.sql("SELECT bq_cdc.add_table('archive')")
    assert hidden(stack)["archive"] == HIDDEN
    assert_no_secret(stack)
    stack.sql("SELECT bq_cdc.alter_table('archive', reset => '{row_filter, mask}')")
    assert hidden(stack)["archive"] == {"ssn": "exclude"}


def test_a_partition_that_comes_back_stops_nothing(stack):
    partitioned(stack)
    stack.sql(
        f"SELECT bq_cdc.add_table('t', {OPTIONS}), bq_cdc.add_schema('public'); ALTER TABLE t DETACH PARTITION t_1"
    )
    stack.sync()
    stack.sql("ALTER TABLE t ATTACH PARTITION t_1 DEFAULT; UPDATE t SET id = 2 WHERE id = 1")
    until(lambda: list(hidden(stack)) == ["t"], "the partition to be left to its root")
    assert_no_secret(stack)


def test_a_rule_hides_the_same_names_in_a_child_a_backup_and_a_view(stack):
    stack.sql(f"CREATE TABLE t {COLUMNS}; INSERT INTO t VALUES (1, 'SECRET-a', 'SECRET-b', 'plain')")
    stack.sql("""SELECT bq_cdc.add_table('t', mask => '{"email": "sha256"}', exclude_columns => '{ssn}')""")
    stack.sql(r"SELECT bq_cdc.add_schema('public'), bq_cdc.add_schema('public', 'v\_%', capture => 'full')")
    stack.sql("""
        CREATE TABLE backup (LIKE t INCLUDING ALL); INSERT INTO backup TABLE t; ALTER TABLE backup RENAME ssn TO "SSN";
        CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t); INSERT INTO child VALUES (2, 'SECRET-c', 'SECRET-d');
        CREATE VIEW v_all AS TABLE t; CREATE VIEW v_count AS SELECT count(note) FROM t;
        CREATE VIEW v_alias AS SELECT ssn AS tax FROM v_all; CREATE VIEW v_row AS SELECT id, to_json(t) FROM t;
        CREATE VIEW v_mixed AS SELECT id, note || ssn AS note FROM t""")
    assert hidden(stack) == {
        **dict.fromkeys(["t", "child", "v_all"], HIDDEN),
        "backup": {"email": "sha256", "SSN": "exclude"},
        "v_count": {},
    }
    refused = dict(stack.sql("SELECT table_name, reason FROM bq_cdc.refused_tables"))
    assert list(refused) == ["v_alias", "v_mixed", "v_row"] and "under another name" in refused["v_row"]
    assert_no_secret(stack)
    assert len(events(stack, "hidden")) == 3


def test_a_view_of_a_backup_that_is_not_added_hides_what_the_backups_schema_does(stack):
    create(stack)
    stack.sql("""CREATE TABLE backup AS SELECT * FROM t WHERE id <> 13;
                 CREATE SCHEMA reports; CREATE VIEW reports.v AS TABLE backup""")
    stack.sql("SELECT bq_cdc.add_schema('reports', capture => 'full')")
    assert hidden(stack)["reports.v"] == HIDDEN
    assert_no_secret(stack)


def test_a_rule_refuses_a_view_of_a_filtered_or_an_excluded_table(stack):
    create(stack)
    stack.sql(
        "CREATE TABLE secrets (id int); CREATE VIEW a AS SELECT note FROM t; CREATE VIEW b AS TABLE secrets"
    )
    reasons = dict(
        stack.sql(
            "SELECT table_name, reason FROM bq_cdc.add_schema('public', exclude => 'secrets', capture => 'full')"
        )
    )
    assert "has a row filter" in reasons["public.a"] and "is excluded" in reasons["public.b"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["unasked", "rule", "alter_table", "add_table", "remove_table"])
def test_a_rebuilt_table_takes_the_place_and_the_options_of_the_dropped_one(stack, way, mode):
    create(stack, mode)
    if way == "rule":
        stack.sql("SELECT bq_cdc.add_schema('public')")
    stack.sql("ALTER TABLE t RENAME ssn TO tax")
    stack.sql(f"INSERT INTO t VALUES (2); {REBUILD}")
    if way == "alter_table":
        stack.sql("SELECT bq_cdc.alter_table('t')")
    elif way == "add_table":
        stack.sql(f"SELECT bq_cdc.add_table('t', '{mode}', {OPTIONS.replace('ssn', 'tax')})")
    elif way == "remove_table":
        stack.sql(f"SELECT bq_cdc.remove_table('t'); SELECT bq_cdc.add_table('t', '{mode}')")
    assert hidden(stack) == {"t": {"email": "sha256", "tax": "exclude"}}
    assert stack.sql("SELECT write_mode, bq_name, state FROM bq_cdc.tables") == [(mode, "t", "streaming")]
    assert stack.value("SELECT matches FROM bq_cdc.verify('t')")
    assert_no_secret(stack)


def test_a_successor_waits_for_the_last_changes_of_a_history(stack):
    create(stack, "append_only")
    stack.sidecar.stop()
    stack.sql(f"INSERT INTO t VALUES (2); DELETE FROM t; {REBUILD}; SELECT bq_cdc.add_table('t')")
    stack.sidecar.start()
    stack.sync()
    assert changes(stack.history("t"), "id")[:4] == [
        ("INSERT", 1),
        ("INSERT", 2),
        ("DELETE", 1),
        ("DELETE", 2),
    ]


def test_a_rebuild_that_renames_a_hidden_column_leaves_out_every_new_one(stack):
    create(stack)
    stack.sql("SELECT bq_cdc.add_schema('public')")
    stack.sql(f"""CREATE TABLE t_new (id int PRIMARY KEY, email text, tax text, note text); INSERT INTO t_new {ROWS};
                  DROP TABLE t; ALTER TABLE t_new RENAME TO t""")
    assert hidden(stack) == {"t": {"email": "sha256", "tax": "exclude"}}
    assert_no_secret(stack)


def test_a_table_that_is_swapped_in_inherits_the_options_also_if_a_rule_had_added_it(stack):
    create(stack)
    stack.sql("SELECT bq_cdc.add_schema('public'); CREATE TABLE t_new (LIKE t INCLUDING ALL)")
    stack.sync()
    stack.sql("ALTER TABLE t RENAME TO t_old; ALTER TABLE t_new RENAME TO t")
    assert hidden(stack) == {"t": HIDDEN, "t_old": HIDDEN}
    stack.sql(f"INSERT INTO t {ROWS}")
    assert stack.value("SELECT row_filter FROM bq_cdc.options WHERE table_name = 't'") == "id <> 13"
    assert_no_secret(stack)


SWAP = f"""CREATE TABLE t_new {COLUMNS}; INSERT INTO t_new {ROWS};
           ALTER TABLE t RENAME TO t_old; ALTER TABLE t_new RENAME TO t"""


def test_a_table_that_was_swapped_in_passes_the_options_on_before_it_is_added(stack):
    create(stack)
    stack.sql(f"{SWAP}; CREATE TABLE top {COLUMNS} PARTITION BY RANGE (id); SELECT bq_cdc.add_table('top')")
    stack.sql("ALTER TABLE top ATTACH PARTITION t DEFAULT")
    stopped(stack, "top", "became its partition")
    assert "SECRET" not in in_bigquery(stack)


def test_a_table_inherits_from_the_one_whose_name_it_took_also_if_that_has_moved_since(stack):
    create(stack)
    stack.sql(f"{SWAP}; SELECT bq_cdc.add_table('t_old', bq_name => 'moved')")
    stack.sql(
        "CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t); SELECT bq_cdc.add_table('child', 'append_only')"
    )
    assert hidden(stack)["child"] == HIDDEN


def test_an_exclusion_passes_through_a_name_that_a_table_had_for_a_moment(stack):
    stack.sql(f"CREATE TABLE x {COLUMNS}; SELECT bq_cdc.add_schema('public', exclude => 'x')")
    stack.sql("ALTER TABLE x RENAME TO t")
    stack.sql(f"{SWAP}; ALTER TABLE t RENAME TO u")
    assert hidden(stack) == {}


def test_a_table_is_not_excluded_for_the_name_that_its_predecessor_got(stack):
    stack.sql(f"CREATE TABLE t {COLUMNS}; SELECT bq_cdc.add_schema('public', exclude => '%_old')")
    stack.sql(f"SELECT bq_cdc.remove_table('t'); {SWAP}")
    assert hidden(stack) == {"t": {}}


def test_a_former_child_inherits_also_after_its_parent_was_rebuilt(stack):
    create(stack)
    stack.sql("CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t); ALTER TABLE child NO INHERIT t")
    stack.sql(f"DROP TABLE t; CREATE TABLE t {COLUMNS}; SELECT bq_cdc.add_table('t')")
    stack.sql("SELECT bq_cdc.add_table('child')")
    assert hidden(stack) == {"t": HIDDEN, "child": HIDDEN}


def test_a_backup_is_compared_with_the_schema_that_it_was_moved_from(stack):
    create(stack)
    stack.sql("""CREATE TABLE backup (LIKE t INCLUDING ALL); CREATE SCHEMA old; ALTER TABLE backup SET SCHEMA old;
                 SELECT bq_cdc.add_schema('old')""")
    assert hidden(stack)["old.backup"] == HIDDEN


def test_a_former_grandchild_inherits_also_after_its_parent_was_dropped(stack):
    create(stack)
    stack.sql("""CREATE TABLE child () INHERITS (t); CREATE TABLE last (PRIMARY KEY (id)) INHERITS (child);
                 ALTER TABLE last NO INHERIT child; DROP TABLE child; SELECT bq_cdc.add_table('last')""")
    assert hidden(stack)["last"] == HIDDEN


def test_an_archive_hides_what_its_partition_has_generated_from_a_hidden_column(stack):
    partitioned(stack)
    stack.sql(f"""SELECT bq_cdc.add_table('t', {OPTIONS}); ALTER TABLE t DETACH PARTITION t_1;
                  ALTER TABLE t_1 ADD short text GENERATED ALWAYS AS (lower(ssn)) STORED;
                  ALTER TABLE t_1 ALTER short DROP EXPRESSION;
                  CREATE TABLE archive (LIKE t_1 INCLUDING INDEXES) PARTITION BY RANGE (id);
                  SELECT bq_cdc.add_table('archive')""")
    stack.sql("ALTER TABLE archive ATTACH PARTITION t_1 DEFAULT")
    stack.sql("SELECT bq_cdc.alter_table('archive', old_rows => 'delete')")
    assert hidden(stack)["archive"] == HIDDEN | {"short": "exclude"}


def test_a_new_table_does_not_send_the_waiting_changes_of_a_partition_that_has_left(stack):
    create(stack)
    with overheard(stack) as heard:
        stack.sync()
        stack.sidecar.kill()
        stack.sql(f"CREATE TABLE top {COLUMNS} PARTITION BY RANGE (id)")
        stack.sql("ALTER TABLE top ATTACH PARTITION t DEFAULT; UPDATE top SET ssn = 'SECRET-d'")
        stack.sql("ALTER TABLE top DETACH PARTITION t; SELECT bq_cdc.add_table('top')")
        stack.sidecar.start()
        stack.sync()
    assert heard and b"SECRET" not in b"".join(heard)


def test_a_dropped_table_is_removed_by_its_name(stack):
    create(stack)
    stack.sql("DROP TABLE t")
    assert hint_of(stack, "t").endswith("SELECT bq_cdc.remove_table('public.t');")
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    until(lambda: not stack.bq.tables(), "its data to be deleted")
    assert refusal(stack, "SELECT bq_cdc.remove_table('t')")[0] == "42P01"


SECRETS = "CREATE TABLE secrets (id int PRIMARY KEY, token text); INSERT INTO secrets VALUES (1, 'SECRET')"


@pytest.fixture
def secrets(stack):
    stack.sql(
        f"{SECRETS}; CREATE TABLE other AS SELECT 'plain'::text AS id; ALTER TABLE other ADD PRIMARY KEY (id)"
    )
    return stack


@pytest.mark.parametrize(
    "then",
    [
        "SELECT bq_cdc.add_schema('public')",
        "SELECT bq_cdc.add_schema('public', 'secret%', write_mode => 'append_only')",
        "ALTER TABLE secrets RENAME TO secrets_old",
        "SELECT bq_cdc.remove_schema('public'); SELECT bq_cdc.add_schema('public')",
        f"SELECT bq_cdc.add_schema('public'); DROP TABLE secrets; {SECRETS}",
        f"DROP TABLE secrets; {SECRETS}; ALTER TABLE secrets RENAME TO renamed",
        "CREATE TABLE child (PRIMARY KEY (id)) INHERITS (secrets); INSERT INTO child TABLE secrets",
        "CREATE SCHEMA b; SELECT bq_cdc.add_schema('b'); ALTER TABLE secrets SET SCHEMA b",
        """CREATE TABLE log (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE log_1 PARTITION OF log DEFAULT;
           ALTER TABLE log DETACH PARTITION log_1; DROP TABLE secrets; ALTER TABLE log RENAME TO secrets; DROP TABLE secrets""",
    ],
    ids=[
        "repeated",
        "second_rule",
        "renamed",
        "new_rule",
        "rebuilt",
        "made_and_renamed",
        "child",
        "moved",
        "orphan",
    ],
)
def test_an_excluded_table_stays_out(secrets, then):
    secrets.sql("SELECT bq_cdc.add_schema('public', exclude => 'secrets')")
    secrets.sql(then)
    secrets.sql("CREATE TABLE later (id int PRIMARY KEY)")
    assert list(hidden(secrets)) == ["later", "other"]
    assert_no_secret(secrets)


@pytest.mark.parametrize(
    "then",
    [
        "ALTER TABLE a.secrets DETACH PARTITION a.part; DROP TABLE a.secrets",
        "ALTER TABLE a.secrets RENAME TO x; ALTER SCHEMA a RENAME TO b",
        "ALTER TABLE a.secrets SET SCHEMA public; DROP SCHEMA a CASCADE",
    ],
    ids=["parent_dropped", "schema_renamed", "schema_dropped"],
)
def test_an_exclusion_outlasts_the_parent_and_the_schema(stack, then):
    stack.sql("""
        CREATE SCHEMA a; CREATE TABLE a.secrets (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE a.part PARTITION OF a.secrets DEFAULT;
        SELECT bq_cdc.add_schema('a', exclude => 'secrets'), bq_cdc.add_schema('public')""")
    stack.sql(then)
    stack.sql("CREATE TABLE later (id int PRIMARY KEY)")
    assert list(hidden(stack)) == ["later"]


def test_a_name_finds_no_dropped_table_of_another_schema(stack):
    create(stack, "append_only")
    stack.sql(f"CREATE SCHEMA app; CREATE TABLE app.t {COLUMNS}; SELECT bq_cdc.add_table('app.t')")
    stack.sync()
    stack.sql("DROP TABLE public.t; SELECT bq_cdc.remove_table('app.t'); SET search_path = app")
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true); DROP TABLE t")
    assert refusal(stack, "SELECT bq_cdc.remove_table('t', drop_data => true)")[0] == "42P01"
    until(lambda: "app_t" not in stack.bq.tables(), "its data to be deleted")
    assert "t" in stack.bq.tables()


def test_a_rules_filter_keeps_its_author(stack):
    stack.sql(
        f"CREATE TABLE t {COLUMNS}; ALTER TABLE t REPLICA IDENTITY FULL; CREATE ROLE dba; SELECT bq_cdc.grant_admin('dba')"
    )
    stack.sql("SET LOCAL ROLE dba; SELECT bq_cdc.add_schema('public', row_filter => $$ssn < '5'$$)")
    assert "dba may not read" in stack.value(
        "SELECT reason FROM bq_cdc.add_schema('public', max_staleness => '1 min')"
    )


def test_excluding_a_table_stops_it_until_add_table_names_it(secrets):
    secrets.sql("SELECT bq_cdc.add_schema('public')")
    secrets.sync()
    exclude = "SELECT table_name, result FROM bq_cdc.add_schema('public', exclude => 'secrets')"
    assert secrets.sql(exclude) == [("public.other", "skipped"), ("public.secrets", "removed")]
    secrets.sql("INSERT INTO secrets VALUES (2, 'later')")
    assert list(hidden(secrets)) == ["other"] and "later" not in in_bigquery(secrets)
    secrets.sql("SELECT bq_cdc.add_table('secrets')")
    assert secrets.sql(exclude) == [("public.other", "skipped")]
    assert_in_step(secrets, "secrets")


def test_an_exclusion_in_another_spelling_excludes_or_is_refused(secrets):
    for typed in (
        "public.secrets",
        "SECRETS",
        '"secrets"',
        '"public"."Secrets"',
        "x,\r\n secrets\n",
        "Public.secret%",
    ):
        secrets.sql("BEGIN")
        assert secrets.sql("SELECT table_name FROM bq_cdc.add_schema('public', exclude => %s)", [typed]) == [
            ("public.other",)
        ]
        secrets.sql("ROLLBACK")
    for typed in (
        "secret*",
        "x secrets",
        "x; secrets",
        "shop.secrets",
        "'secrets'",
        "{secrets}",
        "^secrets$",
    ):
        assert refusal(secrets, "SELECT bq_cdc.add_schema('public', exclude => %s)", [typed])[0] == "22023"
    assert "Letter case" in refusal(secrets, "SELECT bq_cdc.add_schema('public', include => 'Other')")[1]


def test_a_rule_hides_and_filters_the_tables_that_it_has_and_those_to_come(stack):
    stack.sql(
        f"CREATE TABLE a {COLUMNS}; CREATE TABLE a_log {COLUMNS}; INSERT INTO a {ROWS}; INSERT INTO a_log {ROWS}"
    )
    rule = """SELECT bq_cdc.add_schema('public', modes => '{"%_log": "history"}', cluster_by => '{note, other}'"""
    stack.sql(rule + ")")
    stack.sync()
    hiding = """, hide => '{"e%": "sha256"}', exclude_columns => '{ssn}', row_filter => 'id <> 13'"""
    assert "old_rows" in refusal(stack, rule + hiding + ")")[1]
    stack.sql(rule + hiding + ", old_rows => 'delete')")
    # Neither a repeated call nor a closer rule undoes it.
    stack.sql(rule + "), bq_cdc.add_schema('public', 'b%')")
    stack.sql(f"CREATE TABLE b {COLUMNS}; INSERT INTO b {ROWS}")
    stack.sql(f"CREATE TABLE named {COLUMNS}; INSERT INTO named {ROWS}; SELECT bq_cdc.add_table('named')")
    assert hidden(stack) == dict.fromkeys(["a", "a_log", "b", "named"], HIDDEN)
    assert stack.value("SELECT cluster_by FROM bq_cdc.options WHERE table_name = 'a'") == ["note"]
    assert_no_secret(stack)


@pytest.mark.parametrize("options", ["columns => '{id, note}'", "exclude_columns => '{email, ssn}'"])
@pytest.mark.parametrize(
    "then", ["SELECT bq_cdc.alter_table('t', bq_name => 'moved')", f"{REBUILD}; SELECT bq_cdc.add_table('t')"]
)
def test_a_backup_hides_the_names_that_hidden_columns_had_when_it_was_made(stack, options, then):
    stack.sql(f"CREATE TABLE t {COLUMNS}; SELECT bq_cdc.add_table('t', {options})")
    stack.sql("""CREATE TABLE backup (LIKE t INCLUDING ALL);
                 ALTER TABLE t RENAME ssn TO tax; ALTER TABLE t DROP email""")
    stack.sql(f"{then}; SELECT bq_cdc.add_schema('public')")
    assert hidden(stack)["backup"] == {"email": "exclude", "ssn": "exclude"}
