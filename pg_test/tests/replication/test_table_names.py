"""BigQuery follows whichever table takes a replicated table's name."""

import pytest
from support import PAIR, add_pair, changes, events, on_pair, slots, wait_for_fault
from support.choosing import acting_as, assert_no_secret, hidden, paste, refusal
from support.faults import HANG, emulator
from support.truth import assert_equal, assert_pair_equal, query

from harness.stack import MODES
from harness.wait import until

TABLE = "CREATE TABLE {t} (id int PRIMARY KEY, v text); INSERT INTO {t} VALUES (1, 'old')"
# Its columns have other numbers.
NEW = "CREATE TABLE {t} (v text, extra int, id int PRIMARY KEY); INSERT INTO {t} VALUES ('new', 7, 2)"
SHADOW = NEW.replace("{t}", "{t}_new")
RETIRE = "ALTER TABLE {t} RENAME TO {t}_old"
SWAP = f"{SHADOW}; {RETIRE}; ALTER TABLE {{t}}_new RENAME TO {{t}}"
WAYS = {
    "swap": [SWAP],
    "rotation": [RETIRE, NEW],
    "schema": ["CREATE SCHEMA {t}_attic; ALTER TABLE {t} SET SCHEMA {t}_attic", NEW],
    "rebuild": [f"DROP TABLE {{t}}; {NEW}"],
    "down and up": ["DROP TABLE {t}", NEW],
}


def create(stack, options="'current_state'", table="t"):
    stack.sql(f"{TABLE.format(t=table)}; SELECT bq_cdc.add_table('{table}', {options})")
    stack.sync()


def places(stack):
    stack.sync()
    return dict(stack.sql("SELECT table_name, bq_name FROM bq_cdc.tables"))


def stopped(stack, words):
    """Until the recorder has looked, the table is listed under the name that it was renamed to."""
    query = "SELECT * FROM bq_cdc.tables WHERE state = 'error' AND strpos(last_error, %s) > 0"
    (row,) = until(lambda: stack.rows(query, [words]), f"the table to stop with {words!r}")
    assert row["table_name"] == "public.t"
    return row


def ids(stack, name):
    return sorted(row["id"] for row in query(stack, name))


@pytest.mark.parametrize("way", WAYS)
def test_the_table_that_takes_the_name_goes_on_in_the_same_place(stack, way):
    add_pair(stack, TABLE, cluster_by="{v}")
    for statements in WAYS[way]:
        stack.sync()
        on_pair(stack, statements)
    assert_pair_equal(stack)
    on_pair(stack, "INSERT INTO {t} VALUES ('later', 8, 3)")
    assert_pair_equal(stack)
    assert places(stack) == {table: table for table in PAIR}
    assert stack.sql("SELECT cluster_by FROM bq_cdc.options") == [(["v"],)] * 2
    assert [row["v"] for row in stack.history("history") if row["id"]] == ["old", "new", "later"]
    assert len(events(stack, "table_replaced")) == 2
    ((subject, problem),) = stack.sql("SELECT subject, problem FROM bq_cdc.problems")
    assert subject == "history" and "lacks the changes" in problem


@pytest.mark.parametrize("way", ["swap", "rebuild"])
@pytest.mark.parametrize("capture", ["'full'", "'poll', cursor_column => 'at'"])
def test_a_polled_source_follows_its_name(stack, capture, way):
    timed = "; ALTER TABLE t ADD at timestamptz DEFAULT '2024-01-01'"
    stack.sql(f"{TABLE}{timed}; SELECT bq_cdc.add_table('t', capture => {capture})".format(t="t"))
    stack.sync()
    stack.sql(WAYS[way][0].format(t="t") + timed)
    stack.sync()
    assert ids(stack, "t") == [2]


def test_a_view_that_is_dropped_and_made_again_goes_on(stack):
    stack.sql("CREATE VIEW v AS SELECT 1 AS id; SELECT bq_cdc.add_table('v', capture => 'full')")
    stack.sync()
    stack.sql("DROP VIEW v; CREATE VIEW v AS SELECT 2 AS id, 'new' AS note")
    assert_equal(stack, "v")


def test_a_schema_that_is_swapped_in_is_followed(stack):
    stack.sql(f"CREATE SCHEMA live; CREATE SCHEMA next; {NEW.format(t='next.t')}")
    create(stack, table="live.t")
    stack.sql("ALTER SCHEMA live RENAME TO former; ALTER SCHEMA next RENAME TO live")
    assert places(stack) == {"live.t": "live_t"} and ids(stack, "live_t") == [2]


