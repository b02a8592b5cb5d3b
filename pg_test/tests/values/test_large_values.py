"""TOASTed values, generated columns and rows too large for a request."""

import pytest
from support import add, add_pair, assert_in_step, assert_pair_in_step, both_ways, changes, on_pair

pytestmark = pytest.mark.live

X, Y = "x" * 9000, "y" * 9000
EXTERNAL = (
    "CREATE TABLE {t} (id int PRIMARY KEY, n int, body text); ALTER TABLE {t} ALTER body SET STORAGE EXTERNAL"
)


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_an_update_keeps_the_large_values_that_it_leaves_alone(stack, identity):
    # Compressed and not, and one that is printed from its stored form.
    noise = "(SELECT string_agg(repeat(md5(g::text), 4), '') FROM generate_series(1, 999) g)"
    add_pair(
        stack,
        f"""{EXTERNAL}; ALTER TABLE {{t}} ADD packed text, ADD doc jsonb, REPLICA IDENTITY {identity};
        INSERT INTO {{t}} VALUES (1, 0, '{X}', {noise}, to_jsonb({noise}))""",
    )
    assert stack.value("SELECT pg_column_size(packed) BETWEEN 8192 AND length(packed) / 2 FROM mirror")
    on_pair(stack, "UPDATE {t} SET n = 1")
    assert_pair_in_step(stack)


def test_a_later_large_value_does_not_leak_into_the_past(stack):
    add_pair(stack, EXTERNAL)
    stack.sql("SELECT bq_cdc.pause()")
    # A reader of our own keeps the old chunks from being pruned.
    with stack.pg.connect() as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        for statement in [
            f"INSERT INTO {{t}} VALUES (1, 0, '{X}')",
            "UPDATE {t} SET n = 1",
            "UPDATE {t} SET id = 2",
        ]:
            on_pair(stack, statement)
        on_pair(stack, f"UPDATE {{t}} SET body = '{Y}'")
        stack.sql("SELECT bq_cdc.resume()")
        assert_in_step(stack, "mirror")
    assert changes(stack.history("history"), "id", "body") == [
        ("INSERT", 1, X),
        ("UPDATE-INSERT", 1, X),
        ("UPDATE-DELETE", 1, None),
        ("UPDATE-INSERT", 2, X),
        ("UPDATE-INSERT", 2, Y),
    ]


def test_a_large_key_that_is_left_alone_still_finds_its_row(stack):
    add_pair(
        stack,
        """CREATE TABLE {t} (id text PRIMARY KEY, n int); ALTER TABLE {t} ALTER id SET STORAGE EXTERNAL;
        INSERT INTO {t} VALUES (repeat('k', 2500), 0)""",
    )
    on_pair(stack, "UPDATE {t} SET n = 1")
    assert_pair_in_step(stack)


def test_stored_generated_columns_arrive(stack):
    add_pair(
        stack,
        """CREATE TABLE {t} (id int PRIMARY KEY, q int, twice int GENERATED ALWAYS AS (q * 2) STORED);
        INSERT INTO {t} VALUES (1, 1)""",
    )
    on_pair(stack, "UPDATE {t} SET q = 5")
    assert_in_step(stack, "mirror")
    assert changes(stack.history("history"), "twice") == [("INSERT", 2), ("UPDATE-INSERT", 10)]


def test_a_value_too_large_for_a_request_is_flagged_and_delays_no_other(stack):
    huge = 26 << 20
    for rows in both_ways(stack, "s text, n int", [["a", 1], ["z" * huge, 2], ["b", 3]]):
        assert [(row["s"], row["n"]) for row in rows] == [("a", 1), (None, 2), ("b", 3)]
        assert rows[1]["_etl_exact"] == {"s": {"omitted_bytes": huge}}
    assert stack.sql("SELECT DISTINCT column_name, reason, count FROM bq_cdc.flagged_values") == [
        ("s", "too_large", 2)
    ]


def test_a_row_that_outgrows_a_request_when_encoded_keeps_its_place(stack):
    # JSON spells each of these in six bytes.
    for rows in both_ways(stack, "a text[]", [[["\x01" * (4 << 20)]], [["b"]]]):
        assert [(row["a"], row["_etl_exact"]) for row in rows] == [
            (None, {"_etl_row": "too_large"}),
            (["b"], None),
        ]


def test_a_value_that_vacuum_full_moves_into_its_row_is_not_lost(stack):
    noise = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 45) g)"
    stack.sql(
        f"CREATE TABLE t (id int PRIMARY KEY, a text, b text); INSERT INTO t VALUES (1, {noise}, {noise})"
    )
    add(stack, "t")
    stack.sql("SELECT bq_cdc.pause(); UPDATE t SET b = 'short'")
    stack.sql("VACUUM FULL t")
    stack.sql("SELECT bq_cdc.resume()")
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 1
