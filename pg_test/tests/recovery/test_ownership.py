"""Only the server that owns a table's objects writes to them, and only `take_over` changes who that is."""

import contextlib
import shutil

import psycopg
import pytest
from support import add_pair, assert_pair_in_step, events, on_pair
from support.choosing import acting_as, paste, refusal, said, stopped
from support.compaction import assert_compacts
from support.faults import HANG, emulator, switch_to, wait_for_error

from harness import workspace
from harness.wait import until

TABLE = "CREATE TABLE {t} (id int PRIMARY KEY, v text); INSERT INTO {t} VALUES (1, 'production')"
NOT_OURS = "this table of another database or server"


@pytest.fixture
def new_server(stack, make_postgres):
    settings = {"shared_preload_libraries": "bq_cdc", "wal_level": "logical"}
    return lambda: make_postgres({**settings, "bq_cdc.socket": stack.sidecar.socket})


@pytest.fixture(params=["dump", "base backup"])
def make_copy(request, stack, new_server):
    def make():
        if request.param == "dump":
            copy = new_server()
            copy.run("psql", "--set=ON_ERROR_STOP=1", input=stack.pg.run("pg_dump"))
        else:
            copy = stack.clone()
            copy.start()
        return copy

    return make


def values(stack, name, dataset="replica"):
    # A history's marker has no id.
    return sorted(row["v"] for row in stack.bq.query(f"SELECT v FROM {dataset}.{name} WHERE id IS NOT NULL"))


def objects(stack):
    return {name: stack.bq.table(name)["etag"] for name in stack.bq.tables()}


def test_resume_on_a_copy_writes_nothing_of_the_originals_and_names_both_ways(stack, make_copy):
    add_pair(stack, TABLE)
    original, before = stack.pg, objects(stack)
    switch_to(stack, make_copy())
    stack.sql("SELECT bq_cdc.pause()")
    on_pair(stack, "UPDATE {t} SET v = 'test data'")
    assert "writes only where no other server does" in said(stack, "SELECT bq_cdc.resume()")
    on_pair(
        stack,
        "SELECT bq_cdc.resync('{t}'), bq_cdc.alter_table('{t}', exclude_columns => '{v}', old_rows => 'keep')",
    )
    for table in ["mirror", "history"]:
        hint = stopped(stack, table, NOT_OURS)["hint"]
        assert "another dataset" in hint and "bq_cdc.take_over()" in hint
        _, refused = refusal(stack, f"SELECT bq_cdc.remove_table('{table}', drop_data => true)")
        assert f"replica.{table}" in refused and f"bq_cdc.take_over('public.{table}')" in refused
    on_pair(stack, "SELECT bq_cdc.remove_table('{t}', force => true)")
    stack.sync()
    assert objects(stack) == before
    assert stack.bq.query("SELECT v FROM replica.history_as_of(CURRENT_TIMESTAMP())") == [{"v": "production"}]

    switch_to(stack, original)
    on_pair(stack, "INSERT INTO {t} VALUES (2, 'production')")
    assert_pair_in_step(stack)
    assert events(stack, "gap") == []


def test_a_test_copy_leaves_a_table_with_a_dataset_of_its_own_alone(stack, make_copy):
    stack.sql(TABLE.format(t="o") + "; " + TABLE.format(t="f"))
    stack.sql("SELECT bq_cdc.add_table('o'), bq_cdc.add_table('f', dataset => 'finance')")
    stack.sync()
    switch_to(stack, make_copy())
    stack.sql("UPDATE o SET v = 'test data'; UPDATE f SET v = 'test data'")
    stack.sql("SELECT bq_cdc.set_destination(%s, 'staging'), bq_cdc.resume()", [stack.bq.project])
    stopped(stack, "f", NOT_OURS)
    stack.sql("SELECT bq_cdc.alter_table('f', dataset => 'staging')")
    stack.sync()
    assert values(stack, "o") + values(stack, "f", "finance") == ["production"] * 2
    assert values(stack, "o", "staging") + values(stack, "f", "staging") == ["test data"] * 2


