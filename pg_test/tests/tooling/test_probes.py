"""The probes of `make test-live`, with an emulator that insists on tokens in the place of BigQuery."""

import os
import re
import signal
import subprocess
import sys

import pytest

from harness import destination, workspace
from harness.bigquery import BigQuery
from harness.emulator import Emulator
from harness.wait import until
from probes import appends, questions, report, runner, streams, tables, views

PROJECT = "acme"
PROGRAM = [sys.executable, "-m", "probes"]
HOME = workspace.CHECKOUT / "pg_test"
DEFAULTS = {
    "repeated_finalize": "succeed",
    "second_connection": "evict",
    "applies_without_staleness": True,
    "view_keeps_descriptions": False,
    "rename_inherits_expiry": True,
    "schema_lag_ms": 0,
    "first_answer_ms": 0,
}


@pytest.fixture(scope="module")
def shared_emulator(tmp_path_factory):
    emulator = Emulator(tmp_path_factory.mktemp("google"))
    emulator.start()
    yield emulator
    emulator.stop()


@pytest.fixture
def emulator(shared_emulator, monkeypatch):
    """Points the environment at the emulator, and fails the test if it leaves a dataset."""
    emulator = shared_emulator
    emulator.settings(require_token=True, **DEFAULTS)
    variables = destination.emulated(emulator).sidecar_environment() | {"BQ_PROJECT": PROJECT}
    for name in [name for name in os.environ if name not in variables or "MAKE" in name]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        if "MAKE" not in name:
            monkeypatch.setenv(name, value)
    yield emulator
    emulator.clear_faults()
    emulator.deny()
    # The next test starts with its rate limits unused.
    emulator.advance(10)
    assert datasets() == []


def datasets():
    reader = BigQuery(destination.real(PROJECT, ""))
    names = [
        found["datasetReference"]["datasetId"]
        for found in reader.request("GET", "datasets").get("datasets", [])
    ]
    resources = [reader.request("GET", f"datasets/{name}") for name in names]
    reader.close()
    return resources


def rows(output):
    """Each question's verdict and observation."""
    table = [line for line in output.splitlines() if line.startswith("| ")][1:]
    assert not re.search(rf"{PROJECT}|bq_cdc_probes|@|emulated|127\.0|/tmp", "\n".join(table))
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in table]
    return {question: (verdict, observed) for question, verdict, observed in cells}


@pytest.fixture
def ask(emulator, capsys):
    def ask(*probes, passes=True):
        chosen = [next(question for question in questions.ALL if question.probe is probe) for probe in probes]
        assert runner.run(PROJECT, chosen, wait_s=0) == passes
        return list(rows(capsys.readouterr().out).values())

    return ask


def test_the_table_follows_failed_tests_and_the_target_still_fails(emulator):
    options = ["--assume-old=build", f"--directory={workspace.CHECKOUT}"]
    done = subprocess.run(["make", *options, "test-live", "PYTEST=false"], capture_output=True, text=True)
    assert "Error 1" in done.stderr
    found = rows(done.stdout)
    assert [verdict for verdict, _ in found.values()] == ["yes"] * 30 + ["not probed"] * 3, done.stdout


@pytest.mark.parametrize(
    ("probe", "setting", "value", "before", "after"),
    [
        (
            streams.repeated_finalize,
            "repeated_finalize",
            "fail",
            "OK; counts 2 and then 2",
            "STREAM_FINALIZED",
        ),
        (
            streams.second_connection,
            "second_connection",
            "refuse",
            "first: ABORTED",
            "second: FAILED_PRECONDITION",
        ),
        (appends.watermark, "applies_without_staleness", False, "passed the upsert", "still NULL"),
        (
            appends.new_column,
            "schema_lag_ms",
            3_600_000,
            "the value is stored",
            "still INVALID_ARGUMENT SCHEMA_MIS",
        ),
        (views.descriptions, "view_keeps_descriptions", True, "cleared", "kept"),
        (tables.rename_expiry, "rename_inherits_expiry", False, "inherited again", "no expiry"),
    ],
)
def test_a_switch_changes_its_row(emulator, ask, probe, setting, value, before, after):
    assert before in ask(probe)[0][1]
    emulator.settings(**{setting: value})
    assert after in ask(probe)[0][1]


