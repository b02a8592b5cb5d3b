"""One sidecar process."""

import re
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import processes, workspace
from harness.errors import SetupError
from harness.wait import until

BINARY = workspace.TARGET / "release" / "bq-cdc-sidecar"
PANIC = re.compile(r"^.*panicked at.*$", re.MULTILINE)


class Sidecar:
    """A sidecar with its socket and log in `directory`. Every start gets `arguments` and `env`."""

    def __init__(self, directory: Path, env: Mapping[str, str], arguments: Sequence[str] = ()) -> None:
        self.binary = BINARY
        self.socket = directory / "sidecar.sock"
        self.log_file = directory / "sidecar.log"
        self.env = {
            **env,
            "BQ_CDC_SOCKET": str(self.socket),
            "BQ_CDC_POSTGRES_USER": str(workspace.server_account().uid),
            # Many sidecars may run at once, and only one could have the default port.
            "BQ_CDC_METRICS_ADDRESS": "off",
            "NO_COLOR": "1",
        }
        self._arguments = arguments
        self._process: subprocess.Popen[bytes] | None = None
        self.log_file.touch()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int:
        return self._started().pid

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise RuntimeError("the sidecar is not running")
        return self._process

    def start(self, *extra_args: str) -> None:
        """Returns once the socket accepts connections."""
        self.launch(*extra_args)
        self.wait_until_listening()

    def wait_until_listening(self) -> None:
        until(self._accepts, "the sidecar to listen")

    def launch(self, *extra_args: str) -> None:
        if self.running:
            raise RuntimeError("the sidecar is already running")
        if not self.binary.exists():
            raise SetupError("The sidecar is not built. Run: make build")
        with self.log_file.open("ab") as log:
            self._process = subprocess.Popen(
                [self.binary, *self._arguments, *extra_args],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The socket gets this group, which lets the server in. Our own user can read the checkout.
                group=workspace.server_account().gid,
                start_new_session=True,
            )

    def _accepts(self) -> bool:
        if not self.running:
            raise RuntimeError(f"the sidecar did not start:\n{self.log()[-4000:]}")
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def stop(self, timeout: float = 60) -> int:
        """Asks it to drain, and returns its exit code."""
        process = self._started()
        process.terminate()
        until(lambda: not self.running, "the sidecar to drain and exit", timeout)
        self._process = None
        return process.returncode

    def kill(self) -> None:
        """Also ends a frozen sidecar, and does nothing if there is none."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self) -> None:
        self._started().send_signal(signal.SIGSTOP)
        until(lambda: processes.stopped(self.pid), "the sidecar to freeze")

    def thaw(self) -> None:
        self._started().send_signal(signal.SIGCONT)

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def crashes(self) -> list[str]:
        return PANIC.findall(self.log())