@pytest.mark.parametrize(
    "move",
    [
        "set_destination(project, 'staging')",
        "alter_table('{t}', dataset => 'staging')",
        "remove_table('{t}'), bq_cdc.add_table('{t}', dataset => 'staging')",
    ],
)
@pytest.mark.parametrize("resumes", [True, False])
def test_a_test_copy_forgets_the_originals_places(stack, make_copy, move, resumes):
    add_pair(stack, TABLE)
    on_pair(stack, "SELECT bq_cdc.alter_table('{t}', bq_name => '{t}_moved')")
    stack.sync()
    before = objects(stack)
    switch_to(stack, make_copy())
    if resumes:
        stack.sql("SELECT bq_cdc.resume()")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="cannot delete data"):
        stack.sql("SELECT bq_cdc.alter_table('history', exclude_columns => '{v}', old_rows => 'delete')")
    on_pair(stack, f"SELECT bq_cdc.{move} FROM (SELECT '{stack.bq.project}' AS project) p")
    assert {row[2] for row in stack.sql("SELECT * FROM bq_cdc.take_over()")} <= {"staging"}
    on_pair(stack, "SELECT bq_cdc.remove_table('{t}', drop_data => true)")
    stack.sync()
    assert objects(stack) == before


def test_a_test_copy_does_not_take_the_places_of_tables_that_were_removed(stack, make_copy):
    add_pair(stack, TABLE)
    on_pair(stack, "SELECT bq_cdc.remove_table('{t}')")
    stack.sync()
    before = objects(stack)
    switch_to(stack, make_copy())
    stack.sql("SELECT bq_cdc.add_table('history', 'append_only', dataset => 'staging')")
    assert [row[2:] for row in stack.sql("SELECT * FROM bq_cdc.take_over()")] == [("staging", "history")]
    stack.sql("SELECT bq_cdc.remove_table('history', drop_data => true)")
    assert (
        "cannot delete data" in refusal(stack, "SELECT bq_cdc.remove_table('mirror', drop_data => true)")[1]
    )
    stack.sync()
    assert objects(stack) == before


def test_a_table_that_is_added_again_on_a_copy_and_hides_more_needs_old_rows(stack, make_copy):
    add_pair(stack, TABLE)
    switch_to(stack, make_copy())
    stack.sql("SELECT bq_cdc.remove_table('history')")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="needs old_rows"):
        stack.sql("SELECT bq_cdc.add_table('history', 'append_only', exclude_columns => '{v}')")


def test_a_copy_remembers_its_own_places_when_a_table_is_removed_from_the_originals(stack, make_copy):
    add_pair(stack, TABLE)
    switch_to(stack, make_copy())
    stack.sql("SELECT bq_cdc.set_destination(%s, 'staging'), bq_cdc.resume()", [stack.bq.project])
    stack.sync()
    stack.sql("SELECT bq_cdc.alter_table('history', dataset => 'replica')")
    stopped(stack, "history", NOT_OURS)
    stack.sql("""SELECT bq_cdc.remove_table('history');
                 SELECT bq_cdc.add_table('history', 'append_only', mask => '{"v": "null"}', old_rows => 'delete')""")
    stack.sync()
    assert values(stack, "history", "staging") + values(stack, "history") == [None, "production"]


def test_a_test_copy_may_delete_in_its_own_dataset_at_once(stack, make_copy):
    add_pair(stack, TABLE)
    switch_to(stack, make_copy())
    stack.sql(f"""SELECT bq_cdc.set_destination('{stack.bq.project}', 'staging'), bq_cdc.resume();
                  SELECT bq_cdc.alter_table('history', mask => '{{"v": "null"}}', old_rows => 'delete')""")
    stack.sync()
    assert values(stack, "history", "staging") + values(stack, "history") == [None, "production"]


def test_a_former_place_that_is_closed_to_us_does_not_hold_a_takeover_up(stack, make_copy):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_table('t', dataset => 'former')")
    stack.sync()
    stack.sql("SELECT bq_cdc.alter_table('t', dataset => 'replica')")
    stack.sync()
    denied = {"kind": "error", "http": 403, "reason": "accessDenied"}
    emulator(stack).inject("tables.list", denied, table="former", times=None)
    switch_to(stack, make_copy())
    stack.sql("SELECT bq_cdc.take_over()")
    stack.sync()
    assert "former.t is not taken over" in events(stack, "error")[0]


