"""Installs bq_cdc into this system in both ways, runs the README's SQL on a Debian cluster, and removes it.

Each way builds in a clone, which is deleted before anything runs. The sidecar is started as its unit
says, but not by systemd, and only after it has been pointed at the emulator.
"""

import contextlib
import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import clones, destination
from harness.bigquery import BigQuery
from harness.emulator import Emulator
from harness.installation import major, pg_config
from harness.wait import until
from harness.workspace import CHECKOUT

pytestmark = pytest.mark.timeout(3600)

CLUSTER = [str(major()), "bq_cdc_test"]
PACKAGES = [f"postgresql-{major()}-bq-cdc", "bq-cdc-sidecar"]
UNIT = Path("/lib/systemd/system/bq-cdc-sidecar.service")
SOCKET = Path("/run/bq-cdc/sidecar.sock")
SHOP = """
CREATE TABLE orders (id int PRIMARY KEY, status text); INSERT INTO orders VALUES (1, 'paid');
CREATE TABLE payments (id int PRIMARY KEY, amount int); INSERT INTO payments VALUES (1, 10);
"""


def run(*command):
    return clones.run(Path("/"), *command)


def can(user, *test):
    return subprocess.run(["runuser", "-u", user, "--", "test", *test]).returncode == 0


def traces():
    places = ["/etc", "/run", "/usr/bin", "/usr/local/bin", "/usr/lib", "/usr/share", "/var/lib"]
    users = [user.pw_name for user in pwd.getpwall() if user.pw_name == "bq-cdc"]
    return run("find", *places, "-ignore_readdir_race", "-name", "*bq[-_]cdc*").split() + users


@pytest.fixture(autouse=True)
def untouched_system():
    if os.geteuid() != 0 or not pg_config("--bindir")[0].startswith("/usr/lib/postgresql/"):
        pytest.fail("This takes root and Debian's Postgres.", pytrace=False)
    if found := traces():
        pytest.fail(f"bq_cdc is installed here, and this test would remove it: {found}", pytrace=False)
    yield
    assert traces() == []


@pytest.fixture
def google(tmp_path):
    emulator = Emulator(tmp_path / "google")
    emulator.start()
    yield destination.emulated(emulator)
    emulator.stop()


@contextlib.contextmanager
def sidecar(program, google, credentials):
    shutil.copy(google.credentials_file, credentials)
    shutil.chown(credentials, "root", "bq-cdc")
    credentials.chmod(0o640)
    environment = google.sidecar_environment() | {
        "BQ_CDC_CREDENTIALS_FILE": str(credentials),
        "BQ_CDC_METRICS_ADDRESS": "off",
    }
    process = subprocess.Popen(
        [program], cwd="/", env=environment, user="bq-cdc", group="bq-cdc", extra_groups=[]
    )
    try:
        until(SOCKET.exists, "the sidecar to listen")
        assert can("postgres", "-w", SOCKET) and not can("nobody", "-e", SOCKET)
        assert not can("postgres", "-r", credentials)
        yield
    finally:
        process.terminate()
        process.wait()
        credentials.unlink()


def psql(sql):
    command = ["runuser", "-u", "postgres", "--", "psql", "--cluster", "/".join(CLUSTER), "-XAtq"]
    done = subprocess.run(
        [*command, "-v", "ON_ERROR_STOP=1"], input=sql, cwd="/", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def follow_the_readme(google):
    settings, *usage = re.findall(
        r"^```sql[^\n]*\n(.*?)^```", (CHECKOUT / "README.md").read_text(), re.M | re.S
    )
    run("pg_createcluster", *CLUSTER, "--start-conf=manual", "--pgoption=listen_addresses=")
    try:
        run("pg_ctlcluster", "--skip-systemctl-redirect", *CLUSTER, "start")
        psql(SHOP + settings)
        run("pg_ctlcluster", "--skip-systemctl-redirect", *CLUSTER, "restart")
        psql("".join(usage).replace("acme", google.project))
        assert psql("SELECT name, detail FROM bq_cdc.check() WHERE status = 'error'") == ""
        assert psql("UPDATE orders SET status = 'sent';\nSELECT bq_cdc.wait_for_sync();") == "t\n"
        with contextlib.closing(BigQuery(google)) as bq:
            assert bq.query("SELECT id, status FROM orders") == [{"id": 1, "status": "sent"}]
            assert bq.query("SELECT id, amount FROM payments_current") == [{"id": 1, "amount": 10}]
        psql("DROP EXTENSION bq_cdc")
        until(lambda: psql("SELECT count(*) FROM pg_replication_slots") == "0\n", "the slot to go")
    finally:
        subprocess.run(["pg_ctlcluster", "--skip-systemctl-redirect", *CLUSTER, "stop"])
        run("pg_dropcluster", *CLUSTER)


def test_from_packages(tmp_path, google):
    checkout = clones.clone(tmp_path / "clone")
    shutil.rmtree(checkout / "target" / "packages", ignore_errors=True)
    clones.run(checkout, "make", "package")
    files = [shutil.copy(file, tmp_path) for file in (checkout / "target" / "packages").glob("*.deb")]
    shutil.rmtree(checkout)
    try:
        # Twice, as an upgrade does it. This script keeps the service from starting.
        run(CHECKOUT / "scripts" / "install-packages", *files)
        run(CHECKOUT / "scripts" / "install-packages", "--reinstall", *files)
        listed = run("dpkg", "--listfiles", "bq-cdc-sidecar")
        for part in (
            "man1/bq-cdc-sidecar.1.gz",
            "completions/bq-cdc-sidecar",
            "_bq-cdc-sidecar",
            "sidecar.fish",
        ):
            assert part in listed
        assert "bq-cdc-sidecar" in run(
            "bash", "-c", ". /usr/share/bash-completion/completions/bq-cdc-sidecar; complete"
        )
        if shutil.which("systemd-analyze"):
            run("systemd-analyze", "verify", "--man=no", UNIT)
            run("systemd-analyze", "security", "--offline=true", "--threshold=20", UNIT)
        (program,) = re.findall(r"^ExecStart=(.*)", UNIT.read_text(), re.M)
        with sidecar(program, google, Path("/etc/bq-cdc/credentials.json")):
            follow_the_readme(google)
    finally:
        run("dpkg", "--purge", *PACKAGES)


def test_from_git(tmp_path, google):
    checkout = clones.clone(tmp_path / "clone")
    with contextlib.ExitStack() as undo:
        undo.callback(clones.run, CHECKOUT, "make", "uninstall")
        clones.run(checkout, "make", "install")
        run(
            "cargo",
            "install",
            "--locked",
            "--no-track",
            "--root=/usr/local",
            "--git",
            checkout.as_uri(),
            "bq-cdc-sidecar",
        )
        undo.callback(os.unlink, "/usr/local/bin/bq-cdc-sidecar")
        shutil.rmtree(checkout)
        run("useradd", "--system", "--user-group", "bq-cdc")
        undo.callback(run, "userdel", "bq-cdc")
        for directory, owner, group, mode in [
            (SOCKET.parent, "bq-cdc", "postgres", "2750"),
            ("/etc/bq-cdc", "root", "bq-cdc", "750"),
        ]:
            run("install", "-d", "-o", owner, "-g", group, "-m", mode, directory)
            undo.callback(os.rmdir, directory)
        with sidecar("/usr/local/bin/bq-cdc-sidecar", google, Path("/etc/bq-cdc/credentials.json")):
            follow_the_readme(google)
