"""The checks of a table's options, alter_table and remove_table."""

from support import add_pair, assert_in_step, assert_pair_in_step, events, generations, on_pair, shown
from support.choosing import assert_holds, refusal, said

from harness.wait import until

TABLE = """CREATE TABLE {t} (id int PRIMARY KEY, name text, at timestamptz, day date, ratio float8, doc jsonb, n int);
           INSERT INTO {t} VALUES (1, 'a', now(), current_date, 0.5, '1', 7)"""


def test_bad_options_and_layouts_that_bigquery_would_refuse_are_refused_at_the_call(stack):
    stack.sql(TABLE.replace("{t}", "t") + "; CREATE TABLE keyless (at date)")
    for arguments, words in {
        "columns => '{id, nope}'": '"nope", which it does not have',
        "columns => '{id, NULL}'": "without NULL",
        "exclude_columns => '{{name}, {at}}'": "one dimension",
        "columns => '{id}', exclude_columns => '{name}'": "do not go together",
        "mask => '[]'": "JSON object",
        """mask => '{"name": null}'""": '"sha256" or "null"',
        """mask => '{"name": "md5"}'""": 'no mask "md5"',
        """mask => '{"nam": "null"}'""": '"nam", which it does not have',
        """mask => '{"n": "sha256"}', column_types => '{"n": "NUMERIC"}'""": "a hash is a STRING",
        "dataset => 'a.b'": "invalid BigQuery dataset",
        "partition_by => 'name'": "is STRING in BigQuery",
        "partition_by => 'hour(day)'": "is DATE in BigQuery",
        "partition_by => 'week(at)'": "hour, day, month or year",
        "partition_by => 'at', exclude_columns => '{at}'": "not among those that the table sends",
        """partition_by => 'at', mask => '{"at": "null"}'""": "always be NULL",
        """partition_by => 'at', mask => '{"at": "sha256"}'""": "is STRING in BigQuery",
        "cluster_by => '{id, name, at, day, n}'": "up to four",
        "cluster_by => '{id, id}'": "each named once",
        "cluster_by => '{ratio}'": "is FLOAT64 in BigQuery",
        "cluster_by => '{doc}'": "is JSON in BigQuery",
        """cluster_by => '{name}', column_types => '{"name": "BYTES"}'""": "is BYTES in BigQuery",
        "max_staleness => '-1 s'": "between zero and one day",
        "max_staleness => '1 month'": "between zero and one day",
        "compact_every => '1 min'": "for a mirror",
        "'append_only', max_staleness => '1 min'": "for a history",
        "'append_only', compact_every => '0'": "between one second",
    }.items():
        assert words in refusal(stack, f"SELECT bq_cdc.add_table('t', {arguments})")[1], arguments
    for arguments, words in {
        "compact_every => '1 min'": "needs a key",
        "partition_by => 'at'": "needs a key",
        "exclude_columns => '{at}'": "no value to send",
    }.items():
        assert words in refusal(stack, f"SELECT bq_cdc.add_table('keyless', 'append_only', {arguments})")[1]
    assert stack.sql("SELECT * FROM bq_cdc.tables") == []
    assert "10,000 partitions" in said(stack, "SELECT bq_cdc.add_table('t', partition_by => 'DATE(at)')")


def test_names_clash_within_a_dataset_with_those_that_come_with_a_table_too(make_stack):
    stack = make_stack(start_sidecar=False)
    for table in ("a", "b", "c"):
        stack.sql(f"CREATE TABLE {table} (id int PRIMARY KEY)")
    stack.sql("SELECT bq_cdc.add_table('a', 'append_only'), bq_cdc.add_table('b', bq_name => 'x_current')")
    for name in ("a", "a_current", "a_versions", "a_as_of", "a_compacted", "x_current__g0"):
        sqlstate, words = refusal(stack, "SELECT bq_cdc.add_table('c', bq_name => %s)", [name])
        assert sqlstate == "42710" and f'already has the BigQuery name "{name}"' in words
    assert "would also need" in refusal(stack, "SELECT bq_cdc.add_table('c', 'append_only', 'x')")[1]
    assert refusal(stack, "SELECT bq_cdc.alter_table('a', bq_name => 'x')")[0] == "42710"
    assert (
        refusal(stack, "SELECT bq_cdc.add_table('c', bq_name => 'a', dataset => %s)", [stack.bq.dataset])[0]
        == "42710"
    )
    stack.sql("SELECT bq_cdc.add_table('c', bq_name => 'a', dataset => 'elsewhere')")
    assert refusal(stack, "SELECT bq_cdc.alter_table('c', reset => '{dataset}')")[0] == "42710"
    assert refusal(stack, "SELECT bq_cdc.set_destination(%s, 'elsewhere')", [stack.bq.project])[0] == "42710"


