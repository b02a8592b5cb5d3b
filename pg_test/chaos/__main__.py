"""Kills the sidecar, workers and Postgres under load, and checks that no row is lost or repeated."""

import argparse
import random
import sys
from time import monotonic

from chaos import rounds
from harness import command


def main() -> None:
    parser = argparse.ArgumentParser(prog="chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000), help="default: a new one")
    parser.add_argument("--kills", type=int, default=100, help="at least so many (default: %(default)s)")
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    started = monotonic()
    try:
        tally = rounds.run(arguments.seed, arguments.kills)
    except rounds.Failed as failure:
        sys.exit(f"error: {failure}")
    print(f"\n{tally}\n\nNothing lost and nothing repeated, in {monotonic() - started:.0f} s.")


if __name__ == "__main__":
    command.run(main)
