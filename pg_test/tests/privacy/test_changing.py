"""A call reveals only what it names, and what is hidden later is not left behind unasked."""

from contextlib import closing

import pytest
from support import PAIR, add_pair, error_of, events, generations, on_pair, shown
from support.choosing import assert_no_secret, hashed, hidden, in_bigquery, paste, refusal, said

from harness.bigquery import BigQuery
from harness.destination import Destination
from harness.relay import overheard
from harness.stack import MODES
from harness.wait import until

TABLE = """CREATE TABLE {t} (id int PRIMARY KEY, email text, ssn text, phone text, note text);
           INSERT INTO {t} VALUES (1, 'SECRET-a', 'SECRET-b', '555', 'plain')"""
MASKS = """mask => '{"email": "sha256"}', exclude_columns => '{ssn}'"""
HIDDEN = {"email": "sha256", "ssn": "exclude"}


@pytest.fixture
def masked(stack):
    stack.sql(TABLE.replace("{t}", "t") + f"; SELECT bq_cdc.add_table('t', {MASKS})")
    stack.sync()
    return stack


def test_hiding_one_more_column_is_refused_and_the_hint_has_the_joined_lists(masked):
    for arguments in ("""mask => '{"phone": "null"}', exclude_columns => '{}'""", "mask => '{}'"):
        assert "would reveal" in refusal(masked, f"SELECT bq_cdc.alter_table('t', {arguments})")[1]
    paste(
        masked, error_of(masked, "SELECT bq_cdc.alter_table('t', exclude_columns => '{phone}')").message_hint
    )
    assert hidden(masked) == {"t": {**HIDDEN, "phone": "exclude"}}
    assert_no_secret(masked)


def test_reveal_and_reset_send_what_they_name_and_nothing_else(masked):
    assert "does not have" in refusal(masked, "SELECT bq_cdc.alter_table('t', reveal => '{sn}')")[1]
    masked.sql("SELECT bq_cdc.alter_table('t', exclude_columns => '{phone}', reveal => '{ssn}')")
    assert shown(masked, "t") == [
        {"id": 1, "email": hashed(masked, "SECRET-a"), "ssn": "SECRET-b", "note": "plain"}
    ]
    masked.sql("SELECT bq_cdc.alter_table('t', reset => '{mask}')")
    assert hidden(masked) == {"t": {"phone": "exclude"}}
    assert events(masked, "revealed") == ["ssn.", "email."]


@pytest.mark.parametrize("given", ["", f", {MASKS}"], ids=["omitted", "repeated"])
def test_the_hint_for_another_mode_has_the_whole_spec(masked, given):
    hint = error_of(masked, f"SELECT bq_cdc.add_table('t', 'append_only'{given})").message_hint
    assert "exclude_columns => '{ssn}'" in hint and '"email":"sha256"' in hint
    paste(masked, hint)
    assert masked.table("t")["write_mode"] == "append_only"
    assert_no_secret(masked)


def test_every_other_hint_that_adds_a_table_has_the_whole_spec(stack):
    stack.sql(TABLE.replace("{t}", "t") + "; SELECT bq_cdc.add_table('t', columns => '{id, note}')")
    stack.sql("CREATE TABLE keyless AS TABLE t; CREATE VIEW v AS TABLE t")
    for name in ("clashing", "unparted"):
        stack.sql(TABLE.replace("{t}", name))
    for arguments in ("'keyless'", "'clashing', bq_name => 't'", "'unparted', keep_detached => true"):
        paste(stack, error_of(stack, f"SELECT bq_cdc.add_table({arguments}, {MASKS})").message_hint)
    stack.notices.clear()
    stack.sql(f"SELECT bq_cdc.plan('v', {MASKS})")
    paste(stack, stack.notices[0].message_hint)
    assert list(hidden(stack).values()).count(HIDDEN) == 4
    assert_no_secret(stack)


def test_a_table_that_is_removed_and_added_again_hides_what_it_hid(masked):
    masked.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    assert "inherits" in said(masked, "SELECT bq_cdc.add_table('t')")
    assert "skipping" in said(masked, "SELECT bq_cdc.add_table('t')")
    assert_no_secret(masked)
    masked.sql("SELECT bq_cdc.remove_table('t'); SELECT bq_cdc.add_table('t', reveal => '{email}')")
    assert hidden(masked) == {"t": {"ssn": "exclude"}}