@pytest.mark.parametrize("call", ["resume()", "take_over()"])
def test_a_copy_does_not_finish_a_deletion_of_the_originals(stack, make_copy, call):
    add_pair(stack, TABLE)
    stack.sidecar.stop()
    stack.sql("SELECT bq_cdc.remove_table('history', drop_data => true)")
    clone = make_copy()
    stack.sidecar.start()
    stack.sql("SELECT bq_cdc.add_table('history', 'append_only')")
    stack.sync()
    switch_to(stack, clone)
    stack.sql("SELECT bq_cdc.set_destination(%s, 'staging')", [stack.bq.project])
    assert "history: its data in" in said(stack, f"SELECT bq_cdc.{call}")
    stack.sync()
    assert values(stack, "history") == ["production"]


def test_take_over_lists_what_it_takes_and_the_original_stops_and_can_take_it_back(stack, make_copy):
    add_pair(stack, TABLE)
    assert_compacts(stack, "history")
    assert stack.sql("SELECT * FROM bq_cdc.take_over()") == []
    original, copy = stack.pg, make_copy()
    switch_to(stack, copy)
    on_pair(stack, "UPDATE {t} SET v = 'copy'")
    taken = stack.sql("SELECT * FROM bq_cdc.take_over()")
    assert taken == [(f"public.{name}", stack.bq.project, "replica", name) for name in ["history", "mirror"]]
    assert_pair_in_step(stack)
    assert_compacts(stack, "history")
    assert len([name for name in stack.bq.tables() if name.startswith("mirror__g")]) == 1

    switch_to(stack, original)
    hints = [
        stopped(stack, table, "another server has taken over")["hint"] for table in ["history", "mirror"]
    ]
    on_pair(stack, "UPDATE {t} SET v = 'original'")
    assert not stack.value("SELECT bq_cdc.wait_for_sync('0.5 s')")
    assert values(stack, "mirror") + values(stack, "history_current") == ["copy"] * 2

    paste(stack, hints[0])
    assert_pair_in_step(stack)
    assert values(stack, "mirror") + values(stack, "history_current") == ["original"] * 2


def test_a_new_cluster_adopts_the_tables_of_another_with_their_past(stack, new_server):
    add_pair(stack, TABLE)
    on_pair(stack, "UPDATE {t} SET v = 'blue'")
    stack.sync()
    stack.pg.stop()
    switch_to(stack, new_server())
    stack.sql("CREATE EXTENSION bq_cdc")
    stack.sql("SELECT bq_cdc.set_destination(%s, 'replica')", [stack.bq.project])
    on_pair(stack, TABLE.replace("production", "green"))
    stack.sql("SELECT bq_cdc.add_table('mirror'), bq_cdc.add_table('history', 'append_only')")
    stopped(stack, "history", NOT_OURS)
    assert len(stack.sql("SELECT * FROM bq_cdc.take_over('history')")) == 1
    stopped(stack, "mirror", NOT_OURS)
    stack.sql("SELECT bq_cdc.alter_table('mirror', row_filter => 'id > 0')")
    assert "stay as their former owner wrote them" in said(stack, "SELECT bq_cdc.take_over('mirror')")
    assert_pair_in_step(stack)
    assert values(stack, "history_versions") == ["blue", "green", "production"]
    assert stack.table("history")["generation"] == 1
    on_pair(stack, "SELECT bq_cdc.remove_table('{t}', drop_data => true)")
    stack.sync()
    assert stack.bq.tables() == []


def test_take_over_includes_the_places_that_a_table_has_left(stack, make_copy):
    add_pair(stack, TABLE)
    stack.sql("SELECT bq_cdc.remove_table('mirror'), bq_cdc.alter_table('history', bq_name => 'moved')")
    stack.sync()
    original = stack.pg
    switch_to(stack, make_copy())
    # It would make its history again, if it found that deleted before it saw it taken.
    original.stop()
    assert [row[3] for row in stack.sql("SELECT * FROM bq_cdc.take_over()")] == ["history", "moved", "mirror"]
    on_pair(stack, "SELECT bq_cdc.remove_table('{t}', drop_data => true)")
    stack.sync()
    assert stack.bq.tables() == []


