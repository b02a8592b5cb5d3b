"""A query gives all the rows or an error, also while there is no complete copy."""

import pytest
from support import add
from support.faults import HANG, PATIENT, SMALL_RANGES, fill, held_copy
from support.truth import query

from harness.bigquery import BigQueryError
from harness.wait import until


def assert_refused(stack, name):
    until(lambda: stack.bq.table(name), f"{name} to exist")
    for rest in ("", "WHERE id = 1"):
        with pytest.raises(BigQueryError, match="first copy"):
            query(stack, name, rest)


@pytest.mark.parametrize("ranges", [0, 3])
@pytest.mark.parametrize(
    ("mode", "views"), [("current_state", ["t"]), ("append_only", ["t_current", "t_versions"])]
)
def test_the_views_fail_until_the_first_copy_is_complete(make_stack, mode, views, ranges):
    stack = make_stack(SMALL_RANGES, sidecar_args=PATIENT)
    fill(stack)
    with held_copy(stack, ranges):
        add(stack, "t", mode, sync=False)
    for view in views:
        assert_refused(stack, view)
    stack.emulator.clear_faults()
    stack.sync()
    for view in views:
        assert len(query(stack, view, "WHERE id = 1")) == 1


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_history_that_is_added_again_shows_its_last_complete_copy_meanwhile(stack, is_streamed):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY)")
    stack.sql("INSERT INTO t SELECT 1 WHERE NOT %s", [is_streamed])
    add(stack, "t", "append_only")
    stack.sql("INSERT INTO t SELECT 1 WHERE %s", [is_streamed])
    stack.sql("SELECT bq_cdc.remove_table('t'); ALTER TABLE t ADD v int; INSERT INTO t VALUES (2)")
    stack.sync()
    stack.emulator.inject("append", HANG, times=None)
    add(stack, "t", "append_only", sync=False)
    assert len(until(lambda: [row for row in query(stack, "t_current") if "v" in row], "the new column")) == 1
    stack.emulator.clear_faults()
    stack.sync()
    assert len(query(stack, "t_current")) == 2
