"""The commands of the Makefile, each with a state directory of its own."""

import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from harness import destination, processes, workload, workspace
from harness.background import Background
from harness.bigquery import BigQuery
from harness.emulator import Emulator
from harness.installation import installation
from harness.stack import MODES
from harness.wait import until


def make_command(target, *args):
    # The programs are built already, and cargo would replace them under the other tests.
    options = [
        "--no-print-directory",
        "--assume-old=build",
        "--assume-old=sidecar",
        f"--directory={workspace.CHECKOUT}",
    ]
    return ["make", *options, target, f"ARGS={shlex.join(map(str, args))}"]


def environment(**extra):
    inherited = {name: value for name, value in workspace.environment().items() if "MAKE" not in name}
    return inherited | extra


def make(target, *args, succeeds=True, **env):
    """Reads the output to its end, so a background process that kept it open would hang the test."""
    done = subprocess.run(
        make_command(target, *args),
        env=environment(**env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode == 0) == succeeds, done.stdout
    return done.stdout


@pytest.fixture
def background(tmp_path):
    background = Background(tmp_path / "state")
    yield background
    background.stop()


@pytest.fixture
def pretend_google(tmp_path):
    """An emulator that insists on tokens, and the variables that make it stand in for a real project."""
    emulator = Emulator(tmp_path / "google")
    emulator.start()
    emulator.settings(require_token=True)
    variables = destination.emulated(emulator).sidecar_environment()
    overrides = {name: value for name, value in variables.items() if name.startswith("BQ_CDC_")}
    yield emulator, overrides | {"BQ_PROJECT": "acme"}
    emulator.stop()


def reader(project, dataset, url):
    return BigQuery(destination.Destination(project, dataset, url, None, None, live=False))


def sql(env, statement):
    with psycopg.connect(
        host=env["PGHOST"], port=env["PGPORT"], user=env["PGUSER"], dbname=env["PGDATABASE"], autocommit=True
    ) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def serving_postmaster(env):
    try:
        sql(env, "SELECT")
        return int(Path(env["PGDATA"], "postmaster.pid").read_text().split()[0])
    except psycopg.OperationalError:
        return None


def pids(background):
    return {path.stem: int(path.read_text().split()[0]) for path in background.state.glob("*.process")}


def table_lines(output):
    return [[cell.strip() for cell in line.split("|")] for line in output.splitlines() if "|" in line]


def test_help_lists_every_command():
    listed = set(re.findall(r"make (\S+)", make("help")))
    assert listed >= {"build", "test", "test-live", "demo", "demo-clean", "sandbox", "sandbox-stop", "bench"}


def test_demo_shows_both_modes_and_can_be_run_twice(background):
    make("demo", "--state", background.state)
    first = pids(background)
    # A shell that has sourced the env file must still get the emulator.
    output = make("demo", "--state", background.state, **background.variables())
    assert "writing to a local BigQuery emulator" in output
    assert not any(map(processes.alive, first.values()))
    lines = table_lines(output)
    start = lines.index(["id", "customer", "status", "total", "mobile", "home_phone"]) + 1
    assert all(re.fullmatch("[0-9a-f]{12}", phone) for phone in lines[start][4:])
    assert [line[:4] for line in lines[start : start + 3]] == [
        ["1", "Amara", "paid", "42.5"],
        ["2", "Bo", "paid", "18"],
        ["4", "Dalia", "new", "99.9"],
    ]
    start = lines.index(["id", "method", "valid_from", "valid_to"]) + 1
    assert [line[:2] for line in lines[start : start + 3]] == [["1", "card"], ["2", "card"], ["2", "voucher"]]
    assert ["t", "3", "3"] in lines

    second, data = pids(background), background.stack_link.resolve()
    make("demo-clean", "--state", background.state)
    assert not any(map(processes.alive, second.values()))
    assert not data.exists()


def test_demo_on_a_terminal_ends_in_psql(background):
    ours, theirs = pty.openpty()
    command = make_command("demo", "--state", background.state)
    demo = subprocess.Popen(command, env=environment(PAGER="cat"), stdin=theirs, stdout=theirs, stderr=theirs)
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        assert demo.poll() is None, screen.decode()
        return text in screen

    try:
        until(lambda: shows(b"postgres=#"), "psql's prompt", timeout=180)
        os.write(ours, f"\\! {background.state}/bq-query 'SELECT UPPER(customer) FROM orders'\n".encode())
        until(lambda: shows(b"DALIA"), "BigQuery's answer")
        os.write(ours, b"\\q\n")
        assert demo.wait(timeout=60) == 0
    finally:
        os.close(ours)
        os.close(theirs)
        demo.terminate()
        demo.wait()


def test_demo_in_a_real_project_removes_only_its_own_tables(background, pretend_google):
    emulator, env = pretend_google
    env["BQ_DATASET"] = "shop"
    for _ in range(2):
        lines = table_lines(make("demo", "--state", background.state, **env))
        assert ["4", "Dalia", "new", "99.9"] in [line[:4] for line in lines]
    emulator.settings(require_token=False)
    bq = reader("acme", "shop", emulator.rest_url)
    bq.query("CREATE VIEW `acme.shop.demo_of_mine` AS SELECT 1 AS one")
    made = bq.tables()

    assert "BQ_PROJECT=acme BQ_DATASET=shop make demo-clean" in make(
        "demo-clean", "--state", background.state
    )
    assert bq.tables() == made
    make("demo-clean", "--state", background.state, **env)
    assert (bq.tables(), bq.routines()) == (["demo_of_mine"], [])


def test_demo_refuses_half_a_destination(background, pretend_google):
    output = make("demo", "--state", background.state, succeeds=False, **pretend_google[1])
    assert "Set both BQ_PROJECT and BQ_DATASET" in output


def test_sandbox_restarts_what_dies_and_keeps_replicating(background):
    make("sandbox", "--state", background.state)
    sourced = subprocess.check_output(["sh", "-c", '. "$0" && env', background.env_file], env={}, text=True)
    env = dict(line.split("=", 1) for line in sourced.splitlines())
    assert sql(env, "SELECT state FROM bq_cdc.status") == [("idle",)]
    sql(env, "CREATE TABLE t (id int PRIMARY KEY); SELECT bq_cdc.add_table('t')")

    def sidecar():
        return int(Path(env["SIDECAR_PIDFILE"]).read_text())

    def pg_ctl(action):
        program = [installation().bin_dir / "pg_ctl", action, "--pgdata", env["PGDATA"], "--log=/dev/null"]
        switch = workspace.server_account().switch()
        subprocess.run(program, cwd="/", stdout=subprocess.DEVNULL, check=True, **switch)

    blows = [
        (sidecar, lambda pid: os.kill(pid, signal.SIGKILL)),
        (lambda: serving_postmaster(env), lambda pid: os.kill(pid, signal.SIGKILL)),
        (lambda: serving_postmaster(env), lambda _: pg_ctl("stop")),
        (lambda: serving_postmaster(env), lambda _: pg_ctl("restart")),
    ]
    for number, (current, strike) in enumerate(blows):
        sql(env, f"INSERT INTO t VALUES ({number})")
        victim = current()
        strike(victim)
        until(lambda current=current, victim=victim: current() not in (None, victim), "a new process")
        assert sql(env, "SELECT bq_cdc.wait_for_sync()") == [(True,)]
    bq = reader(env["BQ_PROJECT"], env["BQ_DATASET"], env["BQ_REST_URL"])
    assert bq.query("SELECT id FROM t ORDER BY id") == [{"id": number} for number in range(len(blows))]

    running = [*pids(background).values(), sidecar(), serving_postmaster(env)]
    make("sandbox-stop", "--state", background.state)
    assert not any(map(processes.alive, running))
    assert not Path(env["PGDATA"]).exists()
    assert "There is no sandbox" in make("sandbox-stop", "--state", background.state)


def test_sandbox_stop_ends_what_a_killed_supervisor_left(background):
    make("sandbox", "--state", background.state)
    running = pids(background)
    assert set(running) == {"supervisor", "postgres", "sidecar", "emulator"}
    os.kill(running["supervisor"], signal.SIGKILL)
    make("sandbox-stop", "--state", background.state)
    assert not any(map(processes.alive, running.values()))


@pytest.mark.timeout(900)
def test_a_tiny_benchmark_writes_every_key(tmp_path):
    tiny = ["--rows", 3000, "--runs", 1, "--tables", 3, "--seconds", 1, "--set", "fsync=off"]
    output = make("bench", *tiny, "--output", tmp_path / "bench.json")
    results = json.loads((tmp_path / "bench.json").read_text())
    assert list(results) == [
        "stream_current_state",
        "stream_append_only",
        "copy_current_state",
        "copy_append_only",
        "postgres_cpu",
        "shaped_mb_per_s",
        "many_tables",
        "latency_p99_ms",
        "pgbench_tps",
        "sidecar_rss_mb",
        "ten_times",
        "one_row_transactions",
        "full_identity_updates",
        "large_values",
        "large_transaction",
        "unreplicated",
        "many_partitions",
        "neighbour_latency_ms",
        "repair_rows",
        "upkeep_saving",
        "bill_saving",
        "events_per_second",
    ]
    assert all(value > 0 for value in results.values())
    details = json.loads((tmp_path / "bench-details.json").read_text())
    assert results["sidecar_rss_mb"] == round(max(details["peak_rss_mb"].values()), 3)
    assert details["facts"]["many_tables, peak connections"] > 0
    seconds = details["seconds"]["stream_append_only"][0]
    assert all(seconds[kind] > 0 for kind in ("decoder", "recorder", "sidecar", "emulator"))
    table = output.partition("Median (least to most)")[2]
    for key in results:
        assert f"\n{key}" in table


def test_a_failed_benchmark_leaves_no_older_figures(tmp_path):
    output = tmp_path / "bench.json"
    output.write_text('{"ten_times": 1}')
    assert "no key starts with 'speed'" in make("bench", "--only", "speed", succeeds=False)
    assert "--no-such-flag" in make("bench", "--sidecar=--no-such-flag", "--output", output, succeeds=False)
    assert json.loads(output.read_text()) == {}


@pytest.mark.parametrize("mode", MODES)
def test_the_check_behind_the_benchmark_notices_one_changed_cell(stack, mode):
    stack.sql(workload.CREATE)
    workload.write(stack, 100)
    stack.sql("SELECT bq_cdc.add_table('orders', %s)", [mode])
    stack.sync()
    workload.verify(stack, workload.source_digest(stack))
    stack.sidecar.stop()
    stack.sql("UPDATE orders SET qty = qty + 1 WHERE id = 50")
    with pytest.raises(workload.Mismatch):
        workload.verify(stack, workload.source_digest(stack))


@pytest.mark.live
def test_a_row_reaches_the_dataset(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); SELECT bq_cdc.add_table('t')")
    stack.sync()
    assert [row["id"] for row in stack.mirror("t")] == [1]


def test_live_tests_use_the_named_project_and_remove_their_dataset(pretend_google):
    emulator, env = pretend_google
    assert "1 passed" in make("test-live", "-n0", f"{__file__}::test_a_row_reaches_the_dataset", **env)
    assert emulator.stats()["calls"]["append"] > 0
    emulator.settings(require_token=False)
    assert reader("acme", "", emulator.rest_url).request("GET", "datasets").get("datasets", []) == []


@pytest.mark.parametrize("project", ["", destination.EMULATED_PROJECT])
def test_live_tests_need_a_real_project(pretend_google, project):
    env = pretend_google[1] | {"BQ_PROJECT": project}
    assert "BQ_PROJECT does not name a real" in make("test-live", "--collect-only", succeeds=False, **env)


def test_a_workspace_that_others_can_write_to_is_refused(tmp_path):
    planted = tmp_path / workspace.root().name
    planted.mkdir()
    planted.chmod(0o777)
    done = subprocess.run(
        [sys.executable, workspace.CHECKOUT / "pg_test/sandbox.py", "start", "--state", tmp_path / "state"],
        env=environment(TMPDIR=str(tmp_path)),
        capture_output=True,
        text=True,
    )
    assert "not as a directory of yours alone" in done.stderr
    assert list(planted.iterdir()) == []
