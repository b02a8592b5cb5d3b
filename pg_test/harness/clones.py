"""Clones of this repository, to build from as a user would."""

import subprocess
from pathlib import Path

from harness import workspace
from harness.workspace import CHECKOUT, TARGET

# Kept between runs, so that the dependencies compile once.
SHARED_TARGET = TARGET / "clones"


def clone(directory: Path, commit: str = "HEAD") -> Path:
    """What is not committed is not in it."""
    revision = run(
        CHECKOUT, "git", "rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}"
    ).strip()
    run(CHECKOUT, "git", "clone", "--quiet", "--no-checkout", CHECKOUT.as_uri(), directory)
    run(directory, "git", "checkout", "--quiet", revision)
    SHARED_TARGET.mkdir(exist_ok=True)
    (directory / "target").symlink_to(SHARED_TARGET)
    return directory


def run(directory: Path, *command: str | Path) -> str:
    """Runs a command apart from any `make` that started us, and returns its output."""
    environment = {name: text for name, text in workspace.environment().items() if "MAKE" not in name}
    environment["CARGO_TARGET_DIR"] = str(SHARED_TARGET)
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout
