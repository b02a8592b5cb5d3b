"""A short chaos run."""

from chaos import rounds
from chaos.tally import AT_ONCE, NARROWED, OVERTAKEN, UNDER_LOAD, WIDENED, Tally


def test_a_short_run_loses_and_repeats_nothing():
    # Even the shortest run plays every scene once, and fails unless every window was hit.
    tally = rounds.run(seed=1, kills=1)
    print(tally)
    assert all(tally.counts[name] for name in (AT_ONCE, OVERTAKEN, WIDENED, NARROWED, UNDER_LOAD))


def test_a_run_that_did_nothing_proves_nothing():
    omissions = "\n".join(Tally().omissions())
    for window in ("append to record", "finalize", "copy", "rotation", "several streams", "fewer lanes"):
        assert window in omissions
