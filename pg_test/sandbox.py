"""Starts or stops an empty Postgres, sidecar and emulator in the background."""

import argparse
import shlex
from pathlib import Path

from harness import command
from harness.background import Background
from harness.workspace import TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("--state", type=Path, default=TARGET / "sandbox", help="where the env file goes")
    arguments = parser.parse_args()
    sandbox = Background(arguments.state)
    if arguments.action == "stop":
        print("The sandbox is stopped and its data removed." if sandbox.stop() else "There is no sandbox.")
        return
    sandbox.start()
    print("The sandbox is running, with the extension created and the destination set.")
    print(f"  Connect:  . {shlex.quote(str(sandbox.env_file))} && psql")
    print(f"  Logs:     {sandbox.stack_link}/sidecar.log, {sandbox.stack_link}/postgres/postgres.log")
    print("  Stop:     make sandbox-stop")


if __name__ == "__main__":
    command.run(main)
