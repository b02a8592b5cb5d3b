"""The command line of a run that plays one seed after another."""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Callable
from time import monotonic


def play(
    name: str, description: str | None, episode: Callable[[int], Counter[str]], finding: type[Exception]
) -> None:
    """`episode` returns its counts, among them `steps`, or raises `finding`."""
    parser = argparse.ArgumentParser(prog=name, description=description)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000), help="default: a new one")
    parser.add_argument("--steps", type=int, default=2000, help="at least so many (default: %(default)s)")
    arguments = parser.parse_args()
    started, seed = monotonic(), arguments.seed
    tally: Counter[str] = Counter()
    while tally["steps"] < arguments.steps:
        print(f"seed {seed}, after {tally['steps']} steps", flush=True)
        try:
            tally += episode(seed)
        except finding as found:
            sys.exit(f"error: {found}\nTo repeat it: make {name} ARGS='--seed {seed} --steps 1'")
        seed += 1
    print("".join(f"\n{count:8,} {what}" for what, count in sorted(tally.items())))
    print(f"\nNothing was found, in {monotonic() - started:.0f} s.")
