"""What a compacted table holds, and what its jobs read."""

import random
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from support import add, bag, wait_for_state
from support.compaction import (
    add_history,
    assert_compacts,
    base,
    compact,
    history,
    is_equal,
    jobs,
    oldest_read,
    shown,
)
from support.faults import (
    ABSENT_STANDBY,
    OUTAGE,
    PATIENT,
    SMALL_RANGES,
    commit_on_another_day,
    held_copy,
    vacuumed_values,
    wait_for_rows,
)

from harness.wait import until


def micros(moment):
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


def fields(stack, table="t"):
    found = stack.bq.table(f"{table}_compacted")["schema"]["fields"]
    return [field["name"] for field in found if not field["name"].startswith("_etl_")]


def test_a_call_merges_what_is_new_and_nothing_new_takes_no_job(stack):
    history(stack)
    stack.sql("COMMENT ON COLUMN t.v IS 'a value'")
    assert assert_compacts(stack)["outcome"] == "compacted"
    table = stack.bq.table("t_compacted")
    assert table["labels"]["bq_cdc_source"] == stack.bq.table("t")["labels"]["bq_cdc_source"]
    assert table["clustering"]["fields"] == ["id"]
    assert table["schema"]["fields"][1]["description"] == "a value"

    stack.sql(
        "UPDATE t SET v = NULL WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (4, 4), (5, 5)"
    )
    stack.sql("UPDATE t SET id = 30 WHERE id = 3; DELETE FROM t WHERE id = 5")
    until(lambda: shown(stack)["state"] == "behind", "the view to show the backlog")
    assert assert_compacts(stack)["affected_rows"] == 5
    assert (shown(stack)["state"], shown(stack)["rows"]) == ("current", 5)
    first_change = min(row["_etl_source_timestamp"] for row in stack.history("t")[3:])
    assert oldest_read(jobs(stack)[-1]) == micros(first_change)
    assert max(map(len, stack.pg.run("psql", "-c", "TABLE bq_cdc.compactions").splitlines())) <= 80

    before = stack.emulator.jobs()
    stack.sql("CREATE TABLE other AS SELECT 1")
    assert compact(stack) == {
        "table_name": "public.t", "outcome": "unchanged", "affected_rows": 0, "error": None, "hint": None,
    }  # fmt: skip
    stack.sidecar.kill()
    stack.sidecar.start()
    assert compact(stack)["outcome"] == "unchanged"
    assert stack.emulator.jobs() == before

    # A job that read the history from its start would take this up.
    name = f"{stack.bq.project}.{stack.bq.dataset}.t"
    assert stack.emulator.tamper(f"UPDATE `{name}` SET v = -1 WHERE id = 4") == 1
    stack.sql("INSERT INTO t VALUES (6, 6)")
    assert assert_compacts(stack)["affected_rows"] == 1


def test_a_commit_that_is_older_than_those_before_it_is_not_pruned(stack):
    history(stack)
    assert_compacts(stack)
    stack.sql("INSERT INTO t VALUES (4, 4)")
    commit_on_another_day(stack, -40, "INSERT INTO t VALUES (5, 5)")
    stack.sync()
    long_ago = stack.history("t")[-1]["_etl_source_timestamp"]
    assert long_ago < datetime.now(UTC) - timedelta(days=39)
    # The slot has passed the commit, so only what is stored tells of it.
    stack.sidecar.kill()
    stack.sidecar.start()
    assert_compacts(stack)
    assert oldest_read(jobs(stack)[-1]) == micros(long_ago)

    stack.sql("INSERT INTO t VALUES (6, 6)")
    assert_compacts(stack)
    assert oldest_read(jobs(stack)[-1]) == micros(stack.history("t")[-1]["_etl_source_timestamp"])
    stack.bq.delete("t_compacted")
    assert_compacts(stack)
    assert oldest_read(jobs(stack)[-1]) == micros(long_ago)


def test_a_truncate_empties_the_table_and_an_empty_source_gives_an_empty_one(stack):
    history(stack)
    history(stack, "empty", rows=0)
    assert_compacts(stack)
    assert_compacts(stack, "empty")
    for statements in [
        "INSERT INTO t VALUES (7, 7); TRUNCATE t; INSERT INTO t VALUES (1, 8), (2, 8);"
        "TRUNCATE t; INSERT INTO t VALUES (2, 9)",
        "TRUNCATE t",
        "INSERT INTO t VALUES (1, 1)",
        "TRUNCATE t; INSERT INTO t VALUES (3, 3)",
        "DELETE FROM t",
    ]:
        stack.sql(statements)
        assert assert_compacts(stack)["outcome"] == "compacted"
    assert base(stack) == []


