"""A column that takes a name which an option lists gets that option, unless that could reveal something."""

import pytest
from support import PAIR, add_pair, events, on_pair
from support.choosing import assert_no_secret, hashed, hidden, in_bigquery, paste, refusal, stopped
from support.truth import assert_equal, assert_pair_equal, query

BILL = (
    "CREATE TABLE {t} (id int PRIMARY KEY, amount int, note text); INSERT INTO {t} VALUES (1, 10, 'SECRET')"
)
WIDEN = "ALTER TABLE {t} ADD wider bigint; UPDATE {t} SET wider = amount + 1"
REPLACE = "ALTER TABLE {t} DROP amount; ALTER TABLE {t} RENAME wider TO amount"
TABLE = """CREATE TABLE t (id int PRIMARY KEY, note text, ssn text, at timestamptz);
           ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'plain', 'SECRET', now())"""


def create(stack, options):
    stack.sql(f"{TABLE}; SELECT bq_cdc.add_table('t', {options})")
    stack.sync()


def replace(column, type_name, value):
    return f"""ALTER TABLE t ADD next {type_name}; UPDATE t SET next = {value};
               ALTER TABLE t RENAME {column} TO former_{column}; ALTER TABLE t RENAME next TO {column}"""


def option(stack, name):
    stack.sync()
    return stack.value(f"SELECT {name} FROM bq_cdc.options")


def test_a_column_that_replaces_a_listed_one_is_sent(stack):
    add_pair(stack, BILL, columns="{id,amount}")
    for _ in range(2):
        on_pair(stack, WIDEN)
        assert_pair_equal(stack, "SELECT id, amount FROM {t}")
        on_pair(stack, REPLACE)
        assert_pair_equal(stack, "SELECT id, amount FROM {t}")
    on_pair(stack, "UPDATE {t} SET amount = 99")
    assert_pair_equal(stack, "SELECT id, amount FROM {t}")
    stack.sql("SELECT bq_cdc.compact('history')")
    assert [row["amount"] for row in query(stack, "history_compacted")] == [99]
    assert len(events(stack, "column_replaced")) == 2 * len(PAIR)
    assert "SECRET" not in in_bigquery(stack)


@pytest.mark.parametrize(
    "then",
    [
        "SELECT bq_cdc.alter_table('t', max_staleness => '0')",
        "CREATE TABLE n (LIKE t INCLUDING ALL); INSERT INTO n TABLE t; DROP TABLE t; ALTER TABLE n RENAME TO t",
        "CREATE TABLE n (LIKE t INCLUDING ALL); INSERT INTO n TABLE t; ALTER TABLE t RENAME TO o; ALTER TABLE n RENAME TO t",
    ],
    ids=["call", "rebuild", "swap"],
)
def test_it_is_sent_whatever_follows_before_the_recorder_looks(stack, then):
    create(stack, "columns => '{id, note}'")
    stack.sql(f"{replace('note', 'text', 'upper(note)')}; {then}")
    assert_equal(stack, "t", "SELECT id, note, former_note FROM t")


def test_it_is_sent_if_the_other_was_dropped_and_the_table_is_rebuilt_at_once(stack):
    create(stack, "columns => '{id, note}'")
    stack.sql("""ALTER TABLE t ADD other int, ADD next text; UPDATE t SET next = upper(note);
                 ALTER TABLE t DROP note; ALTER TABLE t RENAME next TO note;
                 CREATE TABLE n (LIKE t INCLUDING ALL); INSERT INTO n TABLE t; DROP TABLE t;
                 CREATE TABLE t (LIKE n INCLUDING ALL); INSERT INTO t TABLE n""")
    assert_equal(stack, "t", "SELECT id, note FROM t")


def test_two_columns_that_were_added_together_take_their_names_one_after_the_other(stack):
    create(stack, "columns => '{id, note, at}'")
    stack.sql("ALTER TABLE t ADD a text DEFAULT 'a', ADD b text DEFAULT 'b'; ALTER TABLE t DROP at")
    stack.sql("ALTER TABLE t DROP note; ALTER TABLE t RENAME a TO note")
    assert_equal(stack, "t", "SELECT id, note FROM t")
    stack.sql("ALTER TABLE t RENAME b TO at; ALTER TABLE t ADD a text DEFAULT 'SECRET'")
    assert_equal(stack, "t", "SELECT id, note, at FROM t")


