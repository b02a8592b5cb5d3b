"""The workers come and go with the extension, and are never in the way."""

import pytest
from support import add, assert_in_step, changes, slots, workers

from harness.stack import MODES
from harness.wait import until


def replicate_in(stack, database):
    """Creates the database, with a table that goes to a dataset of the database's name."""
    stack.sql(f"CREATE DATABASE {database}")
    with stack.pg.connect(database) as connection:
        connection.execute("CREATE EXTENSION bq_cdc")
        connection.execute("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, database])
        connection.execute("CREATE TABLE t (name text PRIMARY KEY); SELECT bq_cdc.add_table('t')")
    write_in(stack, database, "first")


def write_in(stack, database, name):
    with stack.pg.connect(database) as connection:
        connection.execute("INSERT INTO t VALUES (current_database() || ' ' || %s)", [name])
        assert connection.execute("SELECT bq_cdc.wait_for_sync()").fetchone() == (True,)


def names_in(stack, dataset):
    return [row["name"] for row in stack.bq.query(f"SELECT name FROM {dataset}.t ORDER BY name")]


def test_several_databases_replicate_side_by_side_and_go_on_after_a_restart(make_stack):
    stack = make_stack(extension=False)
    for database in ["a", "b"]:
        replicate_in(stack, database)
    stack.pg.restart()
    # Nobody has called bq_cdc since the restart.
    until(lambda: len(workers(stack, "decoder")) == 2, "both decoders to start")
    for database in ["a", "b"]:
        write_in(stack, database, "second")
        assert names_in(stack, database) == [f"{database} first", f"{database} second"]
    assert len(slots(stack)) == 2


@pytest.mark.parametrize("sidecar", ["running", "frozen"])
def test_drop_database_goes_through_and_leaves_no_slot(make_stack, sidecar):
    stack = make_stack(extension=False)
    replicate_in(stack, "a")
    if sidecar == "frozen":
        stack.sidecar.freeze()
    stack.sql("DROP DATABASE a")
    assert slots(stack) == []
    until(lambda: not workers(stack, "recorder"), "the recorder to stay away")


def test_a_database_can_be_renamed_and_copied_and_the_copy_starts_paused(make_stack):
    stack = make_stack(extension=False)
    replicate_in(stack, "a")
    stack.sql("ALTER DATABASE a RENAME TO b")
    write_in(stack, "b", "second")
    stack.sql("CREATE DATABASE c TEMPLATE b")
    write_in(stack, "b", "third")
    assert names_in(stack, "a") == ["a first", "b second", "b third"]
    with stack.pg.connect("c") as copy:
        assert copy.execute("SELECT state FROM bq_cdc.status").fetchone() == ("paused",)


@pytest.mark.live
def test_drop_extension_leaves_no_slot_worker_or_schema_and_it_can_be_created_again(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t")
    stack.sql("BEGIN; DROP EXTENSION bq_cdc; ROLLBACK")
    stack.sql("INSERT INTO t VALUES (2)")
    assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0

    stack.sql("DROP EXTENSION bq_cdc")
    until(lambda: not (slots(stack) or workers(stack, "recorder") or workers(stack, "decoder")), "all to go")
    assert stack.value("SELECT to_regnamespace('bq_cdc')") is None

    stack.sql("DELETE FROM t WHERE id = 1; CREATE EXTENSION bq_cdc")
    stack.sql("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])
    add(stack, "t")
    assert_in_step(stack, "t")


def test_a_slot_that_a_crash_left_behind_is_dropped(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    stack.pg.configure(shared_preload_libraries="")
    stack.pg.restart()
    # As if the server had crashed before the slot was dropped.
    stack.sql("ALTER EVENT TRIGGER bq_cdc_before_drop DISABLE")
    stack.sql("DROP EXTENSION bq_cdc")
    assert slots(stack)
    stack.pg.configure(shared_preload_libraries="bq_cdc")
    stack.pg.restart()
    until(lambda: not slots(stack), "the slot to go")


@pytest.mark.live
def test_the_slot_goes_with_the_last_table(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t")
    assert len(slots(stack)) == 1
    stack.sql("SELECT bq_cdc.remove_table('t')")
    until(lambda: not slots(stack), "the slot to go")
    assert stack.status()["state"] == "idle"
    assert stack.sql("SELECT * FROM bq_cdc.lanes") == []


@pytest.mark.live
@pytest.mark.parametrize("mode", MODES)
def test_a_restart_of_either_side_goes_on_from_the_stored_state(stack, mode):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (0)")
    add(stack, "t", mode)
    stops = [stack.sidecar.stop, stack.sidecar.kill, stack.pg.stop, stack.pg.crash]
    starts = [stack.sidecar.start] * 2 + [stack.pg.start] * 2
    for number, (stop, start) in enumerate(zip(stops, starts, strict=True), start=1):
        stack.sql("INSERT INTO t VALUES (%s)", [number])
        stop()
        start()
        assert_in_step(stack, "t")
    assert stack.table("t")["generation"] == 0
    if mode == "append_only":
        assert changes(stack.history("t"), "id") == [("INSERT", number) for number in range(5)]


@pytest.mark.live
def test_the_stream_its_offset_and_its_watermark_are_in_the_extensions_tables(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    add(stack, "t", "append_only")
    stack.sql("INSERT INTO t VALUES (1), (2), (3)")
    stack.sync()
    lane = stack.row("SELECT * FROM bq_cdc.lanes")
    assert "/tables/t/streams/" in lane["stream_name"]
    # The marker of the copy went by the same stream.
    assert (lane["next_offset"], lane["watermark"]) == (
        4,
        stack.history("t")[-1]["_etl_change_sequence_number"],
    )


def test_a_databases_own_settings_do_not_reach_the_workers(make_stack):
    stack = make_stack(extension=False)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, span interval); INSERT INTO t VALUES (1, '1 day')")
    for setting in [
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
        "IntervalStyle = iso_8601",
        "search_path = nowhere",
    ]:
        stack.sql(f"ALTER DATABASE postgres SET {setting}")
    stack.sql("CREATE EXTENSION bq_cdc")
    stack.sql("SELECT bq_cdc.set_destination(%s, %s)", [stack.bq.project, stack.bq.dataset])
    add(stack, "t")
    assert [row["span"] for row in stack.physical("t")] == ["1 day"]