def test_alter_table_copies_again_only_if_it_must_and_says_which(stack):
    add_pair(stack, TABLE, row_filter="id > 0", cluster_by=["name"])

    def alter(table, arguments):
        before = stack.table(table)["generation"]
        words = said(stack, f"SELECT bq_cdc.alter_table('{table}', {arguments})")
        stack.sync()
        copies = stack.table(table)["generation"] - before
        assert ("will be copied again" if copies else "needs no new copy") in words
        return copies

    assert alter("mirror", "max_staleness => '15 min', cluster_by => '{n, id}'") == 0
    assert alter("mirror", "row_filter => '(id>0)', reset => '{max_staleness}'") == 0
    assert alter("mirror", "columns => '{id, name, at, day, ratio, doc, n}'") == 0
    assert alter("history", "compact_every => '1 hour', partition_by => 'year(day)'") == 0
    assert alter("mirror", "partition_by => 'day'") == 1
    assert alter("mirror", """mask => '{"name": "null"}', column_types => '{"n": "STRING"}'""") == 1
    assert [(row["name"], row["n"]) for row in shown(stack, "mirror")] == [(None, "7")]

    # What is not named stays, also with a column that has been renamed.
    stack.sql("ALTER TABLE mirror RENAME name TO title; ALTER TABLE mirror RENAME day TO date")
    assert alter("mirror", "max_staleness => '0'") == 0
    assert stack.value("SELECT placement FROM bq_cdc.sources WHERE bq_name = 'mirror'") == {
        "dataset": None, "partition": {"attnum": 4, "granularity": "day"}, "cluster": [7, 1], "max_staleness_s": 0,
        "has_soft_deletes": False,
    }  # fmt: skip
    assert "not among those" in refusal(stack, "SELECT bq_cdc.alter_table('mirror', columns => '{id}')")[1]
    assert alter("mirror", "reset => '{mask, column_types, columns, row_filter, partition_by}'") == 1
    assert_in_step(stack, "mirror")
    assert events(stack, "altered")[0] == "By postgres: cluster_by, max_staleness."

    for arguments in ("reset => '{write_mode}'", "mask => '{}', reset => '{mask}'", "reset => '{NULL}'"):
        assert "invalid reset" in refusal(stack, f"SELECT bq_cdc.alter_table('mirror', {arguments})")[1]
    assert "alter_table" in refusal(stack, "SELECT bq_cdc.add_table('history', 'append_only')")[1]
    before = generations(stack)
    stack.sql(
        "BEGIN; SELECT bq_cdc.alter_table('history', old_rows => 'keep', row_filter => 'false'); ROLLBACK"
    )
    stack.sql("INSERT INTO history (id) VALUES (2)")
    assert generations(stack) == before
    assert_in_step(stack, "history")


def test_a_table_moves_leaves_and_comes_back_and_its_data_goes_only_if_asked(stack):
    add_pair(stack, TABLE)
    assert "stays there" in said(stack, "SELECT bq_cdc.alter_table('mirror', bq_name => 'moved')")
    stack.sql("INSERT INTO mirror (id) VALUES (2)")
    assert [row["id"] for row in shown(stack, "mirror")] == [1, 2]
    assert stack.bq.query("SELECT id FROM mirror") == [{"id": 1}]

    on_pair(stack, "SELECT bq_cdc.remove_table('{t}'); INSERT INTO {t} (id) VALUES (3)")
    stack.sync()
    assert {"history", "moved"} <= set(stack.bq.tables())
    stack.sql(
        "SELECT bq_cdc.add_table('mirror', bq_name => 'moved'), bq_cdc.add_table('history', 'append_only')"
    )
    assert_pair_in_step(stack)

    on_pair(stack, "SELECT bq_cdc.remove_table('{t}', drop_data => true)")
    until(lambda: not stack.sql("SELECT * FROM bq_cdc.errands"), "the removals to be done")
    assert [name for name in stack.bq.tables() if not name.startswith("mirror")] == []
    stack.sql("SELECT bq_cdc.add_table('history', 'append_only', dataset => 'elsewhere', columns => '{id}')")
    stack.sync()
    stack.bq.dataset = "elsewhere"
    assert_holds(stack, "history", "SELECT id FROM history")
