"""Clones of this repository, to build from as a user would."""

import shutil
import subprocess
from pathlib import Path

from harness import workspace
from harness.workspace import CHECKOUT, TARGET

# Kept between runs, so that the dependencies compile once.
SHARED_TARGET = TARGET / "clones"
KEPT = TARGET / "earlier"


def clone(directory: Path, commit: str = "HEAD") -> Path:
    """What is not committed is not in it."""
    revision = _revision(commit)
    run(CHECKOUT, "git", "clone", "--quiet", "--no-checkout", CHECKOUT.as_uri(), directory)
    run(directory, "git", "checkout", "--quiet", revision)
    if not SHARED_TARGET.exists():
        # Most dependencies are this checkout's, and Cargo builds anew whatever differs.
        for part in ("deps", "build", ".fingerprint"):
            shutil.copytree(TARGET / "release" / part, SHARED_TARGET / "release" / part, symlinks=True)
    # Every clone's library has one path, so Cargo would take this one's for that of a kept clone.
    for source in KEPT.glob("*/extension/src/lib.rs"):
        source.touch()
    (directory / "target").symlink_to(SHARED_TARGET)
    return directory


def kept(commit: str) -> Path:
    """A clone that stays for the next run, so that it is built once."""
    directory = KEPT / _revision(commit)
    if not (directory / "target").is_symlink():
        shutil.rmtree(directory, ignore_errors=True)
        clone(directory, commit)
    return directory


def _revision(commit: str) -> str:
    return run(CHECKOUT, "git", "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}").strip()


def run(directory: Path, *command: str | Path) -> str:
    """Runs a command apart from any `make` that started us, and returns its output."""
    environment = {name: text for name, text in workspace.environment().items() if "MAKE" not in name}
    environment["CARGO_TARGET_DIR"] = str(SHARED_TARGET)
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout
