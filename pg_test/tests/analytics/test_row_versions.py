"""`<name>_versions` has a version for each change of what is sent, and serves joins by date."""

from datetime import UTC, datetime

import pytest
from support import add, assert_in_step
from support.faults import PATIENT, SMALL_RANGES, appended, fill, held_copy

EARLIEST, LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


def versions(stack, order="id, _etl_effective_from, _etl_change_sequence_number"):
    stack.sync()
    return stack.bq.query(f"SELECT * FROM t_versions ORDER BY {order}")


def test_a_join_by_date_finds_one_version_also_before_the_first_copy(stack):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text, secret text); INSERT INTO t VALUES (1, 'a'), (2, 'b')"
    )
    stack.sql("SELECT bq_cdc.add_table('t', 'append_only', exclude_columns => '{secret}')")
    stack.sync()
    for statement in [
        "UPDATE t SET secret = 'x'; UPDATE t SET v = v",
        "UPDATE t SET v = 'c' WHERE id = 1",
        "SELECT bq_cdc.resync('t')",
        "INSERT INTO t VALUES (3, 'd'); DELETE FROM t WHERE id = 2",
    ]:
        stack.sql(statement)
        stack.sync()
    old, new, gone, added = rows = versions(stack)
    assert [(row["v"], row["_etl_is_current"]) for row in rows] == [
        ("a", False),
        ("c", True),
        ("b", False),
        ("d", True),
    ]
    assert old["_etl_effective_from"] == gone["_etl_effective_from"] == EARLIEST < old["valid_from"]
    assert old["_etl_effective_to"] == old["valid_to"] == new["valid_from"] == new["_etl_effective_from"]
    assert (new["valid_to"], new["_etl_effective_to"]) == (None, LATEST)
    assert added["_etl_effective_from"] == gone["_etl_effective_to"]
    joined = stack.bq.query("""SELECT v FROM UNNEST([TIMESTAMP '1999-01-01', CURRENT_TIMESTAMP()]) AS placed
        JOIN t_versions ON id = 1 AND _etl_effective_from <= placed AND placed < _etl_effective_to ORDER BY placed""")
    assert joined == [{"v": "a"}, {"v": "c"}]


def test_identical_rows_keep_their_versions_through_a_new_copy(stack):
    stack.sql("CREATE TABLE t (id int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (1)")
    add(stack, "t", "append_only")
    stack.sql("INSERT INTO t VALUES (1), (2); DELETE FROM t WHERE id = 2")
    stack.sql("UPDATE t SET id = id")
    stack.sync()
    stack.sql("SELECT bq_cdc.resync('t')")
    rows = versions(stack)
    assert [(row["id"], row["_etl_effective_from"] == EARLIEST, row["_etl_is_current"]) for row in rows] == [
        (1, True, True),
        (1, True, True),
        (1, False, True),
        (2, False, False),
    ]
    assert rows[3]["valid_from"] == rows[3]["valid_to"]


@pytest.mark.parametrize("is_partitioned", [False, True])
def test_a_mirror_sends_no_update_that_its_old_row_shows_to_change_nothing(stack, is_partitioned):
    columns = "id int PRIMARY KEY, v text, secret text"
    stack.sql(
        f"CREATE TABLE t ({columns}) PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF t DEFAULT"
        if is_partitioned
        else f"CREATE TABLE t ({columns})"
    )
    stack.sql(f"ALTER TABLE {'leaf' if is_partitioned else 't'} REPLICA IDENTITY FULL")
    stack.sql(
        "INSERT INTO t VALUES (1, 'a'), (2, NULL); SELECT bq_cdc.add_table('t', exclude_columns => '{secret}')"
    )
    stack.sync()
    before = appended(stack)
    stack.sql("UPDATE t SET secret = 'x'; UPDATE t SET v = 'a'")
    assert_in_step(stack, "t", columns="id, v")
    assert appended(stack) == before + 1


def test_a_mirror_sends_such_an_update_while_it_may_move_a_row_past_the_copy(make_stack):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    stack.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    with held_copy(stack):
        add(stack, "t", sync=False)
    stack.sql("UPDATE t SET v = v")
    stack.emulator.clear_faults()
    assert_in_step(stack, "t")
