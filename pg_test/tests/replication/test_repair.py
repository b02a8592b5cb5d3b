"""A partition that comes or goes, and a few rows that differ, cost only their own rows."""

import signal

import pytest
from support import (
    PAIR,
    add,
    add_pair,
    assert_pair_in_step,
    bag,
    events,
    generations,
    on_pair,
    wait_for_fault,
)
from support.compaction import assert_compacts
from support.faults import FOUR_DAYS, HANG, PATIENT, SMALL_RANGES, STORE_AND_HANG, appended, freeze_asleep
from support.truth import assert_equal, assert_pair_equal, query
from support.verifying import tamper, verify, writing

from harness import processes
from harness.installation import installation, major
from harness.stack import MODES
from harness.wait import until

TREE = """
    CREATE TABLE {t} (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (0) TO (10);
    CREATE TABLE {t}_2 PARTITION OF {t} FOR VALUES FROM (10) TO (30) PARTITION BY RANGE (id);
    CREATE TABLE {t}_2a PARTITION OF {t}_2 FOR VALUES FROM (10) TO (20);
    CREATE TABLE {t}_big PARTITION OF {t} FOR VALUES FROM (100) TO (200);
    INSERT INTO {t} VALUES (5, 1), (6, 1), (15, 1);
    INSERT INTO {t} SELECT generate_series(100, 139), 1
"""
NEW = "CREATE TABLE {t}_3 (v int, id int NOT NULL); INSERT INTO {t}_3 VALUES (2, 35), (2, 36);"
ATTACH = "ALTER TABLE {t} ATTACH PARTITION {t}_3 FOR VALUES FROM (30) TO (40);"
# Each with the rows that one table is sent, its own changes included.
CHANGES = {
    "drop": ("DROP TABLE {t}_1", 2),
    "detach": ("ALTER TABLE {t} DETACH PARTITION {t}_2; INSERT INTO {t}_2 VALUES (16)", 1),
    "concurrently": ("ALTER TABLE {t} DETACH PARTITION {t}_1 CONCURRENTLY", 2),
    "truncate": ("TRUNCATE {t}_1, {t}_2", 3),
    "refill": ("TRUNCATE {t}_1; INSERT INTO {t} VALUES (5, 2)", None),
    "attach": (NEW + ATTACH + "DELETE FROM {t} WHERE id = 35", 2),
    "replace": (
        """DROP TABLE {t}_1; CREATE TABLE {t}_3 (LIKE {t}); INSERT INTO {t}_3 VALUES (5, 2), (7, 2);
        ALTER TABLE {t} ATTACH PARTITION {t}_3 FOR VALUES FROM (0) TO (10)""",
        4,
    ),
    "key_goes_on": (
        "DROP TABLE {t}_1; CREATE TABLE {t}_3 PARTITION OF {t} DEFAULT; INSERT INTO {t} VALUES (5, 2)",
        2,
    ),
    "again": (
        """ALTER TABLE {t} DETACH PARTITION {t}_1; UPDATE {t}_1 SET v = 2; DELETE FROM {t}_1 WHERE id = 6;
        ALTER TABLE {t} ATTACH PARTITION {t}_1 FOR VALUES FROM (0) TO (10)""",
        3,
    ),
    "come_and_go": (
        """CREATE TABLE {t}_3 PARTITION OF {t} DEFAULT; INSERT INTO {t} VALUES (35, 2);
        ALTER TABLE {t} DETACH PARTITION {t}_3""",
        2,
    ),
}


# By type, values that BigQuery stores in different ways, flagged ones among them.
EDGE_VALUES = {
    "bool": ["true", "false"],
    "float8": ["0.1", "-0", "NaN", "-Infinity", "5e-324"],
    "numeric": ["1.50", "NaN", "1e-50"],
    "numeric(9,2)": ["-7.25"],
    "text": ["", "zoë's"],
    "bytea": [r"\x00ff"],
    "date": ["0044-03-15", "1969-12-31", "infinity"],
    "time": ["00:00", "23:59:59.5", "24:00"],
    "timestamp": ["0099-01-01 00:00:00.000001"],
    "timestamptz": ["1960-01-01 12:00+05", "-infinity"],
    "jsonb": ["null", '{"b": [1.50, 0.1], "a": "\\""}', "0.12345678901234567890123"],
    "int[]": ["{1,NULL}"],
}


def assert_repaired(stack):
    assert generations(stack) == [0, 0]
    assert_pair_equal(stack)
    assert_pair_in_step(stack)
    assert_compacts(stack, "history")