def test_a_listed_column_that_is_masked_passes_both_on(stack):
    create(stack, """columns => '{id, ssn}', mask => '{"ssn": "sha256"}'""")
    stack.sql(replace("ssn", "text", "ssn || '2'"))
    stack.sync()
    assert [row["ssn"] for row in query(stack, "t")] == [hashed(stack, "SECRET2")]
    assert "SECRET" not in in_bigquery(stack)


def test_the_layout_and_the_types_go_to_the_columns_that_take_the_names(stack):
    create(
        stack, """partition_by => 'month(at)', cluster_by => '{note}', column_types => '{"ssn": "BYTES"}'"""
    )
    for column, type_name, value in [("at", "date", "at"), ("note", "int", "5"), ("ssn", "text", "'new'")]:
        stack.sql(replace(column, type_name, value))
    assert option(stack, "partition_by") == "month(at)" and option(stack, "cluster_by") == ["note"]
    physical = stack.bq.table(stack.table("t")["bq_table"])
    names = dict(stack.sql("SELECT column_name, bq_type FROM bq_cdc.columns"))
    assert (names["ssn"], names["former_ssn"]) == ("BYTES", "STRING")
    fields = {field["name"]: field["type"] for field in physical["schema"]["fields"]}
    assert fields[physical["timePartitioning"]["field"]] == "DATE"
    assert [fields[name] for name in physical["clustering"]["fields"]] in (["INTEGER"], ["INT64"])


def test_a_polled_table_takes_its_key_and_its_cursor_by_name(stack):
    create(stack, "capture => 'poll', cursor_column => 'at', key => '{id}'")
    stack.sql(f"{replace('at', 'timestamptz', 'now()')}; {replace('id', 'bigint', 'id + 10')}")
    stack.sql("ALTER TABLE t DROP former_at, DROP former_id")
    assert_equal(stack, "t")
    stack.sql("UPDATE t SET note = 'later', at = now()")
    assert_equal(stack, "t")
    assert (option(stack, "key"), option(stack, "cursor_column")) == (["id"], "at")


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t RENAME ssn TO note",
        "ALTER TABLE t ADD note text GENERATED ALWAYS AS (ssn || '') STORED",
        "ALTER TABLE t RENAME ssn TO x; ALTER TABLE t ADD ssn text DEFAULT 'SECRET'; ALTER TABLE t RENAME ssn TO note",
    ],
    ids=["left out", "generated", "by way of a hidden name"],
)
def test_a_hidden_column_that_takes_a_listed_name_stops_the_table(stack, change):
    create(stack, "columns => '{id, note}'")
    stack.sql(f"ALTER TABLE t RENAME note TO former; {change}")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.3 s')")
    hint = stopped(stack, "t", 'the name "note"')["hint"]
    assert 'the name "note"' in refusal(stack, "SELECT bq_cdc.verify('t')")[1]
    paste(stack, hint)
    assert hidden(stack)["t"]["note"] == "exclude"
    assert_no_secret(stack)
    stack.sql("SELECT bq_cdc.alter_table('t', reveal => '{note}')")
    assert_equal(stack, "t", "SELECT id, former, note FROM t")


def test_a_table_that_has_stopped_so_goes_on_with_nothing_lost_once_the_rename_is_undone(stack):
    create(stack, "'append_only', columns => '{id, note}'")
    swap = "ALTER TABLE t RENAME note TO x; ALTER TABLE t RENAME ssn TO note; ALTER TABLE t RENAME x TO ssn"
    stack.sql(swap)
    stopped(stack, "t", 'the name "note"')
    stack.sql(f"INSERT INTO t VALUES (2, 'plain', 'SECRET'); {swap}")
    assert_equal(stack, "t", "SELECT id, note FROM t")
    assert stack.table("t")["generation"] == 0
    assert_no_secret(stack)


def test_a_column_that_takes_a_name_in_the_filter_stops_the_table_until_the_filter_is_given_again(stack):
    create(stack, "row_filter => $$note = 'plain'$$")
    stack.sql("INSERT INTO t VALUES (2, 'other')")
    stack.sql(replace("note", "text", "'plain'"))
    assert "row_filter" in stopped(stack, "t", 'the name "note"')["hint"]
    assert [row["id"] for row in query(stack, "t")] == [1]
    stack.sql("SELECT bq_cdc.alter_table('t', row_filter => $$note = 'plain'$$)")
    assert_equal(stack, "t")
