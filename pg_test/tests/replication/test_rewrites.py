"""A rewrite that changes no value that is sent sends no rows, and any other is copied again."""

import json

import pytest
from support import PAIR, add_pair, bag, generations, on_pair
from support.truth import assert_pair_equal, query

from harness.stack import MODES

ROWS = 50
TABLE = f"""
CREATE TABLE {{t}} (id int PRIMARY KEY, n smallint, price numeric(8,2), name varchar(9), list int[], other int);
INSERT INTO {{t}} SELECT g, g, g / 8.0, 'name  ', ARRAY[g], g FROM generate_series(-9, {ROWS - 10}) g"""


def rows_sent(stack):
    stack.sync()
    return sum(table["rows"] for table in stack.emulator.stats()["tables"].values())


def assert_verified(stack):
    assert [stack.value("SELECT matches FROM bq_cdc.verify(%s)", [table]) for table in PAIR] == [True, True]


def assert_compacted(stack):
    stack.sql("SELECT bq_cdc.compact('history')")
    assert bag(query(stack, "history_compacted")) == bag(stack.rows("TABLE history"))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ("ALTER id TYPE bigint, ALTER n TYPE int", {}),
        ("ALTER id TYPE bigint, ALTER n TYPE bigint", {"mask": json.dumps({"id": "sha256", "n": "sha256"})}),
        ("ALTER n TYPE bigint", {"column_types": json.dumps({"n": "STRING"})}),
        ("ALTER price TYPE numeric(12,4), ALTER name TYPE text, ALTER list TYPE bigint[]", {}),
        ("ALTER other TYPE text USING 'x' || id", {"exclude_columns": ["other"]}),
        ("ALTER other TYPE int USING -other", {"mask": json.dumps({"other": "null"})}),
        ("ADD token float8 DEFAULT random()", {"hide": json.dumps({"token": "exclude"})}),
    ],
)
def test_a_harmless_rewrite_sends_no_rows(stack, change, options):
    add_pair(stack, TABLE, **options)
    before, file = rows_sent(stack), stack.value("SELECT pg_relation_filenode('mirror')")
    on_pair(stack, f"ALTER TABLE {{t}} {change}")
    assert stack.value("SELECT pg_relation_filenode('mirror')") != file
    assert (rows_sent(stack), generations(stack)) == (before, [0, 0])
    assert_verified(stack)
    on_pair(stack, "UPDATE {t} SET n = -n WHERE id % 2 = 0; DELETE FROM {t} WHERE id % 5 = 0")
    assert_verified(stack)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ("ALTER id TYPE bigint USING id + 1", {}),
        ("ALTER id TYPE bigint, ALTER other TYPE int USING -other", {}),
        ("ALTER id TYPE bigint; ALTER TABLE {t} ALTER other TYPE int USING -other", {}),
        ("ALTER id TYPE bigint, ADD luck float8 DEFAULT random()", {}),
        ("ADD fixed int DEFAULT 7, ALTER id TYPE bigint", {}),
        ("ALTER price TYPE numeric(8,1)", {}),
        ("ALTER name TYPE varchar(4)", {}),
        ("ALTER price TYPE numeric(12,4)", {"column_types": json.dumps({"price": "STRING"})}),
        ("ALTER other TYPE int USING -other", {"exclude_columns": ["other"], "row_filter": "other > 0"}),
    ],
)
def test_any_other_rewrite_is_copied_again(stack, change, options):
    add_pair(stack, TABLE + "; ALTER TABLE {t} REPLICA IDENTITY FULL", **options)
    on_pair(stack, f"ALTER TABLE {{t}} {change}")
    assert generations(stack) == [1, 1]
    assert_verified(stack)


def test_a_rewrite_by_way_of_the_tables_type_is_copied_again(stack):
    add_pair(
        stack,
        "CREATE TYPE {t}_row AS (id int, n numeric(8,2)); CREATE TABLE {t} OF {t}_row (PRIMARY KEY (id))",
    )
    on_pair(
        stack,
        """ALTER TYPE {t}_row ALTER ATTRIBUTE id TYPE bigint CASCADE; INSERT INTO {t} VALUES (1, 1.25);
           ALTER TYPE {t}_row ALTER ATTRIBUTE n TYPE numeric(8,1) CASCADE""",
    )
    assert_pair_equal(stack)


