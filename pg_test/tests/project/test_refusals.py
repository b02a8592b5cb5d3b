"""BigQuery's refusal of more than a rare row stops the table, and puts no placeholder in a good row's place."""

import pytest
from support import add, assert_in_step, bag, current, wait_for_state
from support.faults import OUTAGE

from harness.stack import MODES

REASON = "Field value of v is invalid: 'secret 1' at 2031"
EVERY_ROW = {"kind": "refuse_rows", "containing": "secret", "message": REASON}


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_or_a_change_whose_rows_are_all_refused_is_held(stack, mode):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    stack.sql("INSERT INTO t SELECT g, 'secret ' || g FROM generate_series(1, 50) g")
    add(stack, "t", mode)
    query = "SELECT * FROM t" + "_current" * (mode == "append_only")
    for change in ["SELECT bq_cdc.resync('t')", "UPDATE t SET v = v || '+'"]:
        before = bag(stack.bq.query(query))
        stack.emulator.inject("append", EVERY_ROW, times=None)
        stack.sql(change)
        error = wait_for_state(stack, "t", "error")["last_error"]
        assert "Field value of v is invalid" in error and "secret" not in error and "2031" not in error
        assert not stack.value("SELECT bq_cdc.wait_for_sync('0')")
        assert bag(stack.bq.query(query)) == before
        stack.emulator.clear_faults()
        assert_in_step(stack, "t")
    assert len(current(stack, "t")) == 50 and stack.sql("TABLE bq_cdc.flagged_values") == []
    assert "secret" not in stack.sidecar.log()


def test_a_refused_row_that_is_sent_twice_counts_once(stack):
    stack.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    add(stack, "t", "append_only")
    stack.emulator.inject("append", EVERY_ROW)
    stack.emulator.inject("append", OUTAGE, times=None)
    stack.sql("INSERT INTO t SELECT g, CASE WHEN g <= 6 THEN 'secret' END FROM generate_series(1, 500) g")
    wait_for_state(stack, "t", "error")
    stack.sidecar.stop()
    stack.emulator.clear_faults()
    stack.emulator.inject("append", EVERY_ROW, times=None)
    stack.sidecar.start()
    stack.sync()
    assert stack.sql("SELECT reason, count FROM bq_cdc.flagged_values") == [("refused", 6)]
