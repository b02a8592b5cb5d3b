"""One private Postgres cluster, listening on a Unix socket only."""

import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psycopg

from harness import processes, workspace
from harness.installation import SUPERUSER, Installation, installation
from harness.wait import until

# It only names the socket, and each cluster has its own directory for that.
PORT = 5432
SETTINGS_FILE = "harness.conf"
STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
# Tests kill with signal 9. Any other that ends a server process is a crash.
CRASH = re.compile(r"^.*(?:was terminated by signal (?!9\b)\d+|\bPANIC: ).*$", re.MULTILINE)

Connection = psycopg.Connection[tuple[Any, ...]]


class Postgres:
    """A cluster in `directory`, which the server's account must be able to reach. It is not yet started.

    It is copied from a template, whose system identifier it shares, unless `fresh` or `initdb_args` is given.
    An existing `directory / "data"` is used as it is.
    """

    def __init__(
        self,
        directory: Path,
        settings: Mapping[str, object] | None = None,
        initdb_args: Sequence[str] = (),
        fresh: bool = False,
        programs: Installation | None = None,
    ) -> None:
        programs = programs or installation()
        self.directory = directory
        self.data_dir = directory / "data"
        self.log_file = directory / "postgres.log"
        self.bin_dir = programs.bin_dir
        self.variables = {
            "PGHOST": str(directory),
            "PGPORT": str(PORT),
            "PGUSER": SUPERUSER,
            "PGDATABASE": "postgres",
            "PGDATA": str(self.data_dir),
        }
        self.env = workspace.environment() | self.variables
        self._settings: dict[str, object] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._spawned: list[subprocess.Popen[str]] = []

        _make_directory(directory)
        if not self.data_dir.exists():
            if fresh or initdb_args:
                programs.initdb(self.data_dir, initdb_args)
            else:
                programs.copy_template(self.data_dir)
            with (self.data_dir / "postgresql.conf").open("a") as file:
                file.write(f"include '{SETTINGS_FILE}'\n")
        self.log_file.touch()
        own = {"listen_addresses": "", "port": PORT, "unix_socket_directories": f'"{directory}"'}
        self._write_settings({**(settings or {}), **own})

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        if self._process is None:
            raise RuntimeError("Postgres is not running")
        return self._process.pid

    def start(self) -> None:
        """Returns once the server accepts connections."""
        self.launch()
        self.wait_until_ready()

    def launch(self) -> None:
        if self.running:
            raise RuntimeError("Postgres is already running")
        with self.log_file.open("ab") as log:
            self._process = subprocess.Popen(
                [self.bin_dir / "postgres", "-D", self.data_dir],
                cwd="/",
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C in the demo's psql must not reach the server.
                start_new_session=True,
                **workspace.server_account().switch(),
            )

    def wait_until_ready(self) -> None:
        until(self._ready, "Postgres to start", timeout=120)

    def _ready(self) -> bool:
        if not self.running:
            raise RuntimeError(f"Postgres did not start:\n{self.log()[-4000:]}")
        # Unlike trying to connect, this leaves no errors in the log.
        try:
            lines = (self.data_dir / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and lines[0] == str(self.pid) and lines[7].strip() in ("ready", "standby")

    def stop(self, mode: str = "fast", timeout: float = 60) -> None:
        if self._process is not None:
            self._process.send_signal(STOP_SIGNALS[mode])
            until(lambda: not self.running, f"the {mode} shutdown of Postgres", timeout)
            self._process = None

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def crash(self) -> None:
        """Kills the postmaster and all its children, as a power cut would."""
        postmaster = self.pid
        if self.running:
            # Stopped, it can neither start a child that we would miss nor react to the death of one.
            processes.send(postmaster, signal.SIGSTOP)
            until(lambda: processes.stopped(postmaster) or not self.running, "the postmaster to stop")
            victims = [*processes.children(postmaster), postmaster]
            for pid in victims:
                processes.send(pid, signal.SIGKILL)
            until(lambda: not (self.running or any(map(processes.alive, victims))), "Postgres to die")
        self._process = None

    def close(self) -> None:
        """Ends the server and the programs from `spawn`, whatever state they are in."""
        for program in self._spawned:
            with program:
                program.kill()
        if self.running:
            # Preferred to a kill, which would leak the server's shared memory.
            for pid in [self.pid, *processes.children(self.pid)]:
                processes.send(pid, signal.SIGCONT)
            try:
                self.stop("immediate", timeout=15)
            except TimeoutError:
                self.crash()

    def configure(self, **settings: object) -> None:
        """Changes settings, with `__` for a dot and None for the default. A running server reloads them."""
        self._write_settings(settings)
        if self.running:
            before = self._load_time()
            processes.send(self.pid, signal.SIGHUP)
            until(lambda: self._load_time() != before, "Postgres to reload its settings")

    def _load_time(self) -> object:
        with self.connect() as connection:
            return connection.execute("SELECT pg_conf_load_time()").fetchone()

    def _write_settings(self, changes: Mapping[str, object]) -> None:
        self._settings |= {name.replace("__", "."): value for name, value in changes.items()}
        lines = [f"{name} = {_quote(value)}\n" for name, value in self._settings.items() if value is not None]
        path = self.data_dir / SETTINGS_FILE
        path.write_text("".join(lines))
        workspace.give_to_server(path)

    def connect(self, dbname: str = "postgres", user: str | None = None) -> Connection:
        return psycopg.connect(
            host=str(self.directory),
            port=PORT,
            dbname=dbname,
            user=user or SUPERUSER,
            client_encoding="UTF8",
            autocommit=True,
            # A prepared statement fails once DDL has changed its result type.
            prepare_threshold=None,
        )

    def run(self, program: str, *args: str | Path, dbname: str = "postgres", input: str | None = None) -> str:
        """Runs one of Postgres's programs and returns its output. Raises if it fails."""
        done = subprocess.run(
            [self.bin_dir / program, *args],
            env=self._client_env(dbname),
            input=input or "",
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode != 0:
            raise RuntimeError(f"{program} exited with {done.returncode}:\n{done.stderr}")
        return done.stdout

    def spawn(self, program: str, *args: str | Path, dbname: str = "postgres") -> subprocess.Popen[str]:
        """Starts one of Postgres's programs. `communicate` gives its output and errors, in one text."""
        process = subprocess.Popen(
            [self.bin_dir / program, *args],
            env=self._client_env(dbname),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        self._spawned.append(process)
        return process

    def _client_env(self, dbname: str) -> dict[str, str]:
        return self.env | {"PGDATABASE": dbname, "PGCLIENTENCODING": "UTF8", "PSQLRC": "/dev/null"}

    def clone(self, directory: Path, standby: bool) -> "Postgres":
        """A base backup with this cluster's settings, not yet started."""
        _make_directory(directory)
        options = ["--checkpoint=fast", "--no-sync"]
        # A standby copies logical slots only if its connection names a database.
        options += ["--write-recovery-conf", "--dbname=dbname=postgres"] if standby else []
        subprocess.run(
            [self.bin_dir / "pg_basebackup", "--pgdata", directory / "data", *options],
            cwd="/",
            env=self.env | {"HOME": str(directory)},
            check=True,
            **workspace.server_account().switch(),
        )
        return Postgres(directory, self._settings)

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def crashes(self) -> list[str]:
        return CRASH.findall(self.log())


def _make_directory(directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    directory.chmod(0o700)
    workspace.give_to_server(directory)


def _quote(value: object) -> str:
    text = ("on" if value else "off") if isinstance(value, bool) else str(value)
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