@pytest.mark.parametrize("name", CHANGES)
def test_a_partition_costs_only_its_own_rows(stack, name):
    change, rows = CHANGES[name]
    add_pair(stack, TREE)
    assert_compacts(stack, "history")
    before = appended(stack)
    on_pair(stack, change)
    assert_repaired(stack)
    # A mirror's query cannot tell the row that came back from the old one. Its delete loses.
    assert appended(stack) - before == (2 * rows if rows else 6)
    assert len(events(stack, "repair_started")) == len(events(stack, "repair_complete")) >= 2
    assert "partition" in events(stack, "repair_started")[0]


def test_repairs_that_pile_up_behind_a_pause_come_out_right(stack):
    add_pair(stack, TREE, row_filter="id <> 36", mask='{"id": "sha256"}')
    stack.sql("SELECT bq_cdc.pause()")
    for step in [
        NEW + ATTACH,
        "UPDATE {t} SET id = 7 WHERE id = 35; INSERT INTO {t} VALUES (37, 3)",
        "TRUNCATE {t}_1",
        "INSERT INTO {t} VALUES (6, 4); ALTER TABLE {t} RENAME v TO w",
        "ALTER TABLE {t} DETACH PARTITION {t}_3; UPDATE {t}_3 SET w = 5",
        ATTACH,
        "DROP TABLE {t}_2; DELETE FROM {t} WHERE id = 100",
    ]:
        on_pair(stack, step)
    stack.sql("SELECT bq_cdc.resume()")
    assert generations(stack) == [0, 0]
    for table, name in zip(PAIR, ["mirror", "history_current"], strict=True):
        assert sorted(row["w"] for row in query(stack, name)) == [1] * 39 + [4, 5]
        assert verify(stack, table)["matches"]


def test_partitions_come_and_go_under_load(stack):
    add_pair(stack, TREE)
    on_pair(stack, NEW)
    statements = [
        f"INSERT INTO {table} VALUES ({first} + {{n}}, 0) ON CONFLICT (id) DO UPDATE SET v = {table}.v + 1"
        for table in PAIR
        for first in (0, 100)
    ]
    statements += [f"UPDATE {table}_3 SET v = v + 1 WHERE id = 32 + {{n}}" for table in PAIR]
    on_pair(stack, "ALTER TABLE {t}_3 ADD PRIMARY KEY (id)")
    with writing(stack, statements):
        for change in [ATTACH, "TRUNCATE {t}_1", "DROP TABLE {t}_2", "TRUNCATE {t}_1"]:
            on_pair(stack, change)
    assert_repaired(stack)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("crash", ["sidecar", "expired", "postgres"])
def test_a_repair_goes_on_after_a_crash_and_writes_no_row_twice(make_stack, mode, crash):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    stack.sql(TREE.replace("{t}", "t") + "; CREATE TABLE t_3 (LIKE t)")
    stack.sql("INSERT INTO t_3 SELECT generate_series(1000, 2999), 1")
    add(stack, "t", mode)
    for change, skip in [("DROP TABLE t_big", 0), ("ALTER TABLE t ATTACH PARTITION t_3 DEFAULT", 1)]:
        stack.emulator.inject("append", STORE_AND_HANG, skip=skip)
        before = appended(stack)
        stack.sql(change)
        wait_for_fault(stack)
        assert not stack.value("SELECT bq_cdc.wait_for_sync('0')")
        stack.sidecar.kill()
        if crash == "expired":
            stack.emulator.advance(FOUR_DAYS)
        elif crash == "postgres":
            stack.pg.crash()
            stack.pg.start()
        stack.emulator.clear_faults()
        stack.sidecar.start()
        assert_equal(stack, "t")
        if mode == "append_only" and (crash != "postgres" or not skip):
            assert appended(stack) - before == (2000 if skip else 40)
    assert stack.table("t")["generation"] == 0


def test_compaction_waits_for_a_repair(stack):
    add_pair(stack, TREE)
    assert_compacts(stack, "history")
    stack.sql("SELECT bq_cdc.alter_table('history', compact_every => '1 s')")
    stack.emulator.inject("append", HANG, skip=1)
    stack.sql("DROP TABLE history_1; INSERT INTO history VALUES (150, 1)")
    wait_for_fault(stack)
    assert stack.value("SELECT state FROM bq_cdc.tables WHERE table_name = 'history'") != "streaming"
    stack.emulator.clear_faults()
    assert_compacts(stack, "history")


