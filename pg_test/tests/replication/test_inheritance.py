"""A table with inheritance children has in BigQuery what `SELECT *` on its name gives."""

import pytest
from support import PAIR, add, add_pair, bag, error_of, events, generations, on_pair, polled
from support.choosing import stopped
from support.truth import assert_equal, assert_pair_equal, assert_verified, query
from support.verifying import tamper

from harness.wait import until

# The key 1 is in all four tables. The second child has its columns in another order, and one more.
FAMILY = """
CREATE TABLE {t} (id int PRIMARY KEY, v text);
CREATE TABLE {t}_a (PRIMARY KEY (id)) INHERITS ({t});
CREATE TABLE {t}_b (extra text DEFAULT 'extra', v text, id int PRIMARY KEY); ALTER TABLE {t}_b INHERIT {t};
CREATE TABLE {t}_aa (PRIMARY KEY (id)) INHERITS ({t}_a);
INSERT INTO {t} VALUES (1, 'own'), (2, 'own'); INSERT INTO {t}_a VALUES (1, 'a'), (3, 'a');
INSERT INTO {t}_b (id, v) VALUES (1, 'b'), (4, 'b'); INSERT INTO {t}_aa VALUES (1, 'aa'), (5, 'aa')"""


def matches(stack, table):
    return stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table])


def run_hint(stack, hint):
    stack.sql(hint[hint.lower().rindex("run: ") + len("run: ") :])


def test_children_are_copied_and_streamed_though_they_share_keys(stack):
    add_pair(stack, FAMILY)
    assert not [notice for notice in stack.notices if notice.severity == "WARNING"]
    assert_verified(stack)
    stack.sql("SELECT bq_cdc.compact('history')")
    on_pair(stack, "UPDATE {t} SET v = v || '+' WHERE id = 1; DELETE FROM ONLY {t}_a WHERE id = 1")
    on_pair(stack, "UPDATE {t}_b SET id = 2 WHERE id = 4; INSERT INTO {t}_aa VALUES (2, 'new')")
    assert_verified(stack)
    stack.sql("SELECT bq_cdc.compact('history')")
    assert bag(query(stack, "history_compacted")) == bag(stack.rows("TABLE history"))
    assert generations(stack) == [0, 0]


def test_verify_names_the_child_of_a_row_that_differs(stack):
    stack.sql(FAMILY.format(t="t"))
    add(stack, "t")
    tamper(stack, "t", "UPDATE {t} SET v = 'tampered' WHERE v = 'b' AND id = 1")
    key = {"id": 1, "tableoid": stack.value("SELECT 't_b'::regclass::oid")}
    found = stack.value("SELECT differing_keys FROM bq_cdc.verify('t')")
    assert found == [{"key": key, "difference": "changed"}]


def test_only_the_first_child_and_those_with_rows_take_a_copy(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, v text); INSERT INTO {t} VALUES (1, 'own')")
    child = "CREATE TABLE {t}_N (PRIMARY KEY (id)) INHERITS ({t}); INSERT INTO {t}_N VALUES (1, 'N')"
    on_pair(stack, child.replace("_N", "_1"))
    assert_verified(stack)
    on_pair(stack, child.replace("_N", "_2"))
    assert_verified(stack)
    assert generations(stack) == [1, 1]


@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE ONLY {t}",
        "TRUNCATE ONLY {t}_a",
        "DROP TABLE {t}_aa",
        "DROP TABLE {t}_a, {t}_aa, {t}_b",
        "ALTER TABLE {t}_a NO INHERIT {t}; INSERT INTO {t}_aa VALUES (9, 'gone')",
        "ALTER TABLE {t}_a NO INHERIT {t}; DELETE FROM {t}_aa; ALTER TABLE {t}_a INHERIT {t}",
        """CREATE TABLE {t}_c (LIKE {t} INCLUDING ALL); INSERT INTO {t}_c VALUES (1, 'c');
           ALTER TABLE {t}_c INHERIT {t}_aa""",
        """CREATE TABLE {t}_c (LIKE {t} INCLUDING ALL); INSERT INTO {t}_c VALUES (1, 'c');
           ALTER TABLE {t}_c INHERIT {t}; INSERT INTO {t}_c VALUES (2, 'c'); ALTER TABLE {t}_c NO INHERIT {t}""",
        "ALTER TABLE {t}_aa INHERIT {t}; INSERT INTO {t}_aa VALUES (9, 'twice')",
        "ALTER TABLE {t} ADD extra text",
        "ALTER TABLE {t}_aa SET UNLOGGED; DELETE FROM {t}_aa; ALTER TABLE {t}_aa SET LOGGED",
        """ALTER TABLE {t}_aa DROP CONSTRAINT {t}_aa_pkey; DELETE FROM {t}_aa WHERE id = 1;
           ALTER TABLE {t}_aa ADD PRIMARY KEY (id)""",
    ],
)
def test_what_changes_the_rows_without_row_events(stack, change):
    add_pair(stack, FAMILY)
    on_pair(stack, "UPDATE {t} SET v = v || '+'")
    on_pair(stack, change)
    assert_pair_equal(stack)
    on_pair(stack, "UPDATE {t} SET v = v || '+'")
    assert_verified(stack)


