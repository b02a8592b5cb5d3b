"""Runs a server on another day. libfaketime would miss its background workers, so this uses datefudge."""

import subprocess
import time

from harness.postgres import Postgres

DAY_S = 86_400


def restart_ahead(server: Postgres, seconds: int) -> None:
    """Until its next start, the server's clock is so far ahead of the machine's, or behind."""
    usual, names = server.env, ["DATEFUDGE", "LD_PRELOAD", "LD_LIBRARY_PATH"]
    command = ["datefudge", f"@{int(time.time()) + seconds}", "printenv", *names]
    values = subprocess.check_output(command, text=True, env=usual).splitlines()
    server.env = usual | dict(zip(names, values, strict=True))
    try:
        server.restart()
    finally:
        server.env = usual