def test_a_slow_first_answer_is_timed_and_judged(emulator, ask, monkeypatch):
    emulator.settings(first_answer_ms=200)
    monkeypatch.setattr(appends, "FIRST_SHARED_SILENCE_S", 0.1)
    [(verdict, observed)] = ask(appends.multiplexing, passes=False)
    assert verdict == "NO"
    assert float(re.findall(r"first answer in (\S+) s", observed)[0]) >= 0.1


def test_an_answer_that_check_does_not_know_stands_out_and_is_scrubbed(emulator, ask):
    message = f"ann@example.com may not use projects/{PROJECT}/datasets/d"
    emulator.inject("get_stream", {"kind": "error", "code": "PERMISSION_DENIED", "message": message})
    assert ask(appends.missing_table, passes=False) == [("NO", "PERMISSION_DENIED: … may not use …")]


def test_a_missing_permission_or_an_outage_stops_only_its_own_probe(emulator, ask):
    emulator.deny("bigquery.tables.getData")
    emulator.inject("finalize", {"kind": "error"})
    denied, failed, other = ask(appends.list_upserts, streams.repeated_finalize, tables.stale_etag)
    assert (denied[0], failed[0], other[0]) == ("not probed", "not probed", "yes")
    assert "bigquery.tables.getData" in denied[1]
    assert "UNAVAILABLE" in failed[1]


def test_a_dataset_is_removed_although_its_creation_seemed_to_fail(emulator, ask):
    emulator.inject("datasets.insert", {"kind": "lose_ack"})
    emulator.inject("datasets.delete", {"kind": "error"})
    [(verdict, observed)] = ask(tables.stale_etag, passes=False)
    assert (verdict, observed[:3]) == ("not probed", "503")


def test_a_dataset_that_cannot_be_removed_is_named_outside_the_table(emulator, capsys, monkeypatch):
    monkeypatch.setattr(runner, "REMOVAL_S", 0)
    emulator.inject("datasets.delete", {"kind": "error"})
    assert not runner.run(PROJECT, [questions.Question("Stale", tables.stale_etag)], wait_s=0)
    [name] = re.findall(rf"bq rm -r -f -d {PROJECT}:(\w+)", capsys.readouterr().err)
    BigQuery(destination.real(PROJECT, name)).delete_dataset()


def test_ctrl_c_removes_the_labelled_datasets_and_prints_the_table(emulator):
    emulator.inject("tables.insert", {"kind": "hang"}, times=None)
    # A shell has its background jobs ignore the signal.
    command = ["env", "--default-signal=INT", *PROGRAM]
    with subprocess.Popen(command, cwd=HOME, stdout=subprocess.PIPE, text=True) as program:
        try:
            made = until(lambda: found if len(found := datasets()) == 2 else None, "both datasets")
        finally:
            program.send_signal(signal.SIGINT)
        output = program.communicate()[0]
    assert [dataset["labels"] for dataset in made] == [{"bq_cdc": "probes"}] * 2
    assert program.returncode == 130
    assert rows(output)["Finalize a stream twice"] == ("not probed", "the run ended first")


@pytest.mark.parametrize("project", ["", destination.EMULATED_PROJECT])
def test_without_a_real_project_it_refuses_before_it_reads_credentials(emulator, project, tmp_path):
    env = os.environ | {"BQ_PROJECT": project, "BQ_CDC_CREDENTIALS_FILE": str(tmp_path / "missing.json")}
    done = subprocess.run(PROGRAM, cwd=HOME, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "BQ_PROJECT does not name a real" in done.stderr


@pytest.mark.parametrize(
    ("message", "clean"),
    [
        (
            "Table acme:d.t: Permission bigquery.tables.get denied",
            "Table … Permission bigquery.tables.get denied",
        ),
        ("Off in project billing, see https://example.com/?p=1", "Off in project … see …"),
        ("'ACME' (123456789012) | ya29.a-b\n/home/ann/key.json my-org", "'…' (…) … … … …"),
    ],
)
def test_names_are_scrubbed_in_any_form(message, clean):
    assert report.scrub(message, PROJECT) == clean
