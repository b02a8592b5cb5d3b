"""Tables share the decoder, the memory and the copiers, and none keeps another from them."""

import pytest
from support import add, assert_in_step, assert_once, events, slots, wait_for_fault, wait_for_state, workers
from support.faults import HANG, PATIENT, SMALL_RANGES, emulator, fill, held_copy, wait_for_rows, worker

from harness import processes
from harness.stack import MODES
from harness.wait import until

SMALL_BUDGET = [*PATIENT, "--memory-mb", "8"]
ROWS = 60_000


def start(stack, mode="append_only"):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE quiet (id int PRIMARY KEY)")
    add(stack, "quiet", sync=False)
    add(stack, "t", mode)


def load(stack, first=1, last=ROWS):
    for low in range(first, last, 10_000):
        stack.sql(
            "INSERT INTO t SELECT g, repeat('x', 100) FROM generate_series(%s::int, %s::int) g",
            [low, low + 9_999],
        )


@pytest.mark.parametrize("mode", MODES)
def test_a_table_whose_appends_hang_does_not_hold_the_others_up(make_stack, mode):
    stack = make_stack(sidecar_args=SMALL_BUDGET)
    start(stack, mode)
    decoder = worker(stack, "bq_cdc decoder")
    emulator(stack).inject("append", HANG, table="t__" if mode == "current_state" else "t", times=1)
    stack.sql("INSERT INTO t VALUES (0)")
    wait_for_fault(stack)
    load(stack)
    stack.sql("ALTER TABLE t ADD w int; INSERT INTO quiet VALUES (1)")
    load(stack, ROWS + 1, ROWS + 10_000)
    wait_for_rows(stack, "quiet", 1)
    emulator(stack).clear_faults()
    assert_in_step(stack, "t")
    stack.sql("INSERT INTO t VALUES (-1, 'after it has rejoined', 1)")
    assert_in_step(stack, "t")
    assert (workers(stack, "decoder"), stack.table("t")["generation"]) == ([decoder], 0)


