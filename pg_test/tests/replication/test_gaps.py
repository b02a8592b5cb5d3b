"""A history says so when it does not know a time, and deleting a person's rows from it harms no others."""

import pytest
from support import add, events
from support.compaction import assert_compacts
from support.truth import assert_equal, query
from support.verifying import tamper

from harness.bigquery import BigQueryError


def now(stack):
    return stack.value("SELECT clock_timestamp()::text")


def balances(stack, time):
    rows = stack.bq.query(f"SELECT balance FROM {stack.bq.dataset}.t_as_of(TIMESTAMP '{time}')")
    return sorted(row["balance"] for row in rows)


def assert_unknown(stack, time, words):
    for rest in ("", "WHERE balance = 12345"):
        with pytest.raises(BigQueryError, match=f"does not know this table at that time.*{words}"):
            stack.bq.query(f"SELECT COUNT(*) FROM {stack.bq.dataset}.t_as_of(TIMESTAMP '{time}') {rest}")


def problems(stack):
    return [problem for (problem,) in stack.sql("SELECT problem FROM bq_cdc.problems")]


@pytest.fixture
def account(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY, balance int) PARTITION BY LIST (id);
                 CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1, 100)""")
    return stack


@pytest.mark.parametrize("rows", [[100], []])
def test_the_time_before_the_first_copy_is_an_error(account, rows):
    account.sql("DELETE FROM t WHERE %s", [not rows])
    before = now(account)
    add(account, "t", "append_only")
    assert_unknown(account, before, "knows it from 20")
    assert balances(account, now(account)) == rows


def test_the_time_between_a_removal_and_a_new_start_is_an_error_and_a_problem(account):
    add(account, "t", "append_only")
    known = now(account)
    account.sql("UPDATE t SET balance = 90")
    account.sql("SELECT bq_cdc.remove_table('t')")
    account.sql("UPDATE t SET balance = 0")
    unknown = now(account)
    account.sql("UPDATE t SET balance = 50")
    add(account, "t", "append_only")
    assert (balances(account, known), balances(account, now(account))) == ([100], [50])
    assert_unknown(account, unknown, "until 20.* and from 20")
    assert len(events(account, "gap")) == 1
    (problem,) = problems(account)
    assert "lacks the changes" in problem
    account.sidecar.stop()
    account.sql("""UPDATE bq_cdc.table_state
                   SET state = jsonb_set(state, '{gap_ended}', to_jsonb((state->'gap_ended')::int8 - 7 * 86400e6::int8))""")
    account.sidecar.start()
    account.sync()
    assert problems(account) == []


def test_a_copy_that_was_only_asked_for_leaves_no_gap(account):
    add(account, "t", "append_only")
    before = now(account)
    account.sql("SELECT bq_cdc.resync('t')")
    account.sync()
    assert (balances(account, before), problems(account)) == ([100], [])


@pytest.mark.parametrize(
    ("change", "after"),
    [
        ("ALTER TABLE t ALTER balance TYPE int USING balance + 1", [101]),
        (
            "CREATE TABLE t_2 (LIKE t); INSERT INTO t_2 VALUES (2, 5); ALTER TABLE t ATTACH PARTITION t_2 DEFAULT",
            [5, 100],
        ),
    ],
    ids=["rewrite", "attach"],
)
def test_the_time_from_a_change_without_rows_to_its_copy_is_an_error(account, change, after):
    add(account, "t", "append_only")
    account.sql("SELECT bq_cdc.pause()")
    known = now(account)
    account.sql(change)
    unknown = now(account)
    account.sql("SELECT bq_cdc.resume()")
    account.sync()
    assert (balances(account, known), balances(account, now(account))) == ([100], after)
    assert_unknown(account, unknown, "until 20")


def test_a_dropped_partitions_rows_end_at_its_commit(account):
    add(account, "t", "append_only")
    account.sql("SELECT bq_cdc.pause()")
    before = now(account)
    account.sql("DROP TABLE t_1")
    after = now(account)
    account.sql("SELECT bq_cdc.resume()")
    account.sync()
    assert (balances(account, before), balances(account, after)) == ([100], [])


def test_deleting_one_persons_rows_leaves_the_others_in_their_generation(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'old'), (2, 'old')")
    add(stack, "t", "append_only")
    stack.sql("ALTER TABLE t ALTER v TYPE text USING 'new'")
    stack.sync()
    tamper(stack, "t", "DELETE FROM {t} WHERE id = 2")
    assert [(row["id"], row["v"]) for row in query(stack, "t_current")] == [(1, "new")]


ATTACH = """CREATE TABLE t_2 (LIKE t); INSERT INTO t_2 VALUES (2, 200);
            ALTER TABLE t ATTACH PARTITION t_2 FOR VALUES IN (2)"""


@pytest.mark.parametrize(
    ("change", "then"),
    [
        (ATTACH, "DROP TABLE t_2"),
        (ATTACH, "DELETE FROM t_2"),
        ("DROP TABLE t_1", "SELECT bq_cdc.resync('t')"),
    ],
)
def test_a_change_that_is_overtaken_before_its_repair_is_a_gap(account, change, then):
    add(account, "t", "append_only")
    known = now(account)
    account.sidecar.kill()
    account.sql(change)
    unknown = now(account)
    account.sql(then)
    account.sidecar.start()
    assert_equal(account, "t")
    assert_compacts(account, "t")
    assert balances(account, known) == [100]
    assert_unknown(account, unknown, "until 20.* and from 20")