def test_a_renamed_table_keeps_its_place_and_is_followed_under_its_new_name_too(stack):
    create(stack)
    stack.sql("ALTER TABLE t RENAME TO scratch; ALTER TABLE scratch RENAME TO u")
    stack.sql(f"{NEW.format(t='scratch')}; INSERT INTO u VALUES (5)")
    assert places(stack) == {"u": "t"} and ids(stack, "t") == [1, 5]
    assert stack.table("u")["generation"] == 0
    stack.sql(SWAP.format(t="u"))
    assert places(stack) == {"u": "t"} and ids(stack, "t") == [2]


def test_a_table_that_has_moved_in_bigquery_too_gives_up_its_former_name(stack):
    create(stack)
    stack.sql("ALTER TABLE t RENAME TO u; SELECT bq_cdc.alter_table('u', bq_name => 'moved')")
    stack.sql(NEW.format(t="t"))
    assert places(stack) == {"u": "moved"} and ids(stack, "moved") == [1]


@pytest.mark.parametrize("by_rule", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
def test_two_replicated_tables_that_trade_names_trade_their_rows(stack, at_once, by_rule):
    add = "bq_cdc.add_schema('public')" if by_rule else "bq_cdc.add_table('a'), bq_cdc.add_table('b')"
    stack.sql(f"{TABLE.format(t='a')}; {NEW.format(t='b')}; SELECT {add}")
    renames = ["ALTER TABLE a RENAME TO x", "ALTER TABLE b RENAME TO a", "ALTER TABLE x RENAME TO b"]
    for statements in ["; ".join(renames)] if at_once else renames:
        stack.sync()
        stack.sql(statements)
    assert places(stack) == {"a": "a", "b": "b"}
    assert (ids(stack, "a"), ids(stack, "b")) == ([2], [1])


def test_under_a_rule_the_shadow_table_takes_over_each_time(stack):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_schema('public', exclude => '%_old')")
    for key in (2, 3, 4):
        stack.sql("DROP TABLE IF EXISTS t_old; CREATE TABLE t_new (LIKE t INCLUDING ALL)")
        stack.sql("INSERT INTO t_new VALUES (%s)", [key])
        assert places(stack) == {"t": "t", "t_new": "t_new"}
        stack.sql("ALTER TABLE t RENAME TO t_old; ALTER TABLE t_new RENAME TO t")
        assert places(stack) == {"t": "t"} and ids(stack, "t") == [key]
        assert stack.value("TABLE bq_cdc.diagnosis") == "Nothing is wrong."
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true), bq_cdc.remove_schema('public')")
    stack.sql(NEW.format(t="t_new"))
    assert places(stack) == {} and stack.bq.tables() == []


def test_a_rule_adds_a_rotated_table_under_its_new_name(stack):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_schema('public')")
    stack.sync()
    stack.sql(SWAP.format(t="t"))
    assert places(stack) == {"t": "t", "t_old": "t_old"}
    assert (ids(stack, "t"), ids(stack, "t_old")) == ([2], [1])


def test_a_swap_can_be_undone(stack):
    add_pair(stack, TABLE)
    on_pair(stack, SWAP)
    stack.sync()
    on_pair(stack, "ALTER TABLE {t} RENAME TO {t}_new; ALTER TABLE {t}_old RENAME TO {t}")
    assert_pair_equal(stack)


@pytest.mark.parametrize("halt", ["sidecar", "pause"])
def test_a_history_gets_the_old_tables_waiting_changes_first(stack, halt):
    create(stack, "'append_only'")
    if halt == "pause":
        stack.sql("SELECT bq_cdc.pause('t')")
    else:
        stack.sidecar.stop()
    stack.sql("INSERT INTO t VALUES (5)")
    stack.sql("DELETE FROM t WHERE id = 1; " + SWAP.format(t="t"))
    until(lambda: events(stack, "table_replaced"), "the new table to take over")
    stack.sql("INSERT INTO t_old VALUES (6)")
    if halt == "pause":
        assert stack.table("t")["state"] == "paused"
        stack.sql("SELECT bq_cdc.resume('t')")
    else:
        stack.sidecar.start()
    assert_equal(stack, "t")
    past = [("INSERT", 1), ("INSERT", 5), ("DELETE", 1)]
    assert changes(stack.history("t"), "id") == [*past, ("RESYNC", None), ("INSERT", 2)]


