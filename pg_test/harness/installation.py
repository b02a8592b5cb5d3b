"""A private copy of Postgres with the extension installed, so that the system's own is never touched.

Postgres finds its files relative to its executable, so a copy of its three trees works anywhere. Each build
gets its own copy. A process holds a shared lock on the one it uses, and unlocked copies of other builds are
removed, so a rebuild never changes the files under a running sandbox.
"""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness import workspace
from harness.errors import SetupError
from harness.workspace import CHECKOUT

SUPERUSER = "postgres"


def pg_config(*options: str, program: str | None = None) -> list[str]:
    program = program or os.environ.get("PG_CONFIG", "/usr/lib/postgresql/15/bin/pg_config")
    if not shutil.which(program):
        raise SetupError(f"There is no {program}. Run: make build")
    return subprocess.check_output([program, *options], text=True).splitlines()


@functools.cache
def major(program: str | None = None) -> int:
    return int(re.findall(r"\d+", pg_config("--version", program=program)[0])[0])


class Installation:
    """With the extension as it is built in `checkout`. `program` is the pg_config of another Postgres than the usual."""

    def __init__(self, checkout: Path = CHECKOUT, program: str | None = None) -> None:
        self.major = major(program)
        library = checkout / "target" / f"pg{self.major}" / "bq_cdc.so"
        if not library.exists():
            raise SetupError(f"The extension is not built. Run: make build PG={self.major}")
        self._installer = checkout / "scripts" / "install-extension"
        trees = [Path(line) for line in pg_config("--bindir", "--pkglibdir", "--sharedir", program=program)]
        own = [library, self._installer, checkout / "Cargo.toml", *sorted((checkout / "sql").iterdir())]
        # What scripts/setup-pgvector has fetched, unless this Postgres has its own.
        fetched = CHECKOUT / "target" / f"conda-pgvector-{self.major}"
        files = [*fetched.glob("lib/vector.so"), *sorted(fetched.glob("share/extension/vector*"))]
        self._pgvector = [] if (trees[1] / "vector.so").exists() else files
        # The library directory changes when the system gains an extension.
        inputs = [trees[0] / "postgres", trees[1], *own, *self._pgvector]
        self._prefix = workspace.root() / f"build-{_fingerprint(*inputs)}"
        common = os.path.commonpath(trees)
        copies = [self._prefix / tree.relative_to(common) for tree in trees]
        self.bin_dir, self.lib_dir, self.share_dir = copies
        with _exclusively():
            _remove_unused(keep=self._prefix)
            # The server is checked too, because cleaners of the temporary directory remove old files.
            if not ((self._prefix / "complete").exists() and (self.bin_dir / "postgres").exists()):
                self._install(trees, copies)
            # Held until this process ends.
            fcntl.flock(os.open(self._prefix, os.O_RDONLY), fcntl.LOCK_SH)

    def _install(self, trees: Sequence[Path], copies: Sequence[Path]) -> None:
        shutil.rmtree(self._prefix, ignore_errors=True)
        # PostGIS's upgrade scripts are hundreds of links to a few large files, and each would become a copy.
        unwanted = shutil.ignore_patterns("bitcode", "man", "pgxs", "bq_cdc*", "*.a", "postgis*--*--*.sql")
        for tree, copy in zip(trees, copies, strict=True):
            shutil.copytree(tree, copy, ignore=unwanted, copy_function=shutil.copy, dirs_exist_ok=True)
        for file in self._pgvector:
            shutil.copy(file, self.lib_dir if file.suffix == ".so" else self.share_dir / "extension")
        if (trees[0].parent / "conda-meta").exists():
            _move_conda_paths(self.bin_dir / "postgres", trees[1:], copies[1:])
        subprocess.run(
            [self._installer, str(self.major), self.lib_dir, self.share_dir / "extension"], check=True
        )
        # Whatever the caller's umask, the server must be able to read it all.
        subprocess.run(["chmod", "-R", "a+rX", self._prefix], check=True)
        (self._prefix / "complete").touch()

    def has_extension(self, name: str) -> bool:
        return (self.share_dir / "extension" / f"{name}.control").exists()

    def initdb(self, data_dir: Path, arguments: Sequence[str] = ()) -> None:
        data_dir.mkdir(mode=0o700)
        workspace.give_to_server(data_dir)
        # Trust is safe: the only way in is a socket in a directory that is closed to other users.
        options = [f"--username={SUPERUSER}", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        done = subprocess.run(
            [self.bin_dir / "initdb", *options, *arguments, data_dir],
            cwd="/",
            env=workspace.environment() | {"TZ": "UTC"},
            capture_output=True,
            text=True,
            **workspace.server_account().switch(),
        )
        if done.returncode != 0:
            raise RuntimeError(f"initdb failed:\n{done.stderr}")

    def copy_template(self, data_dir: Path) -> None:
        """Much quicker than `initdb`, but every such cluster has the same system identifier."""
        template = self._prefix / "template"
        with _exclusively():
            if not template.exists():
                draft = self._prefix / "template-draft"
                shutil.rmtree(draft, ignore_errors=True)
                self.initdb(draft)
                draft.rename(template)
        subprocess.run(["cp", "-a", "--sparse=always", template, data_dir], check=True)


@functools.cache
def installation() -> Installation:
    return Installation()


def _move_conda_paths(program: Path, trees: Sequence[Path], copies: Sequence[Path]) -> None:
    """Conda's Postgres does not find its files by itself. Conda wrote their paths into it, with room to spare."""
    content = program.read_bytes()
    for tree, copy in zip(trees, copies, strict=True):
        old, new = bytes(tree), bytes(copy)
        size = max(len(old), len(new)) + 1
        content = content.replace(old.ljust(size, b"\0"), new.ljust(size, b"\0"))
    program.write_bytes(content)


def _fingerprint(*inputs: Path) -> str:
    facts = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


@contextmanager
def _exclusively() -> Iterator[None]:
    with (workspace.root() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _remove_unused(keep: Path) -> None:
    for prefix in set(workspace.root().glob("build-*")) - {keep}:
        descriptor = os.open(prefix, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(prefix)
        except BlockingIOError:
            pass
        finally:
            os.close(descriptor)
