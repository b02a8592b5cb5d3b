"""Runs random DDL, calls, pasted hints and restores, and checks that nothing hidden shows anywhere."""

from canary import episode
from canary.oracle import Leak
from harness import command, seeds

if __name__ == "__main__":
    command.run(lambda: seeds.play("canary", __doc__, episode.run, Leak))
