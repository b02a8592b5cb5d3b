"""Rows keep their values and positions, however the decoder gathers them or passes over those of other tables."""

import re
import signal
from contextlib import ExitStack
from random import Random

import pytest
from support import (
    PAIR,
    add,
    add_pair,
    assert_in_step,
    assert_once,
    assert_pair_in_step,
    changes,
    generations,
    workers,
)
from support.faults import PATIENT, freeze_asleep, worker

from harness import processes
from harness.wait import until

REREADS = "reads the WAL again"
ASIDE = "INSERT INTO aside SELECT g, 'x' FROM generate_series({}, {}) g"


def run_interleaved(stack, random):
    """Three sessions take turns with statements of every kind, each on keys of its own."""
    sessions = [stack.pg.connect() for _ in range(3)]
    for step in range(1, 400):
        number = random.randrange(3)
        session, table = sessions[number], random.choice([*PAIR, "aside"])
        low = number * 10**6 + step * 1000
        some = f"id / 1000000 = {number} AND id % 17 = {step % 17}"
        large = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"
        if session.info.transaction_status == 0:
            session.execute("BEGIN")
        match random.randrange(12):
            case 0 | 1:
                high = low + random.choice([0, 5, 300])
                session.execute(f"INSERT INTO {table} SELECT g, g FROM generate_series({low}, {high}) g")
            case 2:
                with session.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                    for key in range(low, low + 400):
                        small = random.choice([None, "a", "bc"])
                        copy.write_row([key, small if key % 199 else random.randbytes(3000).hex()])
            case 3:
                session.execute(f"INSERT INTO {table} VALUES ({low}, {large})")
            case 4:
                twice = f"SELECT {low} + g / 2, g FROM generate_series(0, 5) g"
                session.execute(f"INSERT INTO {table} {twice} ON CONFLICT DO NOTHING")
            case 5 | 6:
                session.execute(f"UPDATE {table} SET v = '{step}' WHERE {some}")
            case 7:
                session.execute(f"DELETE FROM {table} WHERE {some}")
            case 8 | 9:
                ending = random.choice(["RELEASE s", "ROLLBACK TO s; RELEASE s"])
                session.execute(f"SAVEPOINT s; UPDATE {table} SET v = 'inner {step}' WHERE {some}; {ending}")
                session.execute(f"UPDATE {table} SET v = v || '+' WHERE {some} AND length(v) < 99")
            case _:
                session.execute(random.choice(["COMMIT", "COMMIT", "ROLLBACK"]))
    for session in sessions:
        session.execute("COMMIT")
        session.close()


@pytest.mark.parametrize("memory", ["64kB", "64MB"])
def test_each_change_has_the_place_in_its_transaction_that_test_decoding_gives_it(make_stack, memory):
    stack = make_stack({"logical_decoding_work_mem": memory})
    stack.sql("CREATE TABLE aside (id int PRIMARY KEY, v text)")
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, v text); ALTER TABLE {t} REPLICA IDENTITY FULL")
    stack.sql(ASIDE.format(-2000, -1))
    stack.sql("SELECT pg_create_logical_replication_slot('oracle', 'test_decoding')")
    run_interleaved(stack, Random(memory))
    assert_pair_in_step(stack)

    # The test_decoding of Postgres 18.6 crashes where it discards a large transaction that was rolled back.
    stack.sql("SET logical_decoding_work_mem = '1GB'")
    expected, ordinal = [], 0
    for (line,) in stack.sql("SELECT left(data, 80) FROM pg_logical_slot_get_changes('oracle', NULL, NULL)"):
        if found := re.match(r"table public.history: (\w+): (?:old-key: )?id\[integer\]:(\d+)", line):
            expected.append((ordinal, found[1], int(found[2])))
        ordinal = ordinal + 1 if line.startswith("table ") else 0
    history = [row for row in stack.history("history") if row["_etl_change_type"] != "UPDATE-DELETE"]
    found = [
        (
            int(row["_etl_sort_keys"][1].split("/")[1], 16),
            row["_etl_change_type"].partition("-")[0],
            row["id"],
        )
        for row in history
    ]
    assert len(expected) > 1000 and found == expected
    assert generations(stack) == [0, 0] and REREADS not in stack.pg.log()