@pytest.mark.parametrize("mode", MODES)
def test_readers_see_the_old_rows_until_the_new_copy_is_whole(stack, mode):
    create(stack, f"'{mode}'")
    name = "t" if mode == "current_state" else "t_current"
    emulator(stack).inject("append", HANG, times=None)
    stack.sql(SWAP.format(t="t"))
    wait_for_fault(stack)
    assert ids(stack, name) == [1]
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.2 s')")
    emulator(stack).clear_faults()
    stack.sidecar.kill()
    stack.sidecar.start()
    assert_equal(stack, "t")


def test_no_call_takes_the_old_table_for_the_new_one(stack):
    create(stack)
    with stack.pg.connect() as other, other.transaction():
        # The recorder cannot follow while this is held.
        other.execute("LOCK TABLE bq_cdc.destination IN SHARE ROW EXCLUSIVE MODE")
        stack.sql(SWAP.format(t="t"))
        assert not stack.value("SELECT bq_cdc.wait_for_sync('1 s')")
        assert "taken the name" in refusal(stack, "SELECT bq_cdc.verify('t', timeout => '0.1 s')")[1]
    assert stack.sql("SELECT matches, source_rows FROM bq_cdc.verify('t')") == [(True, 1)]
    assert ids(stack, "t") == [2]
    stack.sql(f"DROP TABLE t; {TABLE.format(t='t')}; SELECT bq_cdc.pause('t')")
    assert stack.table("t")["state"] == "paused"


def test_an_unfit_table_stops_the_name_without_holding_wal_until_it_is_mended(stack):
    create(stack)
    stack.sql(SWAP.format(t="t").replace(" PRIMARY KEY", ""))
    row = stopped(stack, "no primary key")
    assert "Add a primary key" in row["hint"]
    assert "no primary key" in refusal(stack, "SELECT bq_cdc.verify('t')")[1]
    stack.sql("INSERT INTO t_old VALUES (5)")
    until(lambda: not slots(stack), "the slot to be dropped")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.2 s')") and ids(stack, "t") == [1]
    stack.pg.stop()
    stack.pg.start()
    stack.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    assert_equal(stack, "t")


def test_the_new_table_is_read_with_the_old_ones_rights(stack):
    stack.sql(
        f"{TABLE.format(t='t')}; CREATE ROLE ann; SELECT bq_cdc.grant_admin('ann'); GRANT SELECT ON t TO ann"
    )
    with acting_as(stack, "ann"):
        stack.sql("SELECT bq_cdc.add_table('t')")
    stack.sync()
    stack.sql(SWAP.format(t="t"))
    hint = stopped(stack, "ann may not read")["hint"]
    assert ids(stack, "t") == [1]
    stack.sql(hint.rpartition("run: ")[2])
    assert_equal(stack, "t")


def test_a_foreign_table_of_a_lesser_role_is_read_only_once_a_call_names_it(stack):
    create(stack, "capture => 'full'")
    stack.sql("""CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw; CREATE ROLE app; DROP TABLE t;
                 CREATE FOREIGN TABLE t (id int) SERVER files OPTIONS (program 'echo 2'); ALTER TABLE t OWNER TO app""")
    hint = stopped(stack, "user mapping")["hint"]
    assert ids(stack, "t") == [1]
    paste(stack, hint)
    stack.sync()
    assert ids(stack, "t") == [2]


def test_alter_table_mends_an_option_that_does_not_suit_the_new_table(stack):
    create(stack, "cluster_by => '{v}'")
    stack.sql("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, v float8); INSERT INTO t VALUES (2, 0.5)")
    stopped(stack, "cannot be replicated")
    stack.sql("SELECT bq_cdc.alter_table('t', reset => '{cluster_by}')")
    assert_equal(stack, "t")


def test_the_renamed_table_can_go_on_when_a_view_takes_its_name(stack):
    create(stack, "'append_only'")
    stack.sql("ALTER TABLE t RENAME TO u; CREATE VIEW t AS TABLE u")
    assert "add public.u with bq_name => 't'" in stopped(stack, "is a view")["hint"]
    stack.sql("INSERT INTO u VALUES (5); SELECT bq_cdc.add_table('u', bq_name => 't')")
    assert places(stack) == {"u": "t"} and ids(stack, "t_current") == [1, 5]


