"""Upgrades from the commit that `--from` names to this checkout."""

import re

import pytest
from support import add, add_pair, assert_pair_in_step, changes, error_of, events, every_option, polled, shown
from support.analytics import freshness, now, synced
from support.choosing import hidden, in_bigquery, paste, stopped
from support.compaction import assert_compacts
from support.faults import switch_to, unacknowledged, wait_for_error
from support.forgetting import erase, wait_until_erased
from support.forgetting import versions as values
from support.truth import assert_equal, query
from support.upgrading import (
    ORDERS,
    assert_schema_is_fresh,
    assert_upgrades,
    install,
    use_extension,
    use_sidecar,
)

from harness.administrator import Administrator
from harness.bigquery import literal
from harness.installation import Installation
from harness.stack import MODES
from harness.wait import until
from harness.workspace import CHECKOUT

# The first test builds the earlier commit.
pytestmark = pytest.mark.timeout(3600)
COPIES = "SELECT table_name, generation FROM bq_cdc.copies WHERE table_name <> 'replaced'"


@pytest.fixture
def stack(make_stack):
    return make_stack(extension=False, start_sidecar=False)


def install_first_release(stack, earlier):
    install(stack, earlier)
    if stack.value("SELECT extversion FROM pg_extension WHERE extname = 'bq_cdc'") != "0.1.0":
        pytest.skip("only the upgrade from 0.1.0 meets this")


def change_programs(stack):
    use_extension(stack, CHECKOUT)
    use_sidecar(stack, CHECKOUT)


@pytest.mark.parametrize("order", ORDERS)
def test_the_earlier_commit_upgrades_without_a_new_copy(earlier, stack, order):
    assert_upgrades(stack, earlier, CHECKOUT, order)


def test_every_option_and_the_changes_in_the_slot_survive_the_upgrade(earlier, stack):
    install(stack, earlier)
    every_option.create(stack)
    stack.sql(
        "SELECT bq_cdc.alter_table('filtered', row_filter => $$region = 'eu' AND app.is_kept(id + 0)$$)"
    )
    stack.sql("CREATE VIEW own_report AS SELECT * FROM bq_cdc.problems, bq_cdc.schemas")
    stack.sync()
    before = [
        stack.sql(query) for query in (every_option.CONFIGURATION, COPIES, "SELECT secret FROM bq_cdc.salt")
    ]
    stack.sql("SELECT bq_cdc.pause('paused')")
    with unacknowledged(stack):
        stack.sql("INSERT INTO compacted (id) VALUES (0)")
    stack.sidecar.kill()
    every_option.write(stack, 11)
    stack.sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO admin")

    change_programs(stack)
    if stack.value(
        "SELECT installed_version <> default_version FROM pg_available_extensions WHERE name = 'bq_cdc'"
    ):
        assert "ALTER EXTENSION bq_cdc UPDATE" in wait_for_error(stack, "SQL objects")["hint"]
        assert "ALTER EXTENSION" in error_of(stack, "SELECT bq_cdc.add_table('model')").message_hint
    every_option.write(stack, 21)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    assert stack.table("paused")["state"] == "paused"
    stack.sql("SELECT bq_cdc.resume('paused')")
    every_option.assert_in_step(stack)
    assert events(stack, "gap") == []
    assert [
        stack.sql(query) for query in (every_option.CONFIGURATION, COPIES, "SELECT secret FROM bq_cdc.salt")
    ] == before
    inserted = [id for change, id in changes(stack.history("compacted"), "id") if change == "INSERT"]
    assert (sorted(inserted[:10]), inserted[10:]) == ([*range(1, 11)], [0, *range(11, 31)])
    assert stack.value("SELECT inserts FROM bq_cdc.traffic WHERE table_name = 'compacted'") == 21
    assert stack.value("SELECT outcome FROM bq_cdc.compact('compacted')") == "compacted"
    every_option.assert_goes_on(stack, 31)
    assert events(stack, "gap") == []
    assert "GRANT USAGE ON SCHEMA bq_cdc TO admin" in stack.pg.run("pg_dump")
    assert_schema_is_fresh(stack, "SELECT bq_cdc.grant_admin('admin')")