def test_a_whole_truncate_and_a_new_column_take_no_copy(stack):
    add_pair(stack, FAMILY)
    on_pair(stack, "ALTER TABLE {t} ADD n int DEFAULT 7")
    on_pair(stack, "ALTER TABLE {t}_a ADD own int DEFAULT random()")
    assert_pair_equal(stack)
    on_pair(stack, "TRUNCATE {t}; INSERT INTO {t}_aa VALUES (1, 'after')")
    assert_verified(stack)
    assert generations(stack) == [0, 0]


@pytest.mark.parametrize("verb", ["INHERIT", "NO INHERIT"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_grandchild_is_written_while_its_parent_comes_or_goes(stack, verb, restarts):
    add_pair(stack, FAMILY + ("; ALTER TABLE {t}_a NO INHERIT {t}" if verb == "INHERIT" else ""))
    with stack.pg.connect() as writer, writer.transaction():
        for table in PAIR:
            writer.execute(f"INSERT INTO {table}_aa VALUES (9, 'late')")
        on_pair(stack, f"ALTER TABLE {{t}}_a {verb} {{t}}")
        assert_pair_equal(stack)
        if restarts:
            stack.sidecar.kill()
            stack.sidecar.start()
            stack.sync()
    assert_pair_equal(stack)
    on_pair(stack, "INSERT INTO {t}_aa VALUES (10, 'later')")
    assert_verified(stack)


def test_the_parent_is_written_while_it_gains_its_first_child(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, v text)")
    with stack.pg.connect() as writer, writer.transaction():
        for table in PAIR:
            writer.execute(f"INSERT INTO {table} VALUES (1, 'late')")
        on_pair(stack, "CREATE TABLE {t}_a (PRIMARY KEY (id)) INHERITS ({t})")
        stack.sync()
    assert_pair_equal(stack)
    on_pair(stack, "INSERT INTO {t}_a VALUES (1, 'a'); UPDATE {t} SET v = v || '+'")
    assert_verified(stack)


def test_a_child_of_two_parents_is_in_both(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, {t}_v text); INSERT INTO {t} VALUES (1, 'own')")
    stack.sql("CREATE TABLE child (PRIMARY KEY (id)) INHERITS (mirror, history)")
    stack.sync()
    stack.sql("INSERT INTO child VALUES (1, 'm', 'h'), (2, 'm', 'h'); UPDATE history SET id = id + 10")
    assert_verified(stack)


def test_a_child_without_a_key_may_repeat_one(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, v text); INSERT INTO {t} VALUES (1, 'own')")
    on_pair(stack, "CREATE TABLE {t}_a () INHERITS ({t}); INSERT INTO {t}_a VALUES (1, 'a'), (1, 'a')")
    assert_verified(stack)
    for _ in range(2):
        on_pair(stack, "INSERT INTO {t}_a VALUES (1, 'a'), (1, 'b')")
    stack.sql("UPDATE ONLY mirror SET v = 'changed'")
    assert_verified(stack)
    assert generations(stack) == [1, 1]

    on_pair(stack, "DELETE FROM {t}_a WHERE v = 'a' OR ctid = '(0,4)'")
    hint = stopped(stack, "history", "history_a")["hint"]
    run_hint(stack, hint)
    assert_verified(stack)
    stack.sql("ALTER TABLE mirror_a ADD PRIMARY KEY (id)")
    before = generations(stack)
    on_pair(stack, "UPDATE {t} SET v = 'keyed'")
    assert_verified(stack)
    assert generations(stack) == before


def test_one_of_two_children_without_a_key_gains_one(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, v text);
                 CREATE TABLE a () INHERITS (t); CREATE TABLE b () INHERITS (t); INSERT INTO a VALUES (1, 'a')""")
    add(stack, "t")
    (warning,) = [notice for notice in stack.notices if notice.severity == "WARNING"]
    run_hint(stack, warning.message_hint)
    stack.sql("UPDATE a SET v = 'changed'")
    assert_equal(stack, "t")
    stack.sql("""ALTER TABLE a DROP CONSTRAINT a_pkey; INSERT INTO a VALUES (2, 'a');
                 ALTER TABLE a ADD PRIMARY KEY (id)""")
    stack.sql("DELETE FROM a")
    assert_equal(stack, "t")


def test_inserts_into_a_child_without_a_key_during_its_copy_arrive_once(make_stack):
    stack = make_stack({"bq_cdc.copy_range_size": "8kB"})
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE a () INHERITS (t);
                 INSERT INTO a SELECT g % 10 FROM generate_series(1, 3000) g""")
    add(stack, "t", sync=False)

    def insert_until_streaming():
        stack.sql("INSERT INTO a VALUES (1)")
        return stack.table("t")["state"] == "streaming"

    until(insert_until_streaming, "the copy")
    assert_equal(stack, "t")
    assert stack.table("t")["generation"] == 0


def test_a_child_whose_key_may_be_null_is_refused_for_a_mirror(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE a () INHERITS (t)""")
    if int(stack.value("SHOW server_version_num")) >= 180000:
        pytest.skip("a child cannot drop an inherited NOT NULL")
    stack.sql("ALTER TABLE a ALTER id DROP NOT NULL")
    run_hint(stack, error_of(stack, "SELECT bq_cdc.add_table('t')").message_hint)
    add(stack, "t")


@pytest.mark.parametrize(
    ("child", "words"),
    [
        ("CREATE UNLOGGED TABLE {t}_c (PRIMARY KEY (id)) INHERITS ({t}_a)", "is unlogged"),
        ("CREATE FOREIGN TABLE {t}_c () INHERITS ({t}_a) SERVER nowhere", "a foreign table"),
    ],
)
def test_a_child_that_is_not_in_the_wal_stops_the_table(stack, child, words):
    stack.sql("CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing")
    add_pair(stack, FAMILY)
    on_pair(stack, child)
    for table in PAIR:
        assert f"Its child public.{table}_c" in stopped(stack, table, words)["last_error"]
    on_pair(stack, "ALTER TABLE {t}_c NO INHERIT {t}_a; DELETE FROM {t} WHERE id = 1")
    assert_verified(stack)


def test_a_temporary_child_does_not_count(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1)")
    with stack.pg.connect() as other:
        other.execute("CREATE TEMP TABLE child () INHERITS (mirror, history); INSERT INTO child VALUES (2)")
        on_pair(stack, "TRUNCATE {t}; INSERT INTO {t} VALUES (3)")
        assert_verified(stack)
    assert generations(stack) == [0, 0]


def test_a_hypertable_is_refused_and_can_be_polled(stack):
    stack.sql("""CREATE SCHEMA _timescaledb_catalog;
                 CREATE TABLE _timescaledb_catalog.hypertable (id serial, schema_name name, table_name name);
                 CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE later (id int PRIMARY KEY);
                 CREATE TABLE chunk (PRIMARY KEY (id)) INHERITS (t); INSERT INTO chunk VALUES (1);
                 INSERT INTO _timescaledb_catalog.hypertable VALUES (1, 'public', 't'), (2, 'other', 'later')""")
    error = error_of(stack, "SELECT bq_cdc.add_table('t')")
    assert "hypertable" in error.message_detail and "capture => 'poll'" in error.message_hint
    polled.add(stack, "t", "full")
    assert_equal(stack, "t")
    add(stack, "later")
    stack.sql("""INSERT INTO _timescaledb_catalog.hypertable VALUES (3, 'public', 'later');
                 CREATE TABLE later_chunk (PRIMARY KEY (id)) INHERITS (later)""")
    stopped(stack, "later", "hypertable")


@pytest.mark.parametrize("capture", ["poll", "full"])
def test_a_polled_parent_has_each_childs_row_of_a_key(stack, capture):
    polled.create(stack)
    polled.add(stack, "t", capture, **({"reconcile_every": "1 s"} if capture == "poll" else {}))
    stack.sql("CREATE TABLE a () INHERITS (t); INSERT INTO a VALUES (1, 'a'), (9, 'a')")
    assert_equal(stack, "t")
    copies = len(events(stack, "recopy"))
    stack.sql("UPDATE t SET v = v || '+', updated_at = now() WHERE id = 1")
    assert_equal(stack, "t")
    assert matches(stack, "t")
    if capture == "poll":
        reconciled = "SELECT state#>'{poll,reconciled_at}' FROM bq_cdc.table_state"
        before = stack.value(reconciled)
        until(lambda: stack.sync() or stack.value(reconciled) != before, "a reconciliation")
        assert len(events(stack, "recopy")) == copies
