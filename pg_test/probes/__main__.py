"""Tries what bq_cdc depends on in the project BQ_PROJECT, and prints what BigQuery did."""

import argparse
import sys

from harness import command, destination
from harness.errors import SetupError


def main() -> None:
    parser = argparse.ArgumentParser(prog="probes", description=__doc__)
    waiting = "how long a probe waits for BigQuery to catch up (default: %(default)s)"
    parser.add_argument("--wait", type=int, default=120, metavar="SECONDS", help=waiting)
    arguments = parser.parse_args()
    project = destination.real_project()
    if project is None:
        raise SetupError(
            "BQ_PROJECT does not name a real Google Cloud project. Run: BQ_PROJECT=my-project make test-live"
        )
    # Google's client is slow to import, and a refusal does not need it.
    from probes import questions, runner

    print("Probing BigQuery, which takes a few minutes.", file=sys.stderr)
    sys.exit(0 if runner.run(project, questions.ALL, arguments.wait) else 1)


if __name__ == "__main__":
    command.run(main)