def test_a_column_that_is_generated_from_a_hidden_one_is_left_out_unless_it_is_named(stack):
    generated = "text GENERATED ALWAYS AS (upper({})) STORED"
    add_pair(
        stack,
        TABLE + "; ALTER TABLE {t} ADD loud " + generated.format("email"),
        exclude_columns=["email", "ssn"],
    )
    on_pair(
        stack, f"ALTER TABLE {{t}} ADD digits {generated.format('ssn')}, ADD fine {generated.format('note')}"
    )
    # Without its expression, a column keeps its values.
    on_pair(
        stack,
        f"ALTER TABLE {{t}} ADD kept {generated.format('ssn')}; ALTER TABLE {{t}} ALTER kept DROP EXPRESSION",
    )
    on_pair(stack, "INSERT INTO {t} VALUES (2, 'SECRET-c', 'SECRET-d')")
    assert_no_secret(stack)
    assert shown(stack, "mirror")[0] == {"id": 1, "phone": "555", "note": "plain", "fine": "PLAIN"}
    stack.sql("""SELECT bq_cdc.alter_table('mirror', mask => '{"digits": "sha256"}', reveal => '{loud}')""")
    row = shown(stack, "mirror")[0]
    assert (row["loud"], row["digits"], "kept" in row) == ("SECRET-A", hashed(stack, "SECRET-B"), False)


@pytest.mark.parametrize("options", [*(f"'{mode}'" for mode in MODES), "capture => 'full'"])
def test_a_pattern_covers_a_later_column_from_its_first_row_and_under_any_later_name(make_stack, options):
    stack = make_stack({"max_prepared_transactions": 1})
    with overheard(stack) as heard:
        stack.sql(TABLE.replace("{t}", "t"))
        stack.sql(
            f"""SELECT bq_cdc.add_table('t', {options}, hide => '{{"%token%": "exclude", "EMAIL": "sha256", "ss_": "null"}}')"""
        )
        stack.sync()
        stack.sql("""ALTER TABLE t ADD "API_Token" text DEFAULT 'SECRET-c'; INSERT INTO t (id) VALUES (2)""")
        stack.sql("""BEGIN; ALTER TABLE t ADD token2 text; UPDATE t SET token2 = 'SECRET-d';
                     ALTER TABLE t RENAME token2 TO x; UPDATE t SET note = 'plain again'; PREPARE TRANSACTION 'p'""")
        stack.sql("COMMIT PREPARED 'p'")
        stack.sql("REINDEX TABLE bq_cdc.catalog_changes; INSERT INTO t (id, x) VALUES (3, 'SECRET-e')")
        expected = {"email": "sha256", "ssn": "null", "API_Token": "exclude", "x": "exclude"}
        assert hidden(stack) == {"t": expected}
        stack.sql("SELECT bq_cdc.alter_table('t', dataset => %s), bq_cdc.resync('t')", [stack.bq.dataset])
        assert hidden(stack) == {"t": expected}
        assert stack.value("SELECT matches FROM bq_cdc.verify('t')")
        assert_no_secret(stack)
        assert not any(b"SECRET" in record for record in heard)
    assert (
        "%token%"
        in refusal(stack, """SELECT bq_cdc.alter_table('t', hide => '{"email": "null", "ss_": "null"}')""")[1]
    )


@pytest.mark.parametrize(
    "change", [MASKS + ", row_filter => 'id > 0'", """hide => '{"email": "null", "ssn": "null"}'"""]
)
@pytest.mark.parametrize(
    "call", ["alter_table('t'", "remove_table('t'); SELECT bq_cdc.add_table('t', 'append_only'"]
)
def test_hiding_more_of_a_history_takes_old_rows(stack, call, change):
    stack.sql(
        TABLE.replace("{t}", "t") + "; SELECT bq_cdc.add_table('t', 'append_only', compact_every => '1 day')"
    )
    stack.sync()
    stack.sql("SELECT bq_cdc.compact('t')")
    sqlstate, words = refusal(stack, f"SELECT bq_cdc.{call}, {change})")
    assert sqlstate == "55000" and "old_rows => 'keep'" in words and "old_rows => 'delete'" in words
    stack.sidecar.stop()
    stack.sql(f"SELECT bq_cdc.{call}, {change}, old_rows => ' Delete')")
    stack.sql("INSERT INTO t VALUES (2, 'SECRET-c', 'SECRET-d')")
    stack.sidecar.start()
    assert_no_secret(stack)
    assert stack.bq.query("SELECT id FROM t_versions ORDER BY id") == [{"id": 1}, {"id": 2}]
    assert "nothing is deleted" in said(
        stack, f"SELECT bq_cdc.alter_table('t', {change}, old_rows => 'delete')"
    )