def test_take_over_needs_the_right_to_read_the_tables(stack):
    add_pair(stack, TABLE)
    stack.sql("CREATE ROLE admin; SELECT bq_cdc.grant_admin('admin')")
    with acting_as(stack, "admin"), pytest.raises(psycopg.errors.InsufficientPrivilege):
        stack.sql("SELECT bq_cdc.take_over('mirror')")


def test_a_new_database_under_an_old_name_is_refused(make_stack):
    stack = make_stack(extension=False)
    setup = f"""CREATE EXTENSION bq_cdc; SELECT bq_cdc.set_destination('{stack.bq.project}', 'replica');
                {TABLE.format(t="t")}; SELECT bq_cdc.add_table('t')"""
    stack.sql("CREATE DATABASE shop")
    with stack.pg.connect("shop") as shop:
        shop.execute(setup.encode())
        assert shop.execute("SELECT bq_cdc.wait_for_sync()").fetchone() == (True,)
    stack.sql("ALTER DATABASE shop RENAME TO shop_eu")
    stack.sql("CREATE DATABASE shop")
    with stack.pg.connect("shop") as shop:
        shop.execute(setup.replace("production", "unrelated").encode())
        error = until(lambda: shop.execute("SELECT last_error FROM bq_cdc.tables").fetchone()[0], "an error")
    assert NOT_OURS in error and values(stack, "t") == ["production"]


def test_the_same_database_goes_on_in_its_tables_after_the_extension_is_created_again(stack):
    add_pair(stack, TABLE)
    stack.sql("DROP EXTENSION bq_cdc; CREATE EXTENSION bq_cdc")
    stack.sql("SELECT bq_cdc.set_destination(%s, 'replica')", [stack.bq.project])
    stack.sql("SELECT bq_cdc.add_table('mirror'), bq_cdc.add_table('history', 'append_only')")
    assert_pair_in_step(stack)


@contextlib.contextmanager
def undone_by_a_snapshot(stack):
    data, snapshot = stack.pg.data_dir, stack.directory / "snapshot"
    stack.pg.stop()
    shutil.copytree(data, snapshot)
    stack.pg.start()
    yield
    stack.pg.stop()
    # Written in place, the files keep their inodes.
    shutil.copytree(snapshot, data, dirs_exist_ok=True)
    for path in data.rglob("*"):
        workspace.give_to_server(path)
    stack.pg.start()


def test_a_disk_that_goes_back_to_a_snapshot_is_noticed_by_a_mirror(stack):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_table('t')")
    stack.sync()
    with undone_by_a_snapshot(stack):
        stack.sql("CREATE TABLE filler AS SELECT generate_series(1, 50000)")
        stack.sql("UPDATE t SET v = 'lost'; INSERT INTO t VALUES (2, 'lost')")
        stack.sync()
    stack.sql("UPDATE t SET v = 'after the restore'")
    paste(stack, wait_for_error(stack, "restored, cloned or promoted")["hint"])
    stack.sync()
    assert values(stack, "t") == ["after the restore"]


def test_a_removed_mirror_notices_a_snapshot_also_after_a_takeover_that_took_nothing(stack):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_table('t')")
    stack.sync()
    stack.sidecar.stop()
    stack.sql("INSERT INTO t VALUES (2, 'last'); SELECT bq_cdc.remove_table('t')")
    with undone_by_a_snapshot(stack):
        stack.sidecar.start()
        stack.sync()
        stack.sidecar.stop()
    stack.sql("SELECT bq_cdc.take_over()")
    stack.sidecar.start()
    wait_for_error(stack, "restored, cloned or promoted")