@pytest.mark.parametrize(
    ("tables", "rows"),
    [(10, "SELECT generate_series({0}000, {0}999)"), (2, "VALUES ({0}, repeat('x', 9000000))")],
    ids=["each with a small share", "with rows past the budget"],
)
def test_several_tables_that_hang_do_not_hold_the_others_up(make_stack, tables, rows):
    stack = make_stack(sidecar_args=SMALL_BUDGET)
    names = [f"stuck{number}" for number in range(tables)]
    for name in ["quiet", *names]:
        stack.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, v text)")
        add(stack, name, sync=False)
    stack.sync()
    emulator(stack).inject("append", HANG, table="stuck", times=None)
    for turn in range(tables // 2):
        for name in names:
            stack.sql(f"INSERT INTO {name} {rows.format(turn)}")
    stack.sql("INSERT INTO quiet VALUES (1)")
    wait_for_rows(stack, "quiet", 1)
    emulator(stack).clear_faults()
    for name in names:
        assert_in_step(stack, name)


@pytest.mark.parametrize("mode", MODES)
def test_a_table_that_stops_twice_in_one_transaction_replays_all_of_it(stack, mode):
    stack.sql("""
        CREATE TABLE other (id int PRIMARY KEY, v text);
        CREATE TABLE t (id int PRIMARY KEY, n int, body text) PARTITION BY RANGE (id);
        ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        CREATE TABLE p1 PARTITION OF t FOR VALUES FROM (0) TO (10000);
        CREATE TABLE p2 PARTITION OF t DEFAULT;
        INSERT INTO t VALUES (0, 0, repeat('x', 10000)), (10000, 0, repeat('x', 10000))""")
    add(stack, "other", sync=False)
    add(stack, "t", mode)
    stack.sidecar.stop()
    stack.sql("""
        INSERT INTO t SELECT g, 0, repeat('y', 100) FROM generate_series(1, 5000) g;
        UPDATE t SET n = 1 WHERE id = 0;
        INSERT INTO other SELECT g, repeat('a', 100) FROM generate_series(1, 5000) g;
        UPDATE t SET n = 1 WHERE id = 10000""")
    with stack.pg.connect() as holder, holder.transaction():
        holder.execute("REINDEX TABLE p1; REINDEX TABLE p2")
        stack.sidecar.start()
        wait_for_state(stack, "t", "error")
        wait_for_rows(stack, "other", 5000)
    assert_in_step(stack, "t")


@pytest.mark.parametrize(("spare_slots", "keeps_decoder"), [(2, True), (1, False)])
def test_a_table_catches_up_by_a_replayer_if_a_slot_can_be_spared(make_stack, spare_slots, keeps_decoder):
    stack = make_stack({"max_replication_slots": 1 + spare_slots})
    start(stack)
    decoder = worker(stack, "bq_cdc decoder")
    stack.sql("SELECT bq_cdc.pause('t')")
    load(stack, 1, 20_000)
    stack.sql("INSERT INTO quiet VALUES (1)")
    wait_for_rows(stack, "quiet", 1)
    stack.sql("SELECT bq_cdc.resume('t')")
    assert_once(stack, 20_000)
    assert (worker(stack, "bq_cdc decoder") == decoder) == keeps_decoder
    until(lambda: len(slots(stack)) == 1 and not workers(stack, "replayer"), "the replayer to leave")


@pytest.mark.parametrize("victim", ["replayer", "decoder", "database"])
def test_a_replay_survives_the_end_of_either_worker_and_makes_way_for_a_drop(make_stack, victim):
    stack = make_stack(sidecar_args=SMALL_BUDGET)
    start(stack)
    stack.sql("SELECT bq_cdc.pause('t')")
    load(stack)
    stack.sql("INSERT INTO quiet VALUES (1)")
    wait_for_rows(stack, "quiet", 1)
    emulator(stack).inject("append", HANG, skip=1)
    stack.sql("SELECT bq_cdc.resume('t')")
    wait_for_fault(stack)
    assert "replayer" in {row[0] for row in stack.sql("SELECT worker FROM bq_cdc.workers")}
    if victim == "database":
        stack.disconnect()
        with stack.pg.connect("template1") as other:
            other.execute("DROP DATABASE postgres")
            assert other.execute("TABLE pg_replication_slots").fetchall() == []
        return
    stack.sql("SELECT pg_terminate_backend(%s)", [worker(stack, f"bq_cdc {victim}")])
    emulator(stack).clear_faults()
    assert_once(stack, ROWS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("moment", ["before its snapshot", "during its copy"])
def test_a_copy_that_waits_for_a_lock_makes_way(make_stack, mode, moment):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    fill(stack, "other")
    if moment == "during its copy":
        with held_copy(stack):
            add(stack, "t", mode, sync=False)
    else:
        stack.sql("CREATE TABLE first (id int PRIMARY KEY)")
        add(stack, "first")
        stack.sql("SELECT bq_cdc.add_table('t', %s), bq_cdc.pause('t')", [mode])
    with stack.pg.connect() as locker:
        locker.execute("BEGIN; LOCK TABLE t")
        emulator(stack).clear_faults()
        stack.sql("UPDATE bq_cdc.sources SET paused = false; SELECT bq_cdc.resume()")
        worker(stack, "bq_cdc copier")
        add(stack, "other", sync=False)
        wait_for_state(stack, "other", "streaming")
        locker.execute("COMMIT")
    assert_in_step(stack, "t")


def test_a_dropped_table_gets_no_copier(make_stack):
    stack = make_stack({"log_min_messages": "debug1"}, start_sidecar=False)
    stack.sql("CREATE TABLE gone (id int PRIMARY KEY); SELECT bq_cdc.add_table('gone')")
    stack.sql("DROP TABLE gone; CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t')")
    stack.sidecar.start()
    stack.sync()
    assert stack.pg.log().count('starting background worker process "bq_cdc copier"') == 1


@pytest.mark.parametrize("keeps", [False, True])
def test_many_truncates_in_one_transaction_make_one_table(stack, keeps):
    stack.sql(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE p PARTITION OF t DEFAULT"
    )
    stack.sql("SELECT bq_cdc.add_table('t', keep_detached => %s)", [keeps])
    stack.sync()
    before = emulator(stack).stats()["calls"]
    stack.sql("DO $$ BEGIN FOR i IN 1..300 LOOP TRUNCATE t; INSERT INTO t VALUES (i); END LOOP; END $$")
    stack.sync()
    after = emulator(stack).stats()["calls"]
    assert [row["id"] for row in stack.bq.query("SELECT id FROM replica.t")] == [300]
    assert sum(count - before.get(call, 0) for call, count in after.items()) < 50
    assert events(stack, "error") == []


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ("z text[]", "ARRAY[repeat(chr(1), 15000000)]"),
        ("z text[], y text[], x text[]", ", ".join(["ARRAY[repeat(chr(1), 5000000)]"] * 3)),
        ("z json", """('["\\ud800' || repeat('\\\\', 7000000) || '"]')::json"""),
        (", ".join(f"n{number} numeric" for number in range(600)), ", ".join(["1e131000"] * 600)),
    ],
    ids=["one array", "three arrays", "a flagged value", "long numbers"],
)
def test_no_encoding_of_a_row_takes_the_sidecar_far_past_its_budget(stack, columns, values):
    stack.sql(f"CREATE TABLE t (id int PRIMARY KEY, {columns})")
    add(stack, "t")
    stack.sql(f"INSERT INTO t SELECT g, {values} FROM generate_series(1, 4) g")
    stack.sync()
    assert len(stack.physical("t")) == 4
    assert processes.peak_memory(stack.sidecar.pid) < 256 << 20


def test_rows_that_grow_in_many_tables_at_once_take_turns(stack):
    """Each is 1 kB in Postgres, and 17 MB in a request."""
    names = [f"wide{number}" for number in range(16)]
    columns, values = ", ".join(f"n{number} numeric" for number in range(130)), ", ".join(["1e131000"] * 130)
    for name in names:
        stack.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, {columns})")
        add(stack, name, sync=False)
    stack.sync()
    emulator(stack).settings(defer_decoding=True)
    stack.sql("; ".join(f"INSERT INTO {name} VALUES (1, {values})" for name in names))
    stack.sync()
    assert stack.sql("SELECT inserts FROM bq_cdc.traffic") == [(1,)] * 16
    assert processes.peak_memory(stack.sidecar.pid) < 256 << 20


def test_a_grown_row_that_hangs_leaves_room_for_another(make_stack):
    stack = make_stack(sidecar_args=SMALL_BUDGET)
    for name in ["stuck", "quiet"]:
        stack.sql(f"CREATE TABLE {name} (id int PRIMARY KEY, a numeric, b numeric, c numeric)")
        add(stack, name)
    emulator(stack).inject("append", HANG, table="stuck", times=None)
    stack.sql("INSERT INTO stuck VALUES (1, 1e131000, 1e131000, 1e131000)")
    wait_for_fault(stack)
    stack.sql("INSERT INTO quiet TABLE stuck")
    wait_for_rows(stack, "quiet", 1)