def test_an_excluded_table_that_takes_the_name_stays_out_until_it_is_named(stack):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_schema('public', exclude => '%_new')")
    stack.sync()
    stack.sql(SWAP.format(t="t"))
    assert "SELECT" not in stopped(stack, "excluded")["hint"]
    assert ids(stack, "t") == [1]
    stack.sql("SELECT bq_cdc.add_table('t')")
    assert_equal(stack, "t")


def test_the_new_table_hides_what_the_old_one_hid_last(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, email text, ssn text); INSERT INTO t VALUES (1, 'plain', 'SECRET');
                 SELECT bq_cdc.add_table('t', exclude_columns => '{email, ssn}', row_filter => 'id < 2')""")
    swap = """CREATE TABLE t_new (LIKE t INCLUDING ALL); INSERT INTO t_new TABLE t;
              ALTER TABLE t RENAME TO t_{0}; ALTER TABLE t_new RENAME TO t"""
    stack.sql(swap.format(1))
    assert hidden(stack) == {"t": {"email": "exclude", "ssn": "exclude"}}
    stack.sql(
        "SELECT bq_cdc.alter_table('t', reset => '{exclude_columns}', row_filter => 'id < 3', "
        'mask => \'{"ssn": "null"}\')'
    )
    stack.sql("INSERT INTO t VALUES (2, 'plain', 'SECRET'), (3, 'SECRET', 'SECRET')")
    for then in (swap.format(2), "DROP TABLE t_1, t_2; " + swap.format(3)):
        stack.sql(then)
        assert hidden(stack) == {"t": {"ssn": "null"}} and ids(stack, "t") == [1, 2]
    assert_no_secret(stack)


@pytest.mark.parametrize("is_first", [True, False], ids=["before the recorder", "after it"])
@pytest.mark.parametrize("way", ["swap", "rebuild"])
def test_add_table_gives_the_same_whether_or_not_the_name_was_followed_already(stack, way, is_first):
    create(stack, "cluster_by => '{v}'")
    change = WAYS[way][0].format(t="t")
    add = "SELECT bq_cdc.add_table('t', exclude_columns => '{extra}')"
    for statements in [f"{change}; {add}"] if is_first else [change, add]:
        stack.sql(statements)
        stack.sync()
    assert stack.sql("SELECT bq_name, cluster_by, hidden FROM bq_cdc.options") == [
        ("t", None, {"extra": "exclude"})
    ]
    assert_equal(stack, "t", "SELECT id, v FROM t")
    assert "other options" in refusal(stack, "SELECT bq_cdc.add_table('t', cluster_by => '{v}')")[1]


def test_a_dump_keeps_the_name_that_a_renamed_table_follows(stack):
    create(stack)
    stack.sql("ALTER TABLE t RENAME TO t_old")
    stack.sql("CREATE DATABASE restored")
    stack.pg.run("psql", "--set=ON_ERROR_STOP=1", dbname="restored", input=stack.pg.run("pg_dump"))
    stack.sql("DROP EXTENSION bq_cdc")
    with stack.pg.connect("restored") as restored:
        restored.execute(f"SELECT bq_cdc.take_over(); {NEW.format(t='t')}".encode())
        assert restored.execute("SELECT bq_cdc.wait_for_sync()").fetchone() == (True,)
    assert ids(stack, "t") == [2]


EXCHANGE = "ALTER TABLE t RENAME TO t_old; ALTER TABLE t_new RENAME TO t"


def test_what_was_revealed_of_the_old_table_stays_hidden_in_a_new_one_that_hides_it(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, email text, v text); CREATE TABLE t_new (LIKE t INCLUDING ALL);
                 INSERT INTO t_new VALUES (2, 'SECRET', 'plain'), (20, NULL, 'SECRET');
                 SELECT bq_cdc.add_table('t', exclude_columns => '{email, v}', row_filter => 'true');
                 SELECT bq_cdc.alter_table('t', reveal => '{email, v}');
                 SELECT bq_cdc.add_table('t_new', exclude_columns => '{email}', row_filter => 'id < 10')""")
    stack.sql(EXCHANGE)
    assert_equal(stack, "t", "SELECT id, v FROM t WHERE id < 10")
    assert_no_secret(stack)


def test_a_removal_under_a_rule_holds_for_a_table_that_was_not_followed_yet(stack):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_schema('public', exclude => '%_old')")
    stack.sync()
    stack.sql(SWAP.format(t="t") + "; SELECT bq_cdc.remove_table('t', drop_data => true)")
    assert (places(stack), stack.bq.tables()) == ({}, [])


