"""A stack that outlives the command that started it. `harness.supervisor` is the process that keeps it.

The two sides meet in a state directory:

    env             `export` lines, written once the stack is ready
    stack           a link to the directory with the data and the logs
    sidecar.pid     the sidecar's process id
    *.process       the id and start time of each process, so that `stop` never signals a stranger
    supervisor.log
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from harness import processes, workspace
from harness.destination import Destination
from harness.errors import SetupError
from harness.wait import until

# In the order of stopping. The supervisor ends the others itself, unless it has been killed.
PROCESSES = {
    "supervisor": signal.SIGTERM,
    "postgres": signal.SIGQUIT,
    "sidecar": signal.SIGKILL,
    "emulator": signal.SIGTERM,
}


class Background:
    def __init__(self, state: Path) -> None:
        self.state = state.resolve()
        self.env_file = self.state / "env"
        self.stack_link = self.state / "stack"
        self.sidecar_pidfile = self.state / "sidecar.pid"
        self.log_file = self.state / "supervisor.log"

    def start(self, live: Destination | None = None) -> None:
        """Replaces the stack of this state directory with a fresh one, and returns once that is ready."""
        self.stop()
        self.state.mkdir(parents=True, exist_ok=True)
        self.stack_link.symlink_to(workspace.new_directory("stack"))
        where = [live.project, live.dataset] if live else []
        with self.log_file.open("wb") as log:
            # With the caller's output still open, a pipe from `make` would never end.
            supervisor = subprocess.Popen(
                [sys.executable, "-m", "harness.supervisor", self.state, *where],
                env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self.note("supervisor", supervisor.pid)
            until(lambda: self.env_file.exists() or supervisor.poll() is not None, "the stack to start", 180)
            if not self.env_file.exists():
                raise SetupError(f"the stack did not start:\n{self.log_file.read_text()}")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> bool:
        """Ends the processes and removes the data. False if there was nothing to remove."""
        for name, number in PROCESSES.items():
            self._end(name, number)
        existed = self.stack_link.is_symlink()
        if existed:
            directory = self.stack_link.readlink()
            # A copied checkout has the link too, but the directory is the original's.
            if directory.parent == workspace.root() and directory.exists():
                shutil.rmtree(directory)
        for path in (self.env_file, self.stack_link, self.sidecar_pidfile, self.log_file):
            path.unlink(missing_ok=True)
        return existed

    def _end(self, name: str, number: signal.Signals) -> None:
        record = self.state / f"{name}.process"
        if not record.exists():
            return
        pid, identity = record.read_text().split(maxsplit=1)

        def gone() -> bool:
            return _identity(int(pid)) != identity

        for attempt in (number, signal.SIGKILL):
            if not gone():
                processes.send(int(pid), attempt)
                processes.send(int(pid), signal.SIGCONT)
                with contextlib.suppress(TimeoutError):
                    until(gone, f"the {name} to end", timeout=40)
        record.unlink()

    def note(self, name: str, pid: int) -> None:
        if identity := _identity(pid):
            replace(self.state / f"{name}.process", f"{pid} {identity}")

    def publish(self, variables: Mapping[str, str]) -> None:
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        replace(self.env_file, "".join(lines))

    def variables(self) -> dict[str, str]:
        words = shlex.split(self.env_file.read_text())
        return dict(word.split("=", 1) for word in words if word != "export")


def _identity(pid: int) -> str | None:
    """Differs for a later process with this id, after a reboot, and when read from another checkout."""
    birth = processes.birth(pid)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return birth and f"{birth} {boot} {workspace.CHECKOUT}"


def replace(path: Path, text: str) -> None:
    """A reader sees the old text or the new, and never a part."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text)
    draft.replace(path)