def test_a_log_without_a_key_loses_a_partition_with_values_of_every_type(stack):
    columns = "".join(f", c{number} {type_name}" for number, type_name in enumerate(EDGE_VALUES))
    stack.sql(f"""CREATE TABLE t (day int{columns}) PARTITION BY LIST (day);
                  CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t_2 PARTITION OF t DEFAULT""")
    add(stack, "t", "append_only")
    stack.sql("INSERT INTO t VALUES (1), (1), (2)")
    for number, values in enumerate(EDGE_VALUES.values()):
        for value in values:
            stack.sql(f"INSERT INTO t (day, c{number}) VALUES (1, %s)", [value])
    stack.sql("ALTER TABLE t ADD later int DEFAULT 7")
    stack.sql("DROP TABLE t_1")
    stack.sync()
    assert [(row["day"], row["later"]) for row in query(stack, "t_current")] == [(2, 7)]
    assert stack.table("t")["generation"] == 0


def test_a_history_without_a_key_is_copied_again_for_rows_that_come(stack):
    stack.sql((TREE + ";" + NEW).replace("{t}", "t").replace("PRIMARY KEY", ""))
    add(stack, "t", "append_only")
    stack.sql(ATTACH.replace("{t}", "t"))
    assert_equal(stack, "t")
    assert stack.table("t")["generation"] == 1


def test_rows_whose_key_has_a_date_leave_a_partitioned_mirror(stack):
    stack.sql("""CREATE TABLE t (day date, name text, PRIMARY KEY (name, day)) PARTITION BY RANGE (day);
                 CREATE TABLE t_old PARTITION OF t FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
                 CREATE TABLE t_new PARTITION OF t DEFAULT;
                 INSERT INTO t VALUES ('1950-01-01', 'a'), ('2019-01-01', repeat('b', 300)), (current_date, 'c')""")
    stack.sql("SELECT bq_cdc.add_table('t', partition_by => 'day')")
    stack.sync()
    stack.sql("DROP TABLE t_old")
    assert_equal(stack, "t")
    assert (len(stack.physical("t")), stack.table("t")["generation"]) == (1, 0)


def test_kept_rows_stay_while_another_partition_is_truncated_or_attached(stack):
    add_pair(stack, TREE, keep_detached=True)
    on_pair(stack, "DROP TABLE {t}_2")
    on_pair(stack, "TRUNCATE {t}_big;" + NEW + ATTACH)
    assert generations(stack) == [0, 0]
    for name in ["mirror", "history_current"]:
        assert sorted(row["id"] for row in query(stack, name)) == [5, 6, 15, 35, 36]


def test_without_the_right_to_query_the_table_is_copied_again(stack):
    add_pair(stack, TREE)
    stack.emulator.deny("bigquery.jobs.create")
    on_pair(stack, "DROP TABLE {t}_1")
    assert generations(stack) == [1, 1]
    assert_pair_in_step(stack)
    assert events(stack, "recopy") == ["A repair was due, and BigQuery could not be queried."] * 2


@pytest.mark.parametrize("mode", MODES)
def test_a_removed_table_still_loses_a_partition_that_was_dropped_before(stack, mode):
    stack.sql(TREE.replace("{t}", "t"))
    add(stack, "t", mode)
    stack.sql("DROP TABLE t_big; SELECT bq_cdc.remove_table('t')")
    stack.sync()
    assert bag(query(stack, "t" if mode == MODES[0] else "t_current")) == bag(stack.rows("TABLE t"))
    assert events(stack, "gap") == []


def test_verify_repairs_the_rows_that_differ_unless_it_is_rolled_back(stack):
    add_pair(stack, TREE)
    assert_compacts(stack, "history")
    for table in PAIR:
        tamper(stack, table, "DELETE FROM {t} WHERE id = 5")
        tamper(stack, table, "UPDATE {t} SET v = 9 WHERE id = 6")
    with stack.pg.connect() as connection, connection.transaction(force_rollback=True):
        connection.execute("SELECT bq_cdc.verify('mirror', repair => true)")
    stack.sync()
    assert events(stack, "repair_started") == []
    tamper(stack, "mirror", "UPDATE {t} SET v = 9 WHERE id = 15")
    tamper(stack, "history", "UPDATE {t} SET id = 16 WHERE id = 15")
    before = appended(stack)
    assert [verify(stack, table, repair=True)["differing_rows"] for table in PAIR] == [3, 4]
    assert all(verify(stack, table)["matches"] for table in PAIR)
    assert appended(stack) - before == 10
    assert_repaired(stack)


