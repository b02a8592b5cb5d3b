"""A private MariaDB on a loopback port, as a source for mysql_fdw."""

import secrets
import subprocess
from pathlib import Path

from harness import processes, workspace
from harness.errors import SetupError
from harness.wait import until

SERVER = Path("/usr/sbin/mariadbd")
DATABASE = "shop"
USER = "reader"


class MariaDB:
    """Lives in `directory`, which comes from `workspace.new_directory`. It is not yet started.

    It reads no option file of the machine. Its one account over TCP is `USER`, who may only read `DATABASE`.
    """

    def __init__(self, directory: Path) -> None:
        if not SERVER.exists():
            raise SetupError("MariaDB is not installed. Run: make setup")
        self.password = secrets.token_hex(12)
        self._home = directory / "mariadb"
        self._home.mkdir(mode=0o700)
        workspace.give_to_server(self._home)
        self._socket = self._home / "socket"
        self._log = directory / "mariadb.log"
        self._process: subprocess.Popen[bytes] | None = None
        self.port = processes.free_port()
        self._options = [
            "--no-defaults",
            f"--datadir={self._home / 'data'}",
            f"--tmpdir={self._home}",
            "--innodb-log-file-size=4M",
            "--innodb-buffer-pool-size=16M",
            "--skip-name-resolve",
        ]
        # This root has no password, and is reached only through a socket that is closed to other users.
        install = ["mariadb-install-db", *self._options, "--auth-root-authentication-method=normal"]
        if self._spawn([*install, "--skip-test-db"]).wait() != 0:
            raise RuntimeError(f"mariadb-install-db failed:\n{self._log.read_text()}")
        (self._home / "init.sql").write_text(
            "DELETE FROM mysql.global_priv WHERE host <> 'localhost';\nFLUSH PRIVILEGES;\n"
            f"CREATE DATABASE IF NOT EXISTS {DATABASE} CHARACTER SET utf8mb4;\n"
            f"GRANT SELECT ON {DATABASE}.* TO {USER}@'127.0.0.1' IDENTIFIED BY '{self.password}';\n"
        )
        workspace.give_to_server(self._home / "init.sql")

    def _spawn(self, command: list[str]) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd="/",
                env=workspace.environment() | {"HOME": str(self._home)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **workspace.server_account().switch(),
            )

    @property
    def pid(self) -> int:
        if self._process is None:
            raise RuntimeError("MariaDB is not running")
        return self._process.pid

    def start(self) -> None:
        """Returns once the server answers."""
        place = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self._socket}"]
        process = self._spawn([str(SERVER), *self._options, *place, f"--init-file={self._home / 'init.sql'}"])
        self._process = process

        def answers() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"MariaDB did not start:\n{self._log.read_text()}")
            return self._socket.exists() and self._client("SELECT 1").returncode == 0

        until(answers, "MariaDB to start", timeout=120)

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _client(self, statements: str) -> subprocess.CompletedProcess[str]:
        connection = ["--protocol=socket", f"--socket={self._socket}", "--user=root"]
        return subprocess.run(
            ["mariadb", "--no-defaults", *connection, "--default-character-set=utf8mb4", "-BN", DATABASE],
            input=statements,
            capture_output=True,
            encoding="utf-8",
        )

    def sql(self, statements: str) -> str:
        """Runs the statements as root, and returns their rows as text."""
        done = self._client(statements)
        if done.returncode != 0:
            raise RuntimeError(f"MariaDB refused a statement:\n{done.stderr}")
        return done.stdout
