"""What the programs behind `make` have in common."""

import signal
import sys
from collections.abc import Callable

from harness import workspace
from harness.bigquery import BigQueryError
from harness.errors import SetupError


def run(main: Callable[[], None]) -> None:
    """Runs `main` so that SIGTERM cleans up as Ctrl-C does, and an expected failure shows no traceback."""
    workspace.forget_other_servers()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (SetupError, BigQueryError, TimeoutError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