def test_small_transactions_in_a_backlog_each_see_the_catalog_of_their_time(stack):
    add_pair(stack, "CREATE TABLE {t} (id int PRIMARY KEY, v0 int)")
    stack.sql("CREATE TABLE aside (id int, v text)")
    stack.sidecar.stop()
    with stack.pg.connect() as early:
        for step in range(1, 8):
            # This one begins before the others and the DDL, and commits after them.
            early.execute("BEGIN; " + ASIDE.format(step, step))
            for table in PAIR:
                for key in range(step * 10, step * 10 + 3):
                    stack.sql(f"INSERT INTO {table} (id, v{step - 1}) VALUES ({key}, {key})")
                stack.sql(f"ALTER TABLE {table} ADD v{step} int")
            for table in PAIR:
                early.execute(f"INSERT INTO {table} (id, v{step}) VALUES ({-step}, {step})")
            early.execute("COMMIT")
    stack.sidecar.start()
    assert_pair_in_step(stack)
    assert len(stack.history("history")) == 7 * 4 and generations(stack) == [0, 0]
    held = "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE pid = ANY (%s) AND locktype = 'virtualxid'"
    until(
        lambda: not stack.sql(held, [list(workers(stack, "decoder"))]), "the decoder to end its transaction"
    )


def spilled_bytes(stack):
    stats = "SELECT spill_bytes FROM pg_stat_replication_slots WHERE total_bytes > 200000"
    return until(lambda: stack.sql(stats), "the slot's statistics")[0][0]