def test_a_new_generation_counts_only_once_its_late_rows_are_in(make_stack):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text) WITH (fillfactor = 10, autovacuum_enabled = off)")
    stack.sql("INSERT INTO t SELECT g, repeat('x', 200) FROM generate_series(1, 60) g")
    add_history(stack, options="compact_every => '1 s'")
    until(lambda: is_equal(stack), "the first compaction")
    before = bag(base(stack))
    # The rewrite changes every value without a row event.
    with held_copy(stack, after_ranges=2):
        stack.sql("ALTER TABLE t ALTER v TYPE text USING repeat('y', 200)")
    stack.sql("DELETE FROM t WHERE id = 60")
    until(lambda: any(row["_etl_change_type"] == "DELETE" for row in stack.physical("t")), "the change")
    with pytest.raises(psycopg.errors.QueryCanceled):
        stack.sql("SET LOCAL statement_timeout = '2 s'; SELECT bq_cdc.compact('t')")
    assert len(jobs(stack)) == 1 and bag(base(stack)) == before
    assert shown(stack)["state"] == "behind"

    stack.emulator.clear_faults()
    until(lambda: is_equal(stack), "the new generation")
    (opening,) = [row for row in stack.physical("t") if row["_etl_change_type"] == "RESYNC"]
    assert oldest_read(jobs(stack)[-1]) == micros(opening["_etl_source_timestamp"])


def test_half_a_transaction_is_not_compacted(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    add_history(stack)
    stack.sql("INSERT INTO t VALUES (0, 'whole')")
    stack.sync()
    stack.emulator.inject("append", OUTAGE, skip=1, times=None)
    stack.sql("INSERT INTO t SELECT g, repeat('x', 100000) FROM generate_series(1, 60) g")
    wait_for_state(stack, "t", "error")
    assert 1 < len(stack.physical("t")) < 61
    result = compact(stack)
    assert result["outcome"] == "partial" and "the history is behind" in result["error"]
    assert [row["id"] for row in base(stack)] == [0]
    assert compact(stack)["outcome"] == "partial" and len(jobs(stack)) == 1

    stack.emulator.clear_faults()
    stack.sync()
    assert_compacts(stack)


def test_a_large_value_that_is_gone_comes_from_the_base_table_across_key_changes(make_stack):
    stack = make_stack(ABSENT_STANDBY)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, n int, big text) WITH (autovacuum_enabled = off)")
    stack.sql("ALTER TABLE t ALTER big SET STORAGE EXTERNAL")
    stack.sql("INSERT INTO t SELECT g, 0, repeat(g::text, 5000) FROM generate_series(1, 2) g")
    add_history(stack, options="compact_every => '1 s'")
    assert_compacts(stack)
    stack.sidecar.stop()
    stack.sql(
        "UPDATE t SET n = 1 WHERE id = 1; UPDATE t SET id = 3 WHERE id = 2; UPDATE t SET id = 4 WHERE id = 3"
    )
    expected = bag(stack.rows("SELECT * FROM t"))
    with vacuumed_values(stack):
        until(lambda: bag(base(stack)) == expected, "the base table to have the carried values")
        assert sum(row["_etl_unchanged"] == ["big"] for row in stack.physical("t")) == 3
    assert_compacts(stack)


def test_the_table_follows_schema_changes_from_its_own_rows(stack):
    history(stack)
    assert_compacts(stack)
    labels = {**stack.bq.table("t_compacted")["labels"], "team": "data"}
    stack.bq.request("PATCH", f"datasets/{stack.bq.dataset}/tables/t_compacted", json={"labels": labels})
    stack.sql("ALTER TABLE t ADD plain text")
    assert assert_compacts(stack)["outcome"] == "unchanged"
    for statements in [
        "UPDATE t SET plain = 'p' WHERE id = 1",
        "ALTER TABLE t ADD filled text DEFAULT 'it''s'; UPDATE t SET filled = NULL WHERE id = 2",
        "ALTER TABLE t RENAME plain TO x; ALTER TABLE t RENAME filled TO plain;"
        "ALTER TABLE t RENAME x TO filled",
        "DELETE FROM t WHERE id = 3; ALTER TABLE t DROP v, ADD v bool; INSERT INTO t VALUES (9)",
        'ALTER TABLE t RENAME id TO "select"',
    ]:
        stack.emulator.advance(10)
        stack.sql(statements)
        assert_compacts(stack)
        assert (
            "_etl_change_sequence_number >=" in jobs(stack)[-1]["sql"]
            or "`t` AS h" not in jobs(stack)[-1]["sql"]
        )
    assert fields(stack) == ["select", "filled", "plain", "v"]
    table = stack.bq.table("t_compacted")
    assert table["clustering"]["fields"] == ["select"] and table["labels"]["team"] == "data"
    assert not [name for name in stack.bq.tables() if name.endswith("__next")]

    stack.sql("ALTER TABLE t ALTER v TYPE int USING 7")
    assert_compacts(stack)


def test_keys_and_values_that_bigquery_cannot_hold_stay_apart(stack):
    stack.sql("CREATE TABLE t (k jsonb, f float8, n numeric, b bytea, PRIMARY KEY (k, f))")
    stack.sql(r"INSERT INTO t VALUES ('1e400', 'NaN', 'NaN', '\x00ff'), ('2e400', 'NaN', 1.5, NULL)")
    add_history(stack)
    compact(stack)
    stack.sql("UPDATE t SET n = 0.12345678901234567890123456789012345678 WHERE k = '2e400'")
    stack.sql("INSERT INTO t VALUES ('{\"a\": [1]}', 0.1, -1, '')")
    assert compact(stack)["affected_rows"] == 2
    rows = [repr({name: row[name] for name in ["k", "f", "n", "b", "_etl_exact"]}) for row in base(stack)]
    assert sorted(rows) == sorted(map(repr, stack.bq.query("SELECT * FROM t_current"))) and len(rows) == 3