def test_old_rows_can_be_kept_and_a_new_filter_takes_them_too(stack):
    add_pair(stack, TABLE)
    assert "old_rows" in refusal(stack, "SELECT bq_cdc.alter_table('history', row_filter => 'id > 1')")[1]
    assert "stay as they are" in said(
        stack, f"SELECT bq_cdc.alter_table('history', {MASKS}, old_rows => 'keep')"
    )
    stack.sync()
    assert [row["email"] for row in stack.history("history") if row["id"]] == [
        "SECRET-a",
        hashed(stack, "SECRET-a"),
    ]


def test_a_mirror_that_moves_and_hides_more_leaves_no_clear_copy_behind(stack):
    stack.sql(TABLE.replace("{t}", "t") + "; SELECT bq_cdc.add_table('t')")
    stack.sync()
    assert "will be deleted" in said(stack, f"SELECT bq_cdc.alter_table('t', bq_name => 'moved', {MASKS})")
    assert_no_secret(stack)


def test_another_filter_deletes_no_earlier_place_unasked(stack):
    stack.sql(TABLE.replace("{t}", "t") + "; SELECT bq_cdc.add_table('t', row_filter => 'id > 10')")
    stack.sql("SELECT bq_cdc.alter_table('t', bq_name => 'moved')")
    assert "old_rows" in refusal(stack, "SELECT bq_cdc.alter_table('t', row_filter => 'id > 0')")[1]


def test_drop_data_deletes_all_that_a_table_wrote_anywhere(stack):
    stack.sql(TABLE.replace("{t}", "t"))
    project, dataset = stack.bq.project, stack.bq.dataset
    for call in (
        "add_table('t')",
        "alter_table('t', bq_name => 'moved')",
        "remove_table('t'), bq_cdc.add_table('t', 'append_only', 'log')",
        f"set_destination('{project}', 'second')",
        "set_destination('another-project', 'third')",
    ):
        stack.sql(f"SELECT bq_cdc.{call}")
        stack.sync()
    assert {"t", "moved", "log"} <= set(stack.bq.tables())
    stack.sql("SELECT bq_cdc.remove_table('t')")
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true)")
    until(lambda: not stack.sql("TABLE bq_cdc.errands"), "the deletions to be done")
    assert len(events(stack, "data_dropped")) == 5
    for stack.bq.dataset in (dataset, "second"):
        assert stack.bq.tables() == []
    third = Destination("another-project", "third", stack.emulator.rest_url, None, None, live=False)
    with closing(BigQuery(third)) as other:
        assert other.tables() == []


@pytest.mark.parametrize("options", ["'current_state'", "capture => 'poll', cursor_column => 'id'"])
def test_a_dropped_column_leaves_a_mirrors_table(stack, options):
    stack.sql(TABLE.replace("{t}", "t") + f"; SELECT bq_cdc.add_table('t', {options})")
    stack.sync()
    assert "SECRET" in in_bigquery(stack)
    stack.sql("ALTER TABLE t DROP email, DROP ssn")
    stack.sync()
    assert_no_secret(stack)


def test_a_history_is_not_copied_again_for_a_dropped_column(stack):
    add_pair(stack, TABLE)
    on_pair(stack, "ALTER TABLE {t} DROP email")
    assert dict(zip(PAIR, generations(stack), strict=True)) == {"mirror": 1, "history": 0}


@pytest.mark.parametrize(
    "call",
    [
        "pause('t')",
        "pause()",
        "remove_table('t')",
        "alter_table('t', row_filter => 'id > 0')",
        "remove_schema('public')",
    ],
)
def test_a_call_after_which_less_is_sent_cannot_be_prepared(make_stack, call):
    stack = make_stack({"max_prepared_transactions": 1}, start_sidecar=False)
    stack.sql(TABLE.replace("{t}", "t") + "; SELECT bq_cdc.add_schema('public')")
    sqlstate, words = refusal(stack, f"BEGIN; SELECT bq_cdc.{call}; PREPARE TRANSACTION 'p'")
    assert sqlstate == "0A000" and "cannot PREPARE" in words
    stack.sql("BEGIN; ALTER TABLE t RENAME note TO remark; PREPARE TRANSACTION 'p'")
    stack.sql("COMMIT PREPARED 'p'")
