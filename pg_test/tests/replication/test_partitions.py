"""A partitioned table arrives as one, whatever happens to its partitions."""

import pytest
from support import (
    add_pair,
    assert_in_step,
    assert_pair_in_step,
    current,
    events,
    generations,
    on_pair,
    shown,
)

pytestmark = pytest.mark.live

TREE = """
    CREATE TABLE {t} (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (0) TO (10);
    CREATE TABLE {t}_2 PARTITION OF {t} FOR VALUES FROM (10) TO (30) PARTITION BY RANGE (id);
    CREATE TABLE {t}_2a PARTITION OF {t}_2 FOR VALUES FROM (10) TO (20);
    INSERT INTO {t} VALUES (5, 1), (15, 1)
"""


def ids(stack):
    return [row["id"] for row in shown(stack, "mirror")]


def test_new_and_empty_partitions_and_moving_rows_copy_nothing(stack):
    add_pair(stack, TREE)
    on_pair(stack, "CREATE TABLE {t}_3 (v int, id int NOT NULL)")
    # Paused, so that the partitions have rows by the time their arrival is decoded.
    stack.sql("SELECT bq_cdc.pause()")
    on_pair(
        stack,
        "CREATE TABLE {t}_2b PARTITION OF {t}_2 FOR VALUES FROM (20) TO (30); INSERT INTO {t} VALUES (25, 2)",
    )
    on_pair(stack, "ALTER TABLE {t} ATTACH PARTITION {t}_3 FOR VALUES FROM (30) TO (40)")
    on_pair(stack, "UPDATE {t} SET id = id + 20 WHERE id = 15; INSERT INTO {t}_3 VALUES (3, 36)")
    stack.sql("SELECT bq_cdc.resume()")
    assert_pair_in_step(stack)
    on_pair(stack, "TRUNCATE {t}; INSERT INTO {t} VALUES (6, 4)")
    assert_pair_in_step(stack)
    stack.sql("ALTER TABLE mirror ADD w int DEFAULT 9")
    assert shown(stack, "mirror") == [{"id": 6, "v": 4, "w": 9}]
    assert generations(stack) == [0, 0]


@pytest.mark.parametrize(
    "change",
    [
        """ALTER TABLE {t}_1 REPLICA IDENTITY NOTHING; UPDATE {t} SET id = 6 WHERE id = 5;
        ALTER TABLE {t}_1 REPLICA IDENTITY DEFAULT""",
        """ALTER TABLE {t} DETACH PARTITION {t}_2; UPDATE {t}_2 SET v = 2;
        ALTER TABLE {t} ATTACH PARTITION {t}_2 FOR VALUES FROM (10) TO (30)""",
        """CREATE TABLE {t}_3 (LIKE {t}); INSERT INTO {t}_3 VALUES (35, 2);
        ALTER TABLE {t}_3 ADD w int DEFAULT 7; ALTER TABLE {t} ADD w int;
        ALTER TABLE {t} ATTACH PARTITION {t}_3 DEFAULT""",
    ],
)
def test_what_no_repair_can_mend_takes_a_new_copy(stack, change):
    add_pair(stack, TREE)
    on_pair(stack, change)
    assert generations(stack) == [1, 1]
    assert_pair_in_step(stack)


def test_a_partition_and_its_parent_can_both_be_replicated(stack):
    add_pair(stack, TREE)
    stack.sql("SELECT bq_cdc.add_table('mirror_2')")
    stack.sync()
    stack.sql("INSERT INTO mirror VALUES (6, 2), (16, 2)")
    for table in ["mirror", "mirror_2"]:
        assert_in_step(stack, table)


def test_keep_detached_keeps_pruned_rows_through_later_copies_and_truncates(stack):
    add_pair(stack, TREE, keep_detached=True)
    on_pair(stack, "INSERT INTO {t} VALUES (6, 1); DROP TABLE {t}_1")
    assert (ids(stack), generations(stack)) == ([5, 6, 15], [0, 0])
    assert sorted(row["id"] for row in current(stack, "history")) == [5, 6, 15]

    stack.sql("ALTER TABLE mirror ALTER v TYPE text, ADD w int DEFAULT 9; DELETE FROM mirror WHERE id = 15")
    assert shown(stack, "mirror") == [{"id": 5, "v": "1", "w": None}, {"id": 6, "v": "1", "w": None}]
    assert stack.table("mirror")["generation"] == 1

    stack.sql("INSERT INTO mirror VALUES (16); TRUNCATE mirror; INSERT INTO mirror VALUES (17)")
    stack.sql(
        "CREATE TABLE again PARTITION OF mirror FOR VALUES FROM (0) TO (10);"
        " INSERT INTO mirror VALUES (5, 'back')"
    )
    assert [(row["id"], row["v"]) for row in shown(stack, "mirror")] == [(5, "back"), (6, "1"), (17, None)]
    assert len([name for name in stack.bq.tables() if name.startswith("mirror__g")]) == 2

    stack.sql("DROP TABLE again")
    stack.sync()
    stack.sql("SELECT bq_cdc.resync('mirror')")
    assert [(row["id"], row["v"]) for row in shown(stack, "mirror")] == [(5, "back"), (6, "1"), (17, None)]
    assert events(stack, "gap") == []


def test_a_partition_that_leaves_while_a_copy_is_due_is_recorded_as_a_gap(stack):
    add_pair(stack, TREE, keep_detached=True)
    stack.sql(
        "ALTER TABLE mirror ALTER v TYPE int USING v + 1; INSERT INTO mirror VALUES (6, 1); DROP TABLE mirror_1"
    )
    assert 5 in ids(stack)
    assert len(events(stack, "gap")) == 1
