"""What a table hides does not leave through a parent that it inherits from."""

import pytest
from support import PAIR, add, add_pair, on_pair, polled
from support.choosing import assert_no_secret, hidden, in_bigquery, paste, stopped
from support.truth import assert_equal, assert_pair_equal

PARENT = "CREATE TABLE t (id int PRIMARY KEY, ssn text, v text); INSERT INTO t VALUES (1, NULL, 'plain')"
CHILD = "CREATE TABLE child (LIKE t INCLUDING ALL); INSERT INTO child VALUES (2, 'SECRET-a', 'plain')"


def test_the_parents_masks_and_filter_apply_to_its_children(stack):
    add_pair(
        stack,
        """CREATE TABLE {t} (id int PRIMARY KEY, ssn text, v text);
           CREATE TABLE {t}_a (own text DEFAULT 'SECRET-own', v text, ssn text, id int PRIMARY KEY);
           ALTER TABLE {t}_a INHERIT {t};
           INSERT INTO {t}_a (id, ssn, v) VALUES (1, 'SECRET-a', 'plain'), (-1, NULL, 'SECRET-b')""",
        mask='{"ssn": "null"}',
        row_filter="id > 0",
    )
    on_pair(stack, "INSERT INTO {t}_a (id, ssn, v) VALUES (2, 'SECRET-c', 'plain'), (-2, NULL, 'SECRET-d')")
    on_pair(stack, "UPDATE {t} SET id = -3 WHERE id = 1")
    assert_pair_equal(stack, "SELECT id, NULL AS ssn, v FROM {t} WHERE id > 0")
    assert all(stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table]) for table in PAIR)
    assert_no_secret(stack)


@pytest.mark.parametrize("option", ["exclude_columns => '{ssn}'", "row_filter => 'id < 2'"])
@pytest.mark.parametrize(
    "way", ["write_mode => 'current_state'", "write_mode => 'append_only'", "capture => 'full'"]
)
def test_a_child_that_hides_more_stops_its_new_grandparent(stack, option, way):
    stack.sql(f"""{PARENT}; {CHILD}; CREATE TABLE middle (LIKE t INCLUDING ALL); ALTER TABLE child INHERIT middle;
                  SELECT bq_cdc.add_table('t', {way}), bq_cdc.add_table('child', {option})""")
    stack.sync()
    stack.sql("ALTER TABLE middle INHERIT t; INSERT INTO child VALUES (3, 'SECRET-b', 'plain')")
    words = "public.child became its child"
    hint = (polled.failure if "capture" in way else stopped)(stack, "t", words)["hint"]
    assert "SECRET" not in in_bigquery(stack)
    paste(stack, hint.replace("')", "', old_rows => 'keep')") if "append_only" in way else hint)
    assert_equal(stack, "t", "SELECT id, v FROM t" if "ssn" in option else "SELECT * FROM t WHERE id < 2")
    assert_no_secret(stack)


@pytest.mark.parametrize("parents", ["t, hider", "hider, t"])
def test_a_child_takes_what_its_other_parent_hides_along(stack, parents):
    stack.sql(f"""{PARENT}; CREATE TABLE hider (LIKE t INCLUDING ALL); CREATE TABLE later (LIKE t INCLUDING ALL);
                  SELECT bq_cdc.add_table('t'), bq_cdc.add_table('hider', exclude_columns => '{{ssn}}')""")
    stack.sync()
    stack.sql(f"""CREATE TABLE child (PRIMARY KEY (id)) INHERITS ({parents}, later);
                  INSERT INTO child VALUES (2, 'SECRET-a', 'plain')""")
    paste(stack, stopped(stack, "t", "public.child became its child")["hint"])
    add(stack, "later")
    assert hidden(stack) == {name: {"ssn": "exclude"} for name in ("t", "hider", "later")}
    assert_no_secret(stack)


def test_a_childs_hidden_column_stays_hidden_when_the_parent_gains_it(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, v text);
                 CREATE TABLE child (ssn text, PRIMARY KEY (id)) INHERITS (t);
                 INSERT INTO child VALUES (1, 'plain', 'SECRET-a');
                 SELECT bq_cdc.add_table('child', exclude_columns => '{ssn}'); SELECT bq_cdc.add_table('t')""")
    stack.sync()
    stack.sql("ALTER TABLE t ADD ssn text; INSERT INTO child VALUES (2, 'plain', 'SECRET-b')")
    assert_equal(stack, "t", "SELECT id, v FROM t")
    assert_no_secret(stack)


def test_a_removed_table_that_becomes_a_child_waits_for_a_call(stack):
    stack.sql(f"""{PARENT}; CREATE TABLE child (LIKE t INCLUDING ALL); SELECT bq_cdc.add_schema('public');
                  SELECT bq_cdc.remove_table('child')""")
    stack.sync()
    stack.sql("INSERT INTO child VALUES (2, 'SECRET-a'); ALTER TABLE child INHERIT t")
    hint = stopped(stack, "t", "public.child")["hint"]
    assert "SECRET" not in in_bigquery(stack)
    paste(stack, hint)
    assert_equal(stack, "t")


def test_a_childs_column_that_is_generated_from_a_hidden_one_stops_the_table(stack):
    stack.sql(PARENT + "; SELECT bq_cdc.add_table('t', exclude_columns => '{ssn}')")
    stack.sync()
    stack.sql("""CREATE TABLE child (id int PRIMARY KEY, ssn text, v text GENERATED ALWAYS AS (ssn || '!') STORED);
                 INSERT INTO child VALUES (2, 'SECRET-a'); ALTER TABLE child ALTER v DROP EXPRESSION""")
    stack.sql("ALTER TABLE child INHERIT t; UPDATE t SET ssn = NULL")
    stopped(stack, "t", 'column "v" is generated from a hidden one')
    assert "SECRET" not in in_bigquery(stack)
    stack.sql("SELECT bq_cdc.alter_table('t', exclude_columns => '{ssn, v}')")
    assert_equal(stack, "t", "SELECT id FROM t")
    assert "SECRET" not in in_bigquery(stack)