def test_a_dump_of_the_earlier_commit_can_be_restored_and_resumed(earlier, stack, make_postgres):
    install(stack, earlier)
    every_option.create(stack)
    before = [stack.sql(query) for query in (every_option.CONFIGURATION, "SELECT secret FROM bq_cdc.salt")]
    dump = stack.pg.run("pg_dump")
    stack.pg.stop()
    use_sidecar(stack, CHECKOUT)
    restored = make_postgres(
        {"shared_preload_libraries": "bq_cdc", "wal_level": "logical", "bq_cdc.socket": stack.sidecar.socket}
    )
    restored.run("psql", "--set=ON_ERROR_STOP=1", input=f"CREATE ROLE admin; {dump}")
    switch_to(stack, restored)
    assert [
        stack.sql(query) for query in (every_option.CONFIGURATION, "SELECT secret FROM bq_cdc.salt")
    ] == before
    stack.sql("SELECT bq_cdc.take_over()")
    stack.sync()
    every_option.assert_goes_on(stack, 11)


def test_the_update_is_refused_while_the_earlier_library_runs(earlier, stack):
    install(stack, earlier)
    version = stack.value("SELECT extversion FROM pg_extension WHERE extname = 'bq_cdc'")
    script = next((CHECKOUT / "sql").glob(f"bq_cdc--{version}--*.sql"), None)
    if script is None:
        pytest.skip("the earlier commit is of this release")
    copy = Installation(earlier).share_dir / "extension" / script.name
    copy.write_text(script.read_text())
    try:
        error = error_of(stack, f"ALTER EXTENSION bq_cdc UPDATE TO '{script.stem.rpartition('--')[2]}'")
    finally:
        copy.unlink()
    assert "Restart the server" in error.message_hint