def test_a_removed_table_writes_nothing_into_objects_that_were_taken_back(stack, make_copy):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_table('t', 'history')")
    stack.sync()
    original, copy = stack.pg, make_copy()
    stack.sidecar.stop()
    stack.sql("UPDATE t SET v = 'late'; SELECT bq_cdc.remove_table('t')")
    stack.sql("SELECT bq_cdc.pause()")
    stack.sidecar.start()

    switch_to(stack, copy)
    stack.sql("UPDATE t SET v = 'copy'")
    stack.sql("SELECT bq_cdc.take_over()")
    stack.sync()
    # The new objects begin with the generation that the original knows.
    stack.sql("SELECT bq_cdc.remove_table('t', drop_data => true), bq_cdc.add_table('t', 'history')")
    stack.sync()

    switch_to(stack, original)
    copy.stop()
    stack.sql("SELECT bq_cdc.take_over()")
    until(lambda: not stack.sql("TABLE bq_cdc.errands"), "the objects to be taken back")
    stack.sidecar.kill()
    stack.sidecar.start()
    stack.sql("SELECT bq_cdc.resume()")
    stack.sync()
    assert values(stack, "t") == ["copy"]
    assert any("Another server" in gap for gap in events(stack, "gap"))


def test_a_history_uses_no_new_stream_in_a_table_that_has_become_anothers(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t', 'append_only')")
    stack.sync()
    # The stream that its marker went by would serve for the first change.
    stack.sidecar.stop()
    stack.sidecar.start()
    stack.sync()
    labels = {"bq_cdc_owner": "another"}
    stack.bq.request("PATCH", f"datasets/{stack.bq.dataset}/tables/t", json={"labels": labels})
    stack.sql("INSERT INTO t VALUES (1)")
    stopped(stack, "t", "another server has taken over")
    assert [row for row in stack.bq.list_rows("t") if row["id"] is not None] == []


def test_a_copy_of_a_test_copy_takes_nothing_of_the_first_original(stack, make_copy):
    add_pair(stack, TABLE)
    original = stack.pg
    switch_to(stack, make_copy())
    stack.sql("SELECT bq_cdc.remove_table('history')")
    stack.sql("SELECT bq_cdc.set_destination(%s, 'staging'), bq_cdc.resume()", [stack.bq.project])
    stack.sync()
    staging = stack.pg
    switch_to(stack, make_copy())
    staging.stop()
    assert stack.sql("SELECT bq_name, dataset FROM bq_cdc.take_over()") == [("mirror", "staging")]
    drop = "SELECT bq_cdc.remove_table('history', drop_data => true)"
    assert "replica.history" in refusal(stack, drop)[1]
    stack.sync()
    assert values(stack, "history_current") == ["production"]

    # One that has not yet seen the take-over would make its deleted table again.
    original.stop()
    # As the hint says.
    stack.sql("SELECT bq_cdc.add_table('history', 'append_only', dataset => 'replica')")
    stack.sql("SELECT bq_cdc.take_over('history')")
    stack.sync()
    stack.sql(drop)
    stack.sync()
    assert "history" not in stack.bq.tables()


@pytest.mark.parametrize("first", ["set_salt(repeat('s', 40))", "take_over('mirror')"])
def test_the_steps_of_a_restore_in_any_order_take_a_removed_tables_place(stack, new_server, first):
    add_pair(stack, TABLE)
    stack.sql("SELECT bq_cdc.remove_table('history')")
    stack.sync()
    original, copy = stack.pg, new_server()
    copy.run("psql", "--set=ON_ERROR_STOP=1", input=original.run("pg_dump"))
    switch_to(stack, copy)
    original.stop()
    stack.sql(f"SELECT bq_cdc.{first}")
    assert ("history",) in stack.sql("SELECT bq_name FROM bq_cdc.take_over()")
    stack.sql("SELECT bq_cdc.remove_table('history', drop_data => true)")
    stack.sync()
    assert "history" not in stack.bq.tables()


def test_a_view_is_still_watched_after_a_look_at_it_has_timed_out(stack):
    stack.sql(TABLE.format(t="t") + "; SELECT bq_cdc.add_table('t')")
    stack.sync()
    emulator(stack).inject("tables.get", HANG)
    stack.sql("INSERT INTO t VALUES (2, 'x')")
    stack.sync()
    assert emulator(stack).faults()[-1]["fired"]
    stack.bq.delete("t")
    until(lambda: "t" in stack.bq.tables(), "the view to be made again")
