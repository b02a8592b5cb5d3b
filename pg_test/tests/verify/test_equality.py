"""A short equality run, and proof that its oracle can fail."""

import pytest
from support.verifying import tamper

from equality import episode, oracle
from equality.subjects import FILTER_FUNCTION, SUBJECTS


@pytest.mark.timeout(900)
def test_a_short_run_finds_no_difference():
    tally = episode.run(seed=1, rounds=1)
    assert tally["insert done"] and tally["add_column done"] and tally["erasures"]


def test_the_oracle_reports_a_changed_value(stack):
    mirror = SUBJECTS[0]
    stack.sql(FILTER_FUNCTION.format(4))
    mirror.create(stack)
    stack.sync()
    oracle.check(stack, mirror, "")
    tamper(stack, mirror.name, "UPDATE {t} SET c0 = 'tampered' WHERE id = 3")
    with pytest.raises(oracle.Difference, match="tampered"):
        oracle.check(stack, mirror, "")
