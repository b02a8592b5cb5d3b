"""Probes of row access policies. The sidecar must notice every one that hides rows from it."""

from probes.answer import Answer, Finding, attempt
from probes.dataset import ID, KEYED
from probes.scratch import Scratch
from probes.writer import CHANGE, upsert


def add_policy(scratch: Scratch, name: str, predicate: str) -> None:
    dataset = scratch.dataset
    body = {
        "rowAccessPolicyReference": dataset.reference(scratch.table) | {"policyId": name},
        "filterPredicate": predicate,
        "grantees": [dataset.caller()],
    }
    dataset.call("POST", f"{dataset.path(scratch.table)}/rowAccessPolicies", json=body)


def _restricted(scratch: Scratch, has_rows: bool = True) -> None:
    scratch.dataset.insert(scratch.table, ID)
    if has_rows:
        scratch.dataset.query(f"INSERT {scratch.quoted} (id) VALUES (1), (2)")
    # Without the permission this fails already, and the question stays open.
    scratch.dataset.list_a_row(scratch.table)
    add_policy(scratch, "some_rows", "id = 1")


def _list(scratch: Scratch) -> Answer:
    return attempt(lambda: scratch.dataset.list_a_row(scratch.table))


def list_filtered(scratch: Scratch) -> Finding:
    _restricted(scratch)
    answer = _list(scratch)
    return Finding.of(answer, (answer.code, answer.reason) == ("403", "accessDenied"))


def list_with_true_filter(scratch: Scratch) -> Finding:
    _restricted(scratch)
    add_policy(scratch, "all_rows", "TRUE")
    answer = scratch.waiting.poll(lambda: _list(scratch), lambda answer: answer.ok)
    return Finding.of(answer, answer.ok)


def _statistics(scratch: Scratch) -> Finding:
    statistics = scratch.dataset.statistics(f"SELECT 1 FROM {scratch.quoted} LIMIT 1")
    is_set = statistics.get("rowLevelSecurityStatistics", {}).get("rowLevelSecurityApplied") is True
    return Finding("set" if is_set else "not set", is_set)


def statistics(scratch: Scratch) -> Finding:
    _restricted(scratch)
    return _statistics(scratch)


def statistics_when_empty(scratch: Scratch) -> Finding:
    _restricted(scratch, has_rows=False)
    return _statistics(scratch)


def statistics_with_true_filter(scratch: Scratch) -> Finding:
    _restricted(scratch)
    add_policy(scratch, "all_rows", "TRUE")
    return _statistics(scratch)


def filtered_upsert(scratch: Scratch) -> Finding:
    scratch.dataset.insert(scratch.table, ID, **KEYED)
    scratch.writer.start(scratch.table, CHANGE, upsert(1))
    add_policy(scratch, "some_rows", "id = 1")
    answer = attempt(lambda: scratch.writer.write(scratch.default_stream, CHANGE, upsert(2)))
    if not answer.ok:
        return Finding.of(answer, answer.code == "PERMISSION_DENIED")
    add_policy(scratch, "all_rows", "TRUE")
    is_stored = scratch.waiting.poll(lambda: scratch.count("id = 2") == 1, bool)
    return Finding(f"OK; the row is {'stored' if is_stored else 'lost'}", is_stored)