def test_a_large_transaction_on_another_table_is_not_kept(make_stack):
    stack = make_stack({"logical_decoding_work_mem": "2MB"})
    stack.sql("CREATE TABLE aside (id int, v text); CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    stack.sql(ASIDE.format(1, 200_000) + "; INSERT INTO t VALUES (1)")
    assert_in_step(stack, "t")
    assert spilled_bytes(stack) == 0


def test_a_large_transaction_is_read_again_and_not_spilled(make_stack):
    """Its rows lie between those of another session, another table, a COPY, a savepoint and a new column."""
    stack = make_stack({"logical_decoding_work_mem": "1MB"})
    stack.sql("CREATE TABLE aside (id int, v text); CREATE TABLE t (id int PRIMARY KEY, v text)")
    add(stack, "t", "append_only")
    rows = "INSERT INTO t SELECT g, repeat('x', 400) FROM generate_series({}, {}) g"
    with stack.pg.connect() as large, stack.pg.connect() as other:
        large.execute("BEGIN")
        other.execute("BEGIN")
        for first in range(1, 6001, 100):
            large.execute(rows.format(first, first + 99) + "; " + ASIDE.format(1, 3))
            other.execute(rows.format(-first, -first))
        other.execute("ROLLBACK")
        large.execute(f"SAVEPOINT s; {rows.format(-9, -1)}; ROLLBACK TO s; RELEASE s")
        with large.cursor().copy("COPY t FROM STDIN") as copy:
            for key in range(6001, 9001):
                copy.write_row([key, "y" * 400])
        large.execute("ALTER TABLE t ADD n int; UPDATE t SET n = id WHERE id > 7000; COMMIT")
    assert_in_step(stack, "t")
    expected = [("INSERT", id) for id in range(1, 9001)] + [("UPDATE-INSERT", id) for id in range(7001, 9001)]
    assert changes(stack.history("t"), "id") == expected
    assert spilled_bytes(stack) == 0


def test_the_rollbacks_of_other_sessions_do_not_make_a_large_transaction_spill(make_stack):
    stack = make_stack({"logical_decoding_work_mem": "1MB"})
    stack.sql("CREATE TABLE aside (id int, v text); CREATE TABLE t (id int PRIMARY KEY, v text)")
    add(stack, "t", "append_only")
    with stack.pg.connect() as large:
        large.execute("BEGIN")
        for first in range(1, 6001, 10):
            large.execute(
                f"INSERT INTO t SELECT g, repeat('x', 400) FROM generate_series({first}, {first + 9}) g"
            )
            stack.sql(f"BEGIN; {ASIDE.format(1, 1)}; ROLLBACK")
        large.execute("COMMIT")
    assert_once(stack, 6000)
    assert spilled_bytes(stack) == 0


@pytest.mark.parametrize("how", ["added", "attached"])
def test_rows_that_were_passed_over_are_read_again_if_their_table_comes_to_be_replicated(stack, how):
    stack.sql("""CREATE TABLE aside (id int PRIMARY KEY, v text);
                 CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)""")
    add(stack, "t", "append_only")
    stack.sql(ASIDE.format(1, 2000))
    stack.sync()
    with stack.pg.connect() as writer:
        writer.execute("BEGIN")
        if how == "attached":
            writer.execute("ALTER TABLE t ATTACH PARTITION aside DEFAULT")
        writer.execute(ASIDE.format(2001, 2010))
        # A later commit has been delivered, so the decoder has passed those rows.
        stack.sql("CREATE TABLE later ()")
        stack.sync()
        if how == "added":
            add(stack, "aside", "append_only")
        writer.execute("COMMIT")
    table = "aside" if how == "added" else "t"
    assert_in_step(stack, table, columns="id, v")
    assert stack.pg.log().count(REREADS) == 1
    if how == "added":
        assert (len(stack.history(table)), stack.table(table)["generation"]) == (2010, 0)


def test_a_message_cannot_pass_for_rows(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", "append_only")
    decoder = workers(stack, "decoder")
    for transactional in ("true", "false"):
        stack.sql(
            f"BEGIN; SAVEPOINT s; SELECT pg_logical_emit_message({transactional}, 'bq_cdc_pack', 'none'); COMMIT"
        )
    stack.sql("INSERT INTO t VALUES (1)")
    stack.sync()
    assert (changes(stack.history("t"), "id"), workers(stack, "decoder")) == ([("INSERT", 1)], decoder)


def decoder_megabytes(stack, figure):
    return processes.memory(worker(stack, "bq_cdc decoder"), figure) >> 20


def test_short_packs_of_many_sizes_leave_no_memory_behind(make_stack):
    stack = make_stack({"logical_decoding_work_mem": "16MB"})
    stack.sql(
        "CREATE TABLE t (id int, v text); ALTER TABLE t ALTER v SET STORAGE PLAIN; CREATE TABLE aside (id int)"
    )
    add(stack, "t", "append_only")
    for width in [250, 500, 1000, 2050, 4100]:
        # Each subtransaction closes the pack.
        stack.sql(f"""BEGIN; DO $$ BEGIN FOR i IN 1..{15_000_000 // (width + 300)} LOOP
            INSERT INTO t VALUES (i, repeat('x', {width}));
            BEGIN INSERT INTO aside VALUES (i); RAISE division_by_zero; EXCEPTION WHEN others THEN NULL; END;
            END LOOP; END $$; ROLLBACK""")
    stack.sql("INSERT INTO t VALUES (0)")
    stack.sync()
    assert decoder_megabytes(stack, "RssAnon") < 70


def test_counted_rows_that_alternate_between_partitions_take_no_memory(make_stack):
    stack = make_stack({"logical_decoding_work_mem": "1MB"})
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE aside (id int) PARTITION BY LIST ((id % 2));
                 CREATE TABLE even PARTITION OF aside FOR VALUES IN (0); CREATE TABLE odd PARTITION OF aside DEFAULT""")
    add(stack, "t")
    stack.sql("INSERT INTO aside SELECT generate_series(1, 4000)")
    stack.sync()
    before = decoder_megabytes(stack, "VmHWM")
    load = "SAVEPOINT s; INSERT INTO aside SELECT generate_series(1, 200000); RELEASE s;"
    stack.sql(f"BEGIN; {load * 8} INSERT INTO t VALUES (1); COMMIT")
    assert_in_step(stack, "t")
    assert decoder_megabytes(stack, "VmHWM") - before < 20


def test_large_old_rows_leave_no_memory_behind(stack):
    stack.sql("""CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE aside (id int, v text);
                 ALTER TABLE aside REPLICA IDENTITY FULL, ALTER v SET STORAGE EXTERNAL;
                 INSERT INTO aside SELECT g, repeat('x', 10 << 20) FROM generate_series(1, 12) g""")
    add(stack, "t")
    with ExitStack() as open_at_once:
        for key in range(1, 13):
            writer = open_at_once.enter_context(stack.pg.connect())
            writer.execute(f"BEGIN; DELETE FROM aside WHERE id = {key}")
    stack.sql("INSERT INTO t VALUES (1)")
    stack.sync()
    assert decoder_megabytes(stack, "RssAnon") < 90


def test_a_decoder_that_waits_for_the_sidecar_holds_no_snapshot(make_stack):
    stack = make_stack(sidecar_args=PATIENT)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE other (id int)")
    add(stack, "t", "append_only")
    stack.sidecar.freeze()
    decoder = freeze_asleep(stack, "bq_cdc decoder")
    # With a new table the decoder empties its caches, and filling them takes a snapshot.
    stack.sql("SELECT bq_cdc.add_table('other', 'append_only')")
    stack.sql(
        "DO $$ BEGIN FOR i IN 1..5000 LOOP INSERT INTO t VALUES (i, repeat('x', 1900)); COMMIT; END LOOP; END $$"
    )
    processes.send(decoder, signal.SIGCONT)
    waiting = """SELECT backend_xmin FROM pg_stat_activity
                 WHERE pid = %s AND wait_event = 'Extension' AND xact_start < now() - interval '200 ms'"""
    snapshots = until(lambda: stack.sql(waiting, [decoder]), "the decoder to wait inside a replay")
    stack.sidecar.thaw()
    assert snapshots == [(None,)]
    assert_in_step(stack, "t")