@pytest.mark.parametrize(
    "definition",
    [
        "CREATE TABLE {t} (id smallint PRIMARY KEY, day date DEFAULT '2024-01-01', v text)",
        # BigQuery cannot take this key as it is.
        "CREATE TABLE {t} (id smallint, day date DEFAULT '2024-01-01', v text, PRIMARY KEY (id, day))",
        """CREATE TABLE {t} (id smallint, day date DEFAULT '2024-01-01', v text, PRIMARY KEY (id, day))
           PARTITION BY RANGE (day); CREATE TABLE {t}_all PARTITION OF {t} DEFAULT""",
        """CREATE TABLE {t} (id smallint PRIMARY KEY, day date DEFAULT '2024-01-01', v text);
           CREATE TABLE {t}_a () INHERITS ({t}); ALTER TABLE {t}_a ADD PRIMARY KEY (id);
           INSERT INTO {t}_a (id) VALUES (1), (-2), (3)""",
    ],
    ids=["plain", "encoded", "partitioned", "inherited"],
)
def test_a_key_is_widened_twice_among_changes(stack, definition):
    add_pair(stack, definition + f"; INSERT INTO {{t}} (id) SELECT generate_series(-9, {ROWS * 10})")
    assert_compacted(stack)
    before = rows_sent(stack)
    for wider, large in [("int", 100_000), ("bigint", 10**10)]:
        on_pair(stack, "UPDATE {t} SET v = concat(v, 'before') WHERE id IN (1, -2, 100000)")
        on_pair(
            stack,
            f"""UPDATE {{t}} SET v = concat(v, 'first') WHERE id IN (-2, 3); ALTER TABLE {{t}} ALTER id TYPE {wider};
                UPDATE {{t}} SET v = concat(v, 'then') WHERE id IN (1, 3, 100000);
                INSERT INTO {{t}} (id) VALUES ({large}), (-{large})""",
        )
        stack.sidecar.kill()
        stack.sidecar.start()
        on_pair(stack, "DELETE FROM {t} WHERE id = (SELECT min(id) FROM {t} WHERE id > 3)")
        assert_pair_equal(stack)
        assert_compacted(stack)
    on_pair(stack, "DELETE FROM {t} WHERE id IN (-100000, -3)")
    assert_pair_equal(stack)
    assert_compacted(stack)
    assert_verified(stack)
    assert generations(stack) == [0, 0]
    assert rows_sent(stack) - before < ROWS * 5


def test_a_key_is_narrowed_and_widened_again(stack):
    add_pair(stack, "CREATE TABLE {t} (id int, day date, v int, PRIMARY KEY (id, day))")
    on_pair(stack, "INSERT INTO {t} VALUES (1, '2024-01-01', 0)")
    for width in ["bigint", "smallint", "int"]:
        on_pair(stack, f"ALTER TABLE {{t}} ALTER id TYPE {width}; UPDATE {{t}} SET v = v + 1")
        assert_pair_equal(stack)
    assert generations(stack) == [1, 1]


def test_a_failed_statement_inside_a_rewrite_does_not_vouch_for_it(stack):
    stack.sql("""CREATE TABLE spare (n smallint); INSERT INTO spare VALUES (1);
                 CREATE FUNCTION meddle(n int) RETURNS int LANGUAGE plpgsql AS $$
                 BEGIN
                     BEGIN ALTER TABLE spare ALTER n TYPE int, ADD CHECK (n < 0); EXCEPTION WHEN check_violation THEN END;
                     RETURN -n;
                 END $$""")
    add_pair(
        stack,
        """CREATE TABLE {t} (id int PRIMARY KEY, n int); CREATE TABLE {t}_a (PRIMARY KEY (id)) INHERITS ({t});
           CREATE TABLE {t}_b (PRIMARY KEY (id)) INHERITS ({t});
           INSERT INTO {t}_a VALUES (1, 1); INSERT INTO {t}_b VALUES (1, 2)""",
    )
    on_pair(stack, "ALTER TABLE {t} ALTER n TYPE int USING meddle(n)")
    assert_pair_equal(stack)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("key", ["PRIMARY KEY", "NOT NULL UNIQUE"])
def test_reindex_sends_no_rows(stack, mode, key):
    stack.sql(f"""CREATE TABLE t (id int {key}, code int NOT NULL UNIQUE, body text);
                  ALTER TABLE t REPLICA IDENTITY FULL, ALTER body SET STORAGE EXTERNAL;
                  INSERT INTO t SELECT g, g, repeat('x', 3000) FROM generate_series(1, 9) g;
                  SELECT bq_cdc.add_table('t', '{mode}')""")
    before = rows_sent(stack)
    index = "t_pkey" if key == "PRIMARY KEY" else "t_id_key"
    for target in ["TABLE t", "TABLE CONCURRENTLY t", f"INDEX CONCURRENTLY {index}"]:
        stack.sql(f"REINDEX {target}")
        assert (rows_sent(stack), stack.table("t")["generation"]) == (before, 0)