def test_the_old_tables_partitions_are_not_kept_as_if_they_had_been_detached(stack):
    tree = """CREATE TABLE {t} (id int PRIMARY KEY) PARTITION BY LIST (id);
              CREATE TABLE {t}_a PARTITION OF {t} FOR VALUES IN (1); CREATE TABLE {t}_b PARTITION OF {t} DEFAULT;"""
    add_pair(stack, tree + "INSERT INTO {t} VALUES (1), (2), (3)", keep_detached=True)
    on_pair(stack, "DROP TABLE {t}_a")
    stack.sync()
    on_pair(stack, f"{tree.replace('{t}', '{t}_new')} {RETIRE}; ALTER TABLE {{t}}_new RENAME TO {{t}}")
    on_pair(stack, "INSERT INTO {t} VALUES (2)")
    stack.sync()
    assert [ids(stack, "mirror"), ids(stack, "history_current")] == [[1, 2]] * 2


def test_a_listed_name_waits_for_a_later_migration_of_the_new_table(stack):
    create(stack, "columns => '{id, v}'")
    for _ in range(2):
        stack.sql("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, ssn text)")
        stack.sync()
    stack.sql("ALTER TABLE t ADD v text; INSERT INTO t VALUES (1, 'SECRET', 'plain')")
    assert_equal(stack, "t", "SELECT id, v FROM t")


def test_a_polled_table_takes_the_wider_key_of_its_successor(stack):
    table = "CREATE TABLE t (id int, tenant int, at timestamptz NOT NULL DEFAULT now(), PRIMARY KEY ({}))"
    stack.sql(table.format("id") + "; SELECT bq_cdc.add_table('t', capture => 'poll', cursor_column => 'at')")
    stack.sync()
    stack.sql(f"DROP TABLE t; {table.format('tenant, id')}; INSERT INTO t VALUES (1, 1), (1, 2)")
    stack.sync()
    assert ids(stack, "t") == [1, 1]


def test_a_table_that_goes_back_to_a_name_gives_up_the_later_ones(stack):
    create(stack)
    for old, new in [("t", "u"), ("u", "u_old"), ("u_old", "u")]:
        stack.sql(f"ALTER TABLE {old} RENAME TO {new}")
    stack.sql("CREATE TABLE u_old (LIKE u INCLUDING ALL)")
    assert places(stack) == {"u": "t"}


def test_only_the_last_replaced_tables_are_remembered_once_they_are_dropped(stack):
    create(stack, "exclude_columns => '{v}'")
    for _ in range(13):
        stack.sql(f"CREATE TABLE t_new (LIKE t INCLUDING ALL); {EXCHANGE}; SELECT bq_cdc.resume('t')")
        stack.sql("DROP TABLE t_old")
    stack.sql("SELECT bq_cdc._forget_dropped()")
    assert stack.value("SELECT count(*) FROM bq_cdc.left_out") == 10
    assert hidden(stack) == {"t": {"v": "exclude"}}


@pytest.mark.parametrize("then", ["SELECT", "DROP TABLE t_old"])
def test_a_partition_comes_back_after_the_new_table_was_given_another_filter(stack, then):
    tree = """CREATE TABLE {t} (id int PRIMARY KEY) PARTITION BY LIST (id);
              CREATE TABLE {t}_a PARTITION OF {t} DEFAULT; INSERT INTO {t} VALUES (1), (2);"""
    stack.sql(tree.format(t="t") + "SELECT bq_cdc.add_table('t', row_filter => 'id = 1')")
    stack.sql(tree.format(t="t_new") + EXCHANGE)
    stack.sql("SELECT bq_cdc.alter_table('t', row_filter => 'id = 2')")
    stack.sql("ALTER TABLE t DETACH PARTITION t_new_a")
    stack.sql(then)
    stack.sync()
    stack.sql("ALTER TABLE t ATTACH PARTITION t_new_a DEFAULT")
    stack.sync(10)
    assert ids(stack, "t") == [2]


@pytest.mark.parametrize("before", ["", "DROP TABLE t_old;"])
def test_the_first_name_is_still_followed_after_a_table_has_taken_a_later_one(stack, before):
    create(stack)
    stack.sql("ALTER TABLE t RENAME TO t_old")
    stack.sql("DROP TABLE t_old; CREATE TABLE t_old (id int PRIMARY KEY)")
    assert places(stack) == {"t_old": "t"}
    stack.sql(before + NEW.format(t="t"))
    assert_equal(stack, "t")