def test_the_users_layout_is_followed_and_too_many_partitions_become_larger_ones(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, at date, region text)")
    stack.sql("INSERT INTO t VALUES (0, '1990-01-01', 'eu')")
    add_history(stack, options="partition_by => 'at', cluster_by => '{region}'")
    assert_compacts(stack)
    table = stack.bq.table("t_compacted")
    assert (table["timePartitioning"], table["clustering"]) == (
        {"type": "DAY", "field": "at"},
        {"fields": ["region"]},
    )

    # The partition that the row leaves is one, and NULL is another.
    stack.sql("UPDATE t SET at = NULL")
    stack.sql("INSERT INTO t SELECT g, date '2000-01-01' + g, 'us' FROM generate_series(1, 3999) g")
    assert_compacts(stack)
    assert stack.bq.table("t_compacted")["timePartitioning"] == {"type": "MONTH", "field": "at"}
    assert "partitioned by month" in stack.value("SELECT problem FROM bq_cdc.problems")

    stack.sql("SELECT bq_cdc.alter_table('t', partition_by => 'month(at)')")
    until(lambda: not stack.sql("TABLE bq_cdc.problems"), "the warning to go")


def test_the_schedule_follows_a_random_workload_and_rests_with_it(stack):
    history(stack, rows=10, options="compact_every => '1 s'")
    choose = random.Random(7)
    while len(jobs(stack)) < 4:
        one, other = choose.sample(range(20), 2)
        stack.sql(
            choose.choice(
                [
                    f"INSERT INTO t VALUES ({one}, 0) ON CONFLICT (id) DO UPDATE SET v = t.v + 1",
                    f"DELETE FROM t WHERE id = {one}",
                    f"DELETE FROM t WHERE id = {other}; UPDATE t SET id = {other} WHERE id = {one}",
                ]
            )
        )
        stack.sync()
    until(lambda: shown(stack)["state"] == "current" and is_equal(stack), "the schedule to catch up")
    assert shown(stack)["every"] == timedelta(seconds=1)
    before, looks = len(stack.emulator.jobs()), stack.emulator.stats()["calls"]["tables.get"]
    until(
        lambda: stack.emulator.stats()["calls"]["tables.get"] >= looks + 4, "two more turns of the schedule"
    )
    assert len(stack.emulator.jobs()) == before


def test_what_cannot_be_compacted_is_refused(stack):
    stack.sql(
        "CREATE TABLE mirror (id int PRIMARY KEY); CREATE TABLE keyless (id int UNIQUE);"
        "CREATE TABLE stranger ()"
    )
    add(stack, "mirror", sync=False)
    add_history(stack, "keyless")
    for arguments, state, words in [
        ("'mirror'", "55000", "current_state"),
        ("'keyless'", "55000", "no key"),
        ("'stranger'", "42704", "not been added"),
        ("NULL", "22004", "must name"),
    ]:
        with pytest.raises(psycopg.Error) as refusal:
            stack.sql(f"SELECT bq_cdc.compact({arguments})")
        assert refusal.value.sqlstate == state and words in refusal.value.diag.message_detail
        assert refusal.value.diag.message_hint
    assert stack.sql("SELECT * FROM bq_cdc.compact()") == []

    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    with pytest.raises(psycopg.errors.ActiveSqlTransaction):
        stack.sql("SELECT bq_cdc.add_table('t', 'append_only'); SELECT bq_cdc.compact('t')")
    add_history(stack)
    stack.sync()
    stack.bq.query("CREATE TABLE t_compacted AS SELECT 1 AS theirs")
    assert "was not made by bq_cdc" in compact(stack)["error"]
    assert "was not made by bq_cdc" in stack.notices[-1].message_detail
    assert base(stack) == [{"theirs": 1}]
    stack.sql("INSERT INTO t VALUES (1)")
    wait_for_rows(stack, "t", 1)

    stack.bq.delete("t_compacted")
    stack.sql("SELECT bq_cdc.pause('t')")
    assert compact(stack)["error"] == "the table is paused"
    stack.sql("SELECT bq_cdc.resume('t')")
    assert_compacts(stack)


def test_an_administrator_compacts_only_the_tables_that_it_may_read(stack):
    history(stack, "open")
    history(stack, "secret")
    stack.sql("CREATE ROLE keeper; SELECT bq_cdc.grant_admin('keeper'); GRANT SELECT ON open TO keeper")
    stack.sql("SET ROLE keeper")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        compact(stack, "secret")
    assert stack.sql("SELECT table_name, outcome FROM bq_cdc.compact()") == [("public.open", "compacted")]
    assert stack.sql("SELECT table_name, state FROM bq_cdc.compactions") == [("open", "current")]
