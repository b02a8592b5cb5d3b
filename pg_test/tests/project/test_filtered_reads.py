"""The sidecar never acts on a read that a policy has filtered or masked."""

import pytest
from support import add, assert_in_step, assert_once, error_of, wait_for_state
from support.compaction import assert_compacts, base, compact
from support.faults import FOUR_DAYS, MARKER, appended, unacknowledged
from support.project import PEOPLE, physical, run_command

from harness.administrator import TAG, Administrator
from harness.emulator import ADMINISTRATOR, SERVICE_ACCOUNT


def hide_rows(stack, table):
    Administrator(stack).allow(table, "others", "TRUE", ADMINISTRATOR)


def mask_column(stack, table):
    Administrator(stack).tag(table, "ssn")
    stack.emulator.set_tag(TAG, readers=[ADMINISTRATOR], masked=[SERVICE_ACCOUNT])


@pytest.mark.parametrize("hide", [hide_rows, mask_column])
def test_compaction_and_verify_stop_until_the_command_in_their_hint_is_run(stack, hide):
    stack.sql(PEOPLE.replace("{t}", "t"))
    add(stack, "t", "append_only")
    assert_compacts(stack)
    before = base(stack)
    hide(stack, "t")
    stack.sql("ALTER TABLE t RENAME day TO since; INSERT INTO t VALUES (3, 'eu', 'c')")
    failed = compact(stack)
    assert failed["outcome"] == "failed" and "from the sidecar's identity" in failed["error"]
    assert base(stack) == before
    sent = appended(stack)
    for call in ["verify('t', repair => true)", "preview('t')"]:
        assert error_of(stack, f"SELECT * FROM bq_cdc.{call}").message_hint == failed["hint"]
    assert appended(stack) == sent and stack.table("t")["generation"] == 0
    run_command(stack, failed["hint"])
    assert_compacts(stack)
    assert stack.value("SELECT matches FROM bq_cdc.verify('t')")


@pytest.mark.parametrize("expired_stream", ["not_found", "failed_precondition"])
def test_recovery_repeats_no_row_that_it_cannot_see(stack, expired_stream):
    stack.emulator.settings(expired_stream=expired_stream)
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t", "append_only")
    with unacknowledged(stack):
        stack.sql("INSERT INTO t VALUES (2)")
    stack.sidecar.kill()
    stack.emulator.clear_faults()
    stack.emulator.advance(FOUR_DAYS)
    hide_rows(stack, "t")
    stack.sidecar.start()
    hint = wait_for_state(stack, "t", "error")["hint"]
    assert appended(stack) == 2 + MARKER
    run_command(stack, hint)
    assert_once(stack, 2)


def test_a_mirror_whose_upserts_a_policy_denies_names_the_cause(stack):
    stack.sql(PEOPLE.replace("{t}", "t"))
    add(stack, "t")
    hide_rows(stack, physical(stack, "t"))
    stack.sidecar.kill()
    stack.sql("INSERT INTO t VALUES (3)")
    stack.sidecar.start()
    stopped = wait_for_state(stack, "t", "error")
    assert "row access policies" in stopped["last_error"]
    run_command(stack, stopped["hint"])
    assert_in_step(stack, "t")