def test_the_message_of_a_role_without_rights_starts_no_repair(stack):
    add_pair(stack, TREE)
    stack.sql("""SELECT pg_logical_emit_message(true, 'bq_cdc_repair', string_agg(byte, '' ORDER BY n) || int8send(1))
                 FROM generate_series(8, 1, -1) g, substr(int8send('mirror'::regclass::oid::int8), g, 1) byte,
                      LATERAL (SELECT 9 - g) place (n);
                 CREATE TABLE other ()""")
    stack.sync()
    assert events(stack, "repair_started") == []


def test_pg_partmans_retention_costs_only_the_old_rows(stack):
    if installation().bin_dir.parent.name != str(major()):
        pytest.skip("only Debian's Postgres has pg_partman")
    stack.sql("CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman")
    add_pair(
        stack,
        """CREATE TABLE {t} (id int, day date, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
           SELECT partman.create_parent('public.{t}', 'day', 'native', 'daily',
                                        p_start_partition => (current_date - 9)::text);
           INSERT INTO {t} SELECT g, current_date - g % 10 FROM generate_series(1, 100) g""",
    )
    before = appended(stack)
    stack.sql(
        "UPDATE partman.part_config SET retention = '5 days', retention_keep_table = parent_table ~ 'mirror'"
    )
    stack.sql("CALL partman.run_maintenance_proc()")
    assert generations(stack) == [0, 0]
    assert_pair_equal(stack)
    left = stack.value("SELECT count(*) FROM mirror")
    assert (left < 100, appended(stack) - before) == (True, 2 * (100 - left))


DATED = """
    CREATE TABLE {t} (id int, day date, n int, v text, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
    CREATE TABLE {t}_1 (LIKE {t}); ALTER TABLE {t}_1 ALTER v SET STORAGE EXTERNAL;
    INSERT INTO {t}_1 SELECT g, '2024-01-01', 0, repeat('x', 3000) FROM generate_series(1, 3) g"""


@pytest.mark.parametrize("mode", MODES)
def test_a_repair_that_reads_a_widened_key_ahead_of_the_stream_keeps_the_rows_keys(stack, mode):
    stack.sql(DATED.format(t="t"))
    add(stack, "t", mode)
    stack.sidecar.kill()
    stack.sql("ALTER TABLE t ATTACH PARTITION t_1 DEFAULT")
    with stack.pg.connect() as migration:
        migration.execute("BEGIN; ALTER TABLE t ALTER id TYPE bigint")
        stack.sidecar.start()
        until(lambda: events(stack, "repair_started"), "the repair")
        before, decoder = appended(stack), freeze_asleep(stack, "bq_cdc decoder")
        try:
            migration.execute("COMMIT")
            until(lambda: appended(stack) >= before + 3, "the partition's rows")
        finally:
            processes.send(decoder, signal.SIGCONT)
    stack.sql("UPDATE t SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 2")
    assert_equal(stack, "t")


def test_an_attached_row_changes_its_key_and_loses_its_large_value_before_the_repair(stack):
    add_pair(stack, DATED)
    stack.sidecar.kill()
    on_pair(stack, "ALTER TABLE {t} ATTACH PARTITION {t}_1 DEFAULT")
    on_pair(stack, "UPDATE {t} SET id = 9 WHERE id = 3")
    on_pair(stack, "ALTER TABLE {t} ALTER n TYPE bigint")
    stack.sidecar.start()
    assert_pair_equal(stack)


def test_a_new_partition_loses_a_row_while_it_is_away_in_its_own_transaction(stack):
    add_pair(stack, TREE)
    on_pair(
        stack,
        """CREATE TABLE {t}_3 PARTITION OF {t} DEFAULT; INSERT INTO {t} VALUES (35), (36);
           ALTER TABLE {t} DETACH PARTITION {t}_3; DELETE FROM {t}_3 WHERE id = 35;
           ALTER TABLE {t} ATTACH PARTITION {t}_3 DEFAULT""",
    )
    assert_pair_equal(stack)


def test_a_repair_that_was_rolled_back_or_has_worked_does_not_make_the_next_a_copy(stack):
    stack.sql(TREE.format(t="t"))
    add(stack, "t")
    for _ in range(2):
        tamper(stack, "t", "DELETE FROM {t} WHERE id = 5")
        with stack.pg.connect() as other, other.transaction(force_rollback=True):
            other.execute("SELECT bq_cdc.verify('t', repair => true)")
        assert [verify(stack, "t", True)["matches"], verify(stack, "t")["matches"]] == [False, True]
    assert stack.table("t")["generation"] == 0
