"""Probes of views."""

from functools import partial

from probes.answer import Finding, Refused, attempt
from probes.dataset import ID
from probes.scratch import Scratch

MESSAGE = "the copy is incomplete"
READS = {
    "*": "SELECT * FROM {}",
    "COUNT(*)": "SELECT COUNT(*) FROM {}",
    "WHERE": "SELECT id FROM {} WHERE id = 1",
}


def _view(query: str) -> dict[str, object]:
    return {"query": query, "useLegacySql": False}


def descriptions(scratch: Scratch) -> Finding:
    dataset, view = scratch.dataset, scratch.table
    dataset.insert(view, view=_view("SELECT 1 AS id"))
    fields = [field | {"description": "Kept."} for field in dataset.get(view)["schema"]["fields"]]
    dataset.patch(view, schema={"fields": fields})
    dataset.patch(view, view=_view("SELECT 2 AS id"))
    is_kept = dataset.get(view)["schema"]["fields"][0].get("description") == "Kept."
    # The sidecar stores them first, and puts back those that are gone.
    return Finding("kept" if is_kept else "cleared", True)


def _gate(source: str) -> str:
    """The shape of the query in sidecar/core/src/googlesql/gate.rs."""
    return (
        "SELECT IF(gate, CAST(NULL AS INT64), NULL) AS id "
        f"FROM (SELECT IF(whole, FALSE, ERROR('{MESSAGE}')) AS gate FROM {source}) WHERE gate"
    )


def _fails_every_read(scratch: Scratch, view: str, query: str) -> Finding:
    created = attempt(lambda: scratch.dataset.insert(view, view=_view(query)))
    if created.code == "400":
        return Finding(f"the view is refused: {created}", False, created.message)
    if not created.ok:
        raise Refused(created)
    passed = []
    for name, read in READS.items():
        answer = attempt(partial(scratch.dataset.query, read.format(scratch.dataset.quoted(view))))
        if answer.ok:
            passed.append(name)
        elif MESSAGE not in answer.message:
            raise Refused(answer)
    return Finding(
        f"no error with {', '.join(passed)}" if passed else f"fails with {', '.join(READS)}", not passed
    )


def constant_error(scratch: Scratch) -> Finding:
    return _fails_every_read(scratch, scratch.table, _gate("UNNEST([FALSE]) AS whole"))


def error_under_union(scratch: Scratch) -> Finding:
    dataset, view = scratch.dataset, f"{scratch.table}_view"
    dataset.insert(scratch.table, ID, {"name": "complete", "type": "BOOL"})
    dataset.query(f"INSERT {scratch.quoted} (id, complete) VALUES (1, FALSE)")
    gate = _gate(f"(SELECT LOGICAL_OR(complete) AS whole FROM {scratch.quoted})")
    closed = _fails_every_read(scratch, view, f"SELECT id FROM {scratch.quoted} UNION ALL {gate}")
    if not closed.handled:
        return closed
    dataset.query(f"INSERT {scratch.quoted} (id, complete) VALUES (2, TRUE)")
    opened = attempt(lambda: dataset.query(f"SELECT id FROM {dataset.quoted(view)} ORDER BY id"))
    return Finding(f"{closed.observed}; once complete: {opened}", opened.value == [1, 2], opened.message)
