"""A directory of this checkout and user that an unprivileged server can reach.

Postgres refuses to run as root, and root's checkout is often closed to other users. So servers and their
data live under the system's temporary directory, which also keeps the paths of sockets short enough.
"""

import contextlib
import functools
import hashlib
import os
import pwd
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import SetupError

CHECKOUT = Path(__file__).resolve().parents[2]
TARGET = CHECKOUT / "target"


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    def switch(self) -> dict[str, Any]:
        """The arguments that make `subprocess` run a program as this account."""
        return {} if self.uid == os.geteuid() else {"user": self.uid, "group": self.gid, "extra_groups": []}


@functools.cache
def server_account() -> Account:
    if os.geteuid() != 0:
        return Account(os.geteuid(), os.getegid())
    try:
        entry = pwd.getpwnam("postgres")
    except KeyError:
        entry = pwd.getpwnam("nobody")
    return Account(entry.pw_uid, entry.pw_gid)


@functools.cache
def root() -> Path:
    checkout = hashlib.sha256(os.fsencode(CHECKOUT)).hexdigest()[:8]
    path = Path(tempfile.gettempdir()).resolve() / f"bq_cdc-{os.geteuid()}-{checkout}"
    with contextlib.suppress(FileExistsError):
        path.mkdir(mode=0o700)
    found = path.lstat()
    # The name is predictable, and we run programs from here.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise SetupError(f"{path} exists, but not as a directory of yours alone. Remove it, or set TMPDIR.")
    if os.geteuid() == 0 and not all(parent.stat().st_mode & stat.S_IXOTH for parent in path.parents):
        raise SetupError(f"Postgres runs unprivileged and cannot reach {path}. Set TMPDIR=/tmp.")
    admit_server(path)
    return path


def admit_server(directory: Path) -> None:
    """Lets the server's account into a directory of ours, and nobody else."""
    if os.geteuid() == 0:
        os.chown(directory, -1, server_account().gid)
        directory.chmod(0o750)
    else:
        directory.chmod(0o700)


def give_to_server(path: Path) -> None:
    account = server_account()
    os.chown(path, account.uid, account.gid, follow_symlinks=False)


def new_directory(purpose: str) -> Path:
    directory = Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=root()))
    admit_server(directory)
    return directory


def environment() -> dict[str, str]:
    """The caller's environment, without what would point a program at another server or at Google."""
    # With RUST_BACKTRACE, each error of the extension takes a backtrace and shows it as its detail.
    foreign = ("GOOGLE_", "GCE_", "CLOUDSDK_", "BQ_", "RUST_BACKTRACE")
    kept = {name: text for name, text in os.environ.items() if not (name.startswith(foreign) or _libpq(name))}
    return kept | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def forget_other_servers() -> None:
    """libpq takes defaults from this process's environment, where a sourced sandbox may have left some."""
    for name in [name for name in os.environ if _libpq(name)]:
        del os.environ[name]


def _libpq(variable: str) -> bool:
    return variable.startswith("PG") and variable != "PG_CONFIG"
