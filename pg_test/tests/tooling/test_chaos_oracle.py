"""Proof that the chaos run's oracle can fail."""

from collections import Counter

import pytest

from chaos import oracle
from chaos.model import REFUSABLE, Change, Snapshot, Table, Transaction, image

KEYED = Table("keyed", is_history=True)
KEYLESS = Table("keyless", is_history=True, keyed=False, full_identity=True)
REFUSED = {"_etl_exact": {"_etl_row": "refused"}}


def cells(key, note="a"):
    return {"id": key, "note": note}


def history_row(kind, values, keys, sequence_number, complete=None):
    return {
        **values,
        "_etl_change_type": kind,
        "_etl_change_sequence_number": sequence_number,
        "_etl_sort_keys": keys,
        "_etl_uuid": repr(keys),
        "_etl_copy_complete": complete,
    }


def change(generation, lsn, ordinal, kind, values):
    place, part = f"{lsn:016x}/{ordinal:016x}", f"{0:016x}"
    return history_row(kind, values, [f"{generation:016x}", place, part], f"{place}/{part}")


def copied(generation, place, values, complete=None, kind="INSERT"):
    zero = "/".join([f"{0:016x}"] * 3)
    return history_row(kind, values, [f"{generation:016x}", zero, f"copy/{place}"], zero, complete)


def transaction(xid, *changes, running=()):
    made = [Change(operation, old and image(old), new and image(new)) for operation, old, new in changes]
    return Transaction(xid, xid * 16, made, Snapshot(xid, frozenset(running)))


@pytest.fixture
def source():
    """Transaction 3 is visible before 2, although it commits after it."""
    return [
        transaction(1, ("INSERT", None, cells(1)), ("INSERT", None, cells(2))),
        transaction(2, ("INSERT", None, cells(3))),
        transaction(3, ("UPDATE", cells(1), cells(1, "b")), ("UPDATE", cells(2), cells(4)), running=[2]),
        transaction(4, ("INSERT", None, cells(5, REFUSABLE)), ("DELETE", cells(5, REFUSABLE), None)),
        transaction(5, ("DELETE", cells(3), None)),
    ]


@pytest.fixture
def history():
    """Generation 1 begins between 3 and 2 and is abandoned. Generation 2 begins before 5."""
    return {
        "first copied": copied(0, 1, cells(1)),
        "last copied": copied(0, 2, cells(2)),
        "marker": copied(0, 0, {}, kind="RESYNC", complete=True),
        "invisible": change(1, 32, 0, "INSERT", cells(3)),
        "update": change(0, 48, 0, "UPDATE-INSERT", cells(1, "b")),
        "old key": change(0, 48, 1, "UPDATE-DELETE", {"id": 2}),
        "new key": change(0, 48, 2, "UPDATE-INSERT", cells(4)),
        "abandoned": copied(1, 1, cells(1, "b")),
        "refusable": change(1, 64, 0, "INSERT", cells(5, REFUSABLE)),
        "undone": change(1, 64, 1, "DELETE", {"id": 5}),
        "resync": copied(2, 0, {}, kind="RESYNC", complete=True),
        "copied again": copied(2, 1, cells(1, "b")),
        "copied late": copied(2, 2, cells(3)),
        "closing": copied(2, 3, cells(4)),
        "delete": change(2, 80, 0, "DELETE", {"id": 3}),
    }


def differences(source, history):
    return "\n".join(oracle.check_history(KEYED, source, list(history.values()), newest=2).differences)


def test_a_true_history_passes(source, history):
    verdict = oracle.check_history(KEYED, source, list(history.values()), newest=2)
    assert verdict.differences == []
    assert (verdict.compared["complete copies"], verdict.compared["abandoned copies"]) == (2, 1)


def test_any_lost_row_is_found_unless_its_copy_was_abandoned(source, history):
    unnoticed = [
        lost for lost in history if not differences(source, {k: v for k, v in history.items() if k != lost})
    ]
    # Without its marker, the first copy is an abandoned one.
    assert unnoticed == ["marker", "abandoned"]


def test_a_lost_transaction_is_found_even_if_it_left_no_trace_in_the_table(source, history):
    del history["refusable"], history["undone"]
    assert "transaction 4 (commit 0000000000000040) is lost" in differences(source, history)


@pytest.mark.parametrize("new_uuid", [False, True])
def test_any_repeated_row_is_found(source, history, new_uuid):
    for name, row in history.items():
        again = {**row, "_etl_uuid": "new"} if new_uuid else row
        assert differences(source, {**history, "again": again}), name


def test_misordered_rows_are_found(source, history):
    history["old key"] = change(0, 48, 2, "UPDATE-DELETE", {"id": 2})
    history["new key"] = change(0, 48, 1, "UPDATE-INSERT", cells(4))
    assert "row 1 is ('UPDATE-INSERT'" in differences(source, history)


def test_misordered_transactions_are_found(source, history):
    history["invisible"] = change(1, 80, 0, "INSERT", cells(3))
    history["delete"] = change(2, 32, 0, "DELETE", {"id": 3})
    assert "transaction 2 (commit 0000000000000020) has 1 rows for 1" in differences(source, history)


def test_a_change_that_was_rolled_back_is_found(source, history):
    history["ghost"] = change(2, 96, 0, "INSERT", cells(9))
    assert "nothing was committed at 0000000000000060" in differences(source, history)


@pytest.mark.parametrize("name", ["first copied", "abandoned", "copied again"])
def test_a_wrong_copied_row_is_found(source, history, name):
    history[name]["note"] = "wrong"
    assert "1 rows are extra" in differences(source, history)


def test_an_abandoned_copy_must_not_look_complete(source, history):
    history["abandoned"]["_etl_copy_complete"] = True
    assert "generation 1: in its complete copy, 1 rows are missing" in differences(source, history)


def test_a_change_on_the_wrong_side_of_a_copy_is_found(source, history):
    history["delete"] = change(1, 80, 0, "DELETE", {"id": 3})
    assert "generation 2: in its complete copy, 1 rows are extra" in differences(source, history)


def test_only_a_refusable_row_may_become_a_placeholder(source, history):
    history["refusable"] = change(1, 64, 0, "INSERT", {"id": 5, **REFUSED})
    assert not differences(source, history)
    history["invisible"] = change(1, 32, 0, "INSERT", {"id": 3, **REFUSED})
    assert differences(source, history)


@pytest.mark.parametrize(("count", "expected"), [(1, "missing"), (3, "extra")])
def test_twins_are_counted(count, expected):
    twins = Counter({image(cells(0)): 2})
    assert oracle.check_rows(KEYLESS, twins, [cells(0)] * 2) == []
    assert expected in oracle.check_rows(KEYLESS, twins, [cells(0)] * count)[0]