@pytest.mark.parametrize(
    "state",
    ["CREATE PUBLICATION everything FOR ALL TABLES", "DROP SCHEMA gone"],
    ids=["publication", "dropped_schema"],
)
def test_the_upgrade_passes_in_an_unusual_database(earlier, stack, state):
    install_first_release(stack, earlier)
    stack.sql("CREATE SCHEMA gone; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    stack.sql("SELECT bq_cdc.add_schema('public'), bq_cdc.add_schema('gone')")
    stack.sync()
    change_programs(stack)
    stack.sql(f"{state}; INSERT INTO t VALUES (2)")
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    assert shown(stack, "t") == [{"id": 1}, {"id": 2}]


def test_a_waiting_deletion_the_records_and_a_backup_role_survive(earlier, stack):
    install_first_release(stack, earlier)
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, at date); INSERT INTO t VALUES (1, 'infinity');
                 CREATE TABLE u (id int PRIMARY KEY); SELECT bq_cdc.add_table('t'), bq_cdc.add_table('u');
                 CREATE ROLE backup; GRANT USAGE ON SCHEMA bq_cdc TO backup;
                 GRANT SELECT ON ALL TABLES IN SCHEMA bq_cdc, public TO backup;
                 GRANT SELECT ON ALL SEQUENCES IN SCHEMA bq_cdc TO backup""")
    stack.sync()
    stack.sidecar.kill()
    stack.sql("SELECT bq_cdc.remove_table('u', drop_data => true)")
    records = [
        "SELECT column_name, reason, count FROM bq_cdc.flagged_values",
        "SELECT at, event FROM bq_cdc.events",
    ]
    before = [set(stack.sql(record)) for record in records]
    assert all(before) and "u" in stack.bq.tables()
    change_programs(stack)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    stack.sync()
    assert all(rows <= set(stack.sql(record)) for rows, record in zip(before, records, strict=True))
    assert [name for name in stack.bq.tables() if name.startswith("u")] == []
    assert "COPY bq_cdc.sources" in stack.pg.run("pg_dump", "--role=backup")


def test_the_upgrade_is_refused_while_it_would_take_a_users_object_with_it(earlier, stack):
    install_first_release(stack, earlier)
    change_programs(stack)
    assert "ALTER EXTENSION" in error_of(stack, "SELECT * FROM bq_cdc.check()").message_hint
    stack.sql("CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")
    for own in [
        "VIEW own AS SELECT bq_cdc.wait_for_sync()",
        "VIEW own AS SELECT event FROM bq_cdc.event_log",
        "VIEW own AS SELECT bq_name FROM bq_cdc.source_tables",
        "VIEW own AS SELECT secret FROM bq_cdc.salt",
        "VIEW bq_cdc.own AS SELECT event FROM bq_cdc.event_log",
        "FUNCTION own(bq_cdc.event_log) RETURNS int RETURN 1",
        "TRIGGER own AFTER INSERT ON bq_cdc.event_log EXECUTE FUNCTION note()",
    ]:
        error = error_of(stack, f"CREATE {own}; ALTER EXTENSION bq_cdc UPDATE")
        assert re.search(r"\bown\b", error.message_detail) and "Drop them" in error.message_hint
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")


ADD_POLLED = "SELECT bq_cdc.add_table('polled', capture => 'poll', cursor_column => 'updated_at', row_filter => 'NOT gone')"
LEAKY = f"""
CREATE TABLE t (id int PRIMARY KEY, ssn text, digits text GENERATED ALWAYS AS (lower(ssn)) STORED, gone text);
CREATE TABLE child (PRIMARY KEY (id)) INHERITS (t); CREATE TABLE secrets (id int PRIMARY KEY);
INSERT INTO t VALUES (1, 'SECRET', DEFAULT, 'GONE'); CREATE TABLE dropped (id int PRIMARY KEY);
SELECT bq_cdc.add_table('t', exclude_columns => '{{ssn}}', row_filter => 'id > 0');
CREATE TABLE polled (id int PRIMARY KEY, gone bool, updated_at timestamptz); INSERT INTO polled VALUES (1, false, now());
{ADD_POLLED};
SELECT bq_cdc.add_schema('public', exclude => 'public.secrets')"""


@pytest.mark.parametrize("way", ["upgrade", "dump_without_triggers"])
def test_what_would_now_be_held_back_goes_on_and_is_listed(earlier, stack, make_postgres, way):
    install_first_release(stack, earlier)
    stack.sql(LEAKY)
    stack.sync()
    stack.sql("ALTER TABLE t DROP gone; DROP TABLE dropped")
    stack.sync()
    change_programs(stack)
    if way == "upgrade":
        stack.sql("ALTER EXTENSION bq_cdc UPDATE; SELECT bq_cdc.remove_table('dropped')")
    else:
        parts = (["--schema-only"], ["--data-only", "--disable-triggers"])
        dump = "".join(stack.pg.run("pg_dump", *part) for part in parts)
        stack.pg.stop()
        restored = make_postgres(
            {
                "shared_preload_libraries": "bq_cdc",
                "wal_level": "logical",
                "bq_cdc.socket": stack.sidecar.socket,
            }
        )
        restored.run("psql", "--set=ON_ERROR_STOP=1", input=dump)
        switch_to(stack, restored)
        stack.sql("SELECT bq_cdc.take_over()")
    assert shown(stack, "t") == [{"id": 1, "digits": "secret"}]
    assert "GONE" not in in_bigquery(stack)
    stack.sql(f"{ADD_POLLED}; UPDATE polled SET gone = true, updated_at = now()")
    assert shown(stack, "polled") == []
    problems = stack.sql("SELECT subject, problem, hint FROM bq_cdc.problems")
    assert sorted((subject, problem.partition(",")[0]) for subject, problem, _ in problems) == [
        ("child", 'column "ssn" is sent in clear'),
        ("child", "every row is sent"),
        ("polled", "the key of each filtered row is sent"),
        ("secrets", "the table is sent"),
        ("t", 'column "digits" is sent in clear'),
    ]
    for _, _, hint in problems:
        paste(stack, hint)
    excluded = {"ssn": "exclude", "digits": "exclude"}
    assert hidden(stack) == {"child": excluded, "t": excluded, "polled": {}}
    assert stack.sql("TABLE bq_cdc.problems") == []


FAMILIES = """
CREATE TABLE plain (id int PRIMARY KEY, v text); CREATE TABLE masked (LIKE plain INCLUDING ALL);
CREATE TABLE excluded (LIKE plain INCLUDING ALL);
CREATE TABLE plain_child (PRIMARY KEY (id)) INHERITS (plain); INSERT INTO plain_child VALUES (1, 'child');
CREATE TABLE masked_child (PRIMARY KEY (id)) INHERITS (masked); INSERT INTO masked_child VALUES (1, 'SECRET');
CREATE TABLE excluded_child (PRIMARY KEY (id)) INHERITS (excluded); INSERT INTO excluded_child VALUES (1, 'SECRET');
SELECT bq_cdc.add_table('masked_child', exclude_columns => '{v}');
SELECT bq_cdc.add_schema('public', exclude => 'excluded_child', write_mode => 'MODE')"""


@pytest.mark.parametrize("mode", MODES)
def test_a_parent_gains_its_children_or_stops_for_one_that_hides(earlier, stack, mode):
    install_first_release(stack, earlier)
    stack.sql(FAMILIES.replace("MODE", mode))
    stack.sync()
    stack.sidecar.kill()
    for name, value in [("plain", "waiting"), ("masked", "SECRET"), ("excluded", "SECRET")]:
        stack.sql(f"INSERT INTO {name}_child VALUES (2, '{value}'); INSERT INTO {name} VALUES (2, 'own')")
    change_programs(stack)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    stack.sql(
        "INSERT INTO masked_child VALUES (3, 'SECRET'); INSERT INTO excluded_child VALUES (3, 'SECRET')"
    )
    masked, excluded = (stopped(stack, name, f"public.{name}_child") for name in ("masked", "excluded"))
    assert "SECRET" not in in_bigquery(stack)
    stack.sql("UPDATE excluded_child SET v = 'sent'")
    paste(
        stack,
        masked["hint"].replace("')", "', old_rows => 'keep')") if mode == "append_only" else masked["hint"],
    )
    paste(stack, excluded["hint"])
    # Another table of their schema hides that column, so the upgrade has listed it.
    for name in ("plain", "excluded"):
        stack.sql("SELECT bq_cdc.alter_table(%s, reveal => '{v}')", [name])
        assert_equal(stack, name)
    assert_equal(stack, "masked", "SELECT id FROM masked")


MISSENT = {
    "padded": ("code char(5) PRIMARY KEY, v int", "'ab', 1"),
    "document": ("id int PRIMARY KEY, v jsonb", """1, '["ann", 0.50000000000000000001]'"""),
    "rounded": ("id int PRIMARY KEY, v numeric, w jsonb", f"1, 0.{'0' * 40}1, '1'"),
}


def test_the_upgrade_mends_the_values_that_were_sent_wrong(earlier, stack):
    install_first_release(stack, earlier)
    for name, (columns, row) in MISSENT.items():
        for mode in MODES:
            stack.sql(f"CREATE TABLE {name}_{mode} ({columns}); INSERT INTO {name}_{mode} VALUES ({row})")
            stack.sql(f"SELECT bq_cdc.add_table('{name}_{mode}', '{mode}')")
    stack.sql("""CREATE TABLE dated (id int PRIMARY KEY, born date); INSERT INTO dated VALUES (1, '1990-01-01');
                 CREATE TABLE empty (id int PRIMARY KEY);
                 SELECT bq_cdc.add_table('dated', partition_by => 'born'), bq_cdc.add_table('empty', 'append_only')""")
    polled.create(stack, "polled")
    polled.add(stack, "polled")
    stack.sql("DELETE FROM polled WHERE id = 1")
    for name, identity in [("valueless", "DEFAULT"), ("logged", "FULL")]:
        stack.sql(f"""CREATE TABLE {name} (id int); ALTER TABLE {name} REPLICA IDENTITY {identity};
                      INSERT INTO {name} VALUES (1), (2); SELECT bq_cdc.add_table('{name}', 'append_only')""")
    stack.sync()
    stack.sql("DELETE FROM valueless WHERE id = 1; DELETE FROM logged WHERE id = 1")
    stack.sync()

    change_programs(stack)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    for name in ("dated", "empty", "polled", "valueless", "logged"):
        assert_equal(stack, name)
    for mode in MODES:
        assert_equal(stack, f"padded_{mode}", "SELECT code::text, v FROM {t}")
    for name in ("document_current_state", "document_append_only_current"):
        assert query(stack, name)[0]["v"] == ["ann", 0.5]
    copied = stack.sql("SELECT table_name FROM bq_cdc.copies WHERE generation > 0")
    assert {name.partition("_")[0] for (name,) in copied} == {"padded", "document", "valueless"}


def test_an_expiry_that_the_earlier_commits_objects_inherited_is_removed(earlier, stack):
    day_ms = 86_400_000
    Administrator(stack).create_dataset(
        defaultTableExpirationMs=day_ms, defaultPartitionExpirationMs=day_ms * 9
    )
    install(stack, earlier)
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1)")
    assert_compacts(stack, "history")
    objects = stack.bq.tables()
    change_programs(stack)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    until(lambda: not any("expiration" in str(stack.bq.table(name)) for name in objects), "no expiry")
    stack.emulator.advance(30 * 86_400)
    assert {*stack.bq.tables()} - {"history_current__body"} == {*objects}
    assert_pair_in_step(stack)


def test_a_collation_that_the_earlier_commits_tables_inherited_is_left_behind(earlier, stack):
    admin = Administrator(stack)
    admin.create_dataset(defaultCollation="und:ci")
    install(stack, earlier)
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, v text); INSERT INTO {t} VALUES (1, 'a')")
    assert_compacts(stack, "history")
    assert admin.columns("history_compacted")["v"]["collation"] == "und:ci"
    change_programs(stack)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE")
    until(lambda: stack.table("mirror")["generation"] == 1, "a new copy")
    assert_pair_in_step(stack)
    assert_compacts(stack, "history")
    for name in [stack.table("mirror")["bq_table"], "history_compacted"]:
        assert not admin.columns(name)["v"].get("collation")
    assert "COLLATE(`v`, '')" in stack.bq.table("history_current__body")["view"]["query"]
    assert_equal(stack, "history")


def test_a_history_gains_its_feed_and_its_freshness_and_forgets_without_a_new_copy(earlier, stack):
    install(stack, earlier)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    add(stack, "t", "append_only")
    stack.sql("UPDATE t SET v = v WHERE id = 1; SELECT bq_cdc.resync('t')")
    stack.sync()
    between = now(stack)
    stack.sql("TRUNCATE t; INSERT INTO t VALUES (1, 'a')")
    stack.sync()
    before = stack.sql(COPIES)

    stack.sidecar.env["BQ_CDC_SYNC_EVERY"] = "0.2"
    change_programs(stack)
    stack.sql("ALTER EXTENSION bq_cdc UPDATE; INSERT INTO t VALUES (3, 'c')")
    through = synced(stack)
    assert freshness(stack)["t"][0] == "streaming"

    def changed(after):
        window = f"t_changes({literal(after)}, {literal(through)})"
        return [
            tuple(row.values())
            for row in stack.bq.query(f"SELECT id, _etl_deleted FROM {window} ORDER BY id")
        ]

    assert changed(between) == [(2, True), (3, False)]
    assert changed(between.replace(year=2000)) == [(1, False), (3, False)]
    versions = stack.bq.query("SELECT id, _etl_is_current FROM t_versions ORDER BY id")
    assert [tuple(row.values()) for row in versions] == [(1, True), (2, False), (3, True)]

    erase(stack, {"id": 2})
    wait_until_erased(stack)
    assert set(values(stack)) == {"a", "c"}
    stack.sql("SELECT bq_cdc.alter_table('t', retain => '1 s')")
    until(lambda: sorted(values(stack)) == ["a", "c"], "old versions to go")
    assert_equal(stack, "t")
    assert stack.sql(COPIES) == before
