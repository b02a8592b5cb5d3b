"""Writes a history to bqemulator, a third party's BigQuery, which was written apart from our own emulator."""

import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import add, changes, replay

from harness import destination, workspace
from harness.emulator import Emulator
from harness.processes import free_port
from harness.stack import Stack
from harness.wait import until

pytestmark = pytest.mark.timeout(900)

VENV = workspace.TARGET / "bqemulator-1.4.0"
# It needs numpy without saying so.
PACKAGES = ["bqemulator==1.4.0", "duckdb==2.0.1", "numpy"]
LAUNCH = Path(__file__).with_name("launch_bqemulator.py")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def stack(resources):
    if not (VENV / "bin" / "bqemulator").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
        subprocess.run([VENV / "bin" / "pip", "install", "--quiet", *PACKAGES], check=True)
    directory, rest, grpc = resources.directory(), free_port(), free_port()
    ports = ["--rest-host=127.0.0.1", f"--rest-port={rest}", "--grpc-host=127.0.0.1", f"--grpc-port={grpc}"]
    server = subprocess.Popen([VENV / "bin" / "python", LAUNCH, "start", *ports], env=workspace.environment())
    resources.cleanup.callback(server.wait)
    resources.cleanup.callback(server.kill)
    until(lambda: server.poll() is not None or (listens(rest) and listens(grpc)), "bqemulator to listen")
    assert server.poll() is None

    # Ours only hands out the tokens.
    tokens = Emulator(directory / "tokens")
    resources.cleanup.callback(tokens.stop)
    tokens.start()
    theirs = replace(
        destination.emulated(tokens),
        rest_endpoint=f"http://127.0.0.1:{rest}",
        write_endpoint=f"http://127.0.0.1:{grpc}",
    )
    stack = Stack(directory, live=theirs)
    resources.adopt(stack)
    # For a table in a missing dataset it answers 500, where BigQuery answers 404.
    stack.bq.request("POST", "datasets", json={"datasetReference": {"datasetId": stack.bq.dataset}})
    stack.start()
    return stack


def test_a_history_arrives_once_through_a_crash(stack):
    stack.sql("""
        CREATE TABLE t (id int PRIMARY KEY, flag bool, amount numeric(12, 2), ratio float8, name text, raw bytea,
                        day date, local timestamp, at timestamptz, clock time, doc jsonb)""")
    row = "true, 12.5, 0.25, 'Grüße', '\\x00ff', '2024-02-29', '2024-02-29 12:34:56.789', now(), '12:34:56', '[1]'"
    stack.sql(f"INSERT INTO t VALUES (1, {row}); INSERT INTO t (id) VALUES (2)")
    add(stack, "t", "append_only")
    stack.sql(f"INSERT INTO t VALUES (3, {row}); DELETE FROM t WHERE id = 2")
    stack.sync()
    stack.sidecar.kill()
    stack.sql("UPDATE t SET amount = 7 WHERE id = 1")
    stack.sidecar.start()
    stack.sync()

    history = stack.history("t")
    assert changes(history[2:], "id") == [("INSERT", 3), ("DELETE", 2), ("UPDATE-INSERT", 1)]
    source = stack.rows("SELECT * FROM t ORDER BY id")
    replayed = sorted(replay(history), key=lambda row: row["id"])
    assert [{name: row[name] for name in source[0]} for row in replayed] == source
    assert stack.sql("TABLE bq_cdc.flagged_values") == []
