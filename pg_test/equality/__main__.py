"""Runs random writes, DDL and kills, and checks that each table in BigQuery equals its source."""

from equality import episode
from equality.oracle import Difference
from harness import command, seeds

if __name__ == "__main__":
    command.run(lambda: seeds.play("equality", __doc__, episode.run, Difference))
