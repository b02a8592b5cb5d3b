"""current_state: BigQuery shows what the source holds."""

import pytest
from support import add, assert_in_step, bag, source_columns

from harness.wait import until

pytestmark = pytest.mark.live


def view(stack, table):
    stack.sync()
    return sorted((source_columns(row) for row in stack.mirror(table)), key=repr)


def test_rows_and_every_kind_of_change_arrive(stack):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"
    )
    add(stack, "t")
    assert view(stack, "t") == [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}, {"id": 3, "v": "c"}]

    stack.sql("INSERT INTO t VALUES (4, ''); UPDATE t SET v = NULL WHERE id = 1")
    stack.sql("DELETE FROM t WHERE id = 2; UPDATE t SET id = 0 WHERE id = 3")
    assert view(stack, "t") == [{"id": 0, "v": "c"}, {"id": 1, "v": None}, {"id": 4, "v": ""}]

    row = stack.table("t")
    assert (row["state"], row["bq_name"], row["progress"], row["copied_rows"]) == ("streaming", "t", 100, 3)
    assert stack.status()["state"] == "streaming"


def test_the_physical_table_is_keyed_clustered_and_labelled(stack):
    stack.sql("CREATE TABLE t (v int, b bytea, a text, PRIMARY KEY (a, b))")
    add(stack, "t")
    physical = stack.bq.table(stack.table("t")["bq_table"])
    assert physical["tableConstraints"]["primaryKey"]["columns"] == ["a", "b"]
    assert physical["clustering"]["fields"] == ["a"]
    assert physical["labels"]["bq_cdc_mode"] == "current_state"
    assert stack.bq.table("t")["type"] == "VIEW"


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL", "USING INDEX t_code_key"])
def test_keys_can_swap_and_come_back_within_a_transaction(stack, identity):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL UNIQUE, v int)")
    stack.sql(f"ALTER TABLE t REPLICA IDENTITY {identity}; INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2)")
    add(stack, "t")
    stack.sql("""
        UPDATE t SET id = 9, code = 'x' WHERE id = 1; UPDATE t SET id = 1, code = 'a' WHERE id = 2;
        UPDATE t SET id = 2, code = 'b' WHERE id = 9;
        INSERT INTO t VALUES (3, 'c', 3); DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (3, 'c', 4);
        INSERT INTO t VALUES (3, 'c', 0) ON CONFLICT (id) DO UPDATE SET v = t.v + 1
    """)
    assert_in_step(stack, "t")


def test_truncate_moves_the_view_to_a_new_table_and_deletes_the_old(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY REFERENCES t)")
    add(stack, "t")
    add(stack, "c")
    before = stack.table("t")["bq_table"]
    stack.sql("INSERT INTO t VALUES (1); INSERT INTO c VALUES (1)")
    stack.sql("INSERT INTO t VALUES (2); TRUNCATE t CASCADE; INSERT INTO t VALUES (3)")
    assert view(stack, "t") == [{"id": 3}]
    assert view(stack, "c") == []
    assert stack.table("t")["generation"] == 0
    assert before not in stack.bq.tables()


def test_only_committed_work_arrives(make_stack):
    stack = make_stack({"max_prepared_transactions": 2})
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    stack.sql("BEGIN; INSERT INTO t VALUES (1); ROLLBACK")
    stack.sql("BEGIN; INSERT INTO t VALUES (2); SAVEPOINT s; INSERT INTO t VALUES (3); ROLLBACK TO s; COMMIT")
    stack.sql("BEGIN; INSERT INTO t VALUES (4); PREPARE TRANSACTION 'kept'")
    stack.sql("BEGIN; INSERT INTO t VALUES (5); PREPARE TRANSACTION 'undone'")
    assert view(stack, "t") == [{"id": 2}]
    stack.sql("COMMIT PREPARED 'kept'")
    stack.sql("ROLLBACK PREPARED 'undone'")
    assert view(stack, "t") == [{"id": 2}, {"id": 4}]


def test_keys_that_bigquery_cannot_hold_stay_distinct(stack):
    stack.sql("CREATE TABLE t (d date, f float8, v int, PRIMARY KEY (d, f))")
    stack.sql("INSERT INTO t VALUES ('infinity', 1, 1), ('9999-12-31', 1, 2), ('10000-01-01', 1, 3)")
    add(stack, "t")
    stack.sql("DELETE FROM t WHERE v = 2; UPDATE t SET f = 2 WHERE v = 3")
    assert [(row["f"], row["v"]) for row in view(stack, "t")] == [(1, 1), (2, 3)]


def test_a_partitioned_table_arrives_as_one(stack):
    stack.sql("""
        CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE high (gone int, v text, id int NOT NULL); ALTER TABLE high DROP gone;
        ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (10) TO (20);
        INSERT INTO t VALUES (1, 'a'), (11, 'b')
    """)
    add(stack, "t")
    stack.sql("UPDATE t SET id = 12 WHERE id = 1; INSERT INTO high VALUES ('c', 13)")
    assert_in_step(stack, "t")


def test_removing_a_table_keeps_its_data_and_adding_it_again_catches_up(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    add(stack, "t")
    stack.sql("SELECT bq_cdc.remove_table('t'); DELETE FROM t WHERE id = 1")
    assert stack.sql("SELECT * FROM bq_cdc.tables") == []
    assert bag(stack.bq.query("SELECT * FROM t")) == bag([{"id": 1}, {"id": 2}])
    add(stack, "t")
    assert view(stack, "t") == [{"id": 2}]
    assert stack.bq.tables() == ["t", stack.table("t")["bq_table"]]


def test_a_deleted_view_is_made_again_with_no_write_and_no_copy(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t")
    stack.bq.delete("t")
    until(lambda: stack.bq.table("t"), "the view to come back")
    assert (view(stack, "t"), stack.table("t")["generation"]) == ([{"id": 1}], 0)
