"""Runs random DDL, calls, pasted hints and restores, and checks that nothing hidden shows anywhere."""

import argparse
import random
import sys
from collections import Counter
from time import monotonic

from canary import episode
from canary.oracle import Leak
from harness import command


def main() -> None:
    parser = argparse.ArgumentParser(prog="canary", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000), help="default: a new one")
    parser.add_argument("--steps", type=int, default=2000, help="at least so many (default: %(default)s)")
    arguments = parser.parse_args()
    started, seed = monotonic(), arguments.seed
    tally: Counter[str] = Counter()
    while tally["steps"] < arguments.steps:
        print(f"seed {seed}, after {tally['steps']} steps", flush=True)
        try:
            tally += episode.run(seed)
        except Leak as leak:
            sys.exit(f"error: {leak}\nTo repeat it: make canary ARGS='--seed {seed} --steps 1'")
        seed += 1
    print("".join(f"\n{count:8,} {name}" for name, count in sorted(tally.items())))
    print(f"\nNothing leaked, in {monotonic() - started:.0f} s.")


if __name__ == "__main__":
    command.run(main)
