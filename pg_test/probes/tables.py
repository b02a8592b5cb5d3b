"""Probes of what a table inherits, and of what it keeps through a patch or a rename."""

from collections.abc import Callable
from typing import Any

from probes.answer import Finding, Refused, attempt
from probes.dataset import ID
from probes.policies import add_policy
from probes.scratch import Scratch

DAY = {"name": "day", "type": "DATE"}
BY_DAY = {"type": "DAY", "field": "day"}


def _rename(scratch: Scratch) -> str:
    name = f"{scratch.table}_renamed"
    scratch.dataset.query(f"ALTER TABLE {scratch.quoted} RENAME TO `{name}`")
    return name


def _kept(is_kept: bool) -> Finding:
    return Finding("kept" if is_kept else "lost", is_kept)


def rename_policies(scratch: Scratch) -> Finding:
    dataset = scratch.dataset
    dataset.insert(scratch.table, ID)
    add_policy(scratch, "all_rows", "TRUE")
    path = f"{dataset.path(_rename(scratch))}/rowAccessPolicies"
    if not dataset.call("GET", path).get("rowAccessPolicies"):
        return _kept(False)
    return _kept(bool(dataset.call("POST", f"{path}/all_rows:getIamPolicy", json={}).get("bindings")))


def rename_labels(scratch: Scratch) -> Finding:
    labels = {"kept": "yes"}
    scratch.dataset.insert(scratch.table, ID, labels=labels, description="Kept.")
    renamed = scratch.dataset.get(_rename(scratch))
    return _kept((renamed.get("labels"), renamed.get("description")) == (labels, "Kept."))


def rename_grants(scratch: Scratch) -> Finding:
    dataset = scratch.dataset
    dataset.insert(scratch.table, ID)
    policy = {"bindings": [{"role": "roles/bigquery.dataViewer", "members": [dataset.caller()]}]}
    before = dataset.call("POST", f"{dataset.path(scratch.table)}:setIamPolicy", json={"policy": policy})
    after = dataset.call("POST", f"{dataset.path(_rename(scratch))}:getIamPolicy", json={})
    return _kept(after.get("bindings") == before["bindings"])


def rename_expiry(scratch: Scratch) -> Finding:
    scratch.dataset.insert(scratch.table, ID)
    cleared = scratch.dataset.patch(scratch.table, expirationTime=None)
    if "expirationTime" in cleared:
        return Finding("the table's first expiry could not be removed", None)
    renamed = scratch.dataset.get(_rename(scratch))
    return Finding("inherited again" if "expirationTime" in renamed else "no expiry", True)


def collation(scratch: Scratch) -> Finding:
    dataset, table = scratch.dataset, scratch.table
    first, added = ({"name": name, "type": "STRING", "collation": ""} for name in ("first", "added"))
    dataset.insert(f"{table}_plain", {"name": "v", "type": "STRING"})
    if not dataset.get(f"{table}_plain")["schema"]["fields"][0].get("collation"):
        return Finding("tables.insert ignores the dataset's default anyway", True)
    try:
        dataset.insert(table, first, clustering={"fields": ["first"]})
        dataset.patch(table, schema={"fields": [first, added]})
    except Refused as refused:
        if refused.answer.code != "400":
            raise
        return Finding.of(refused.answer, False)
    collated = [field["name"] for field in dataset.get(table)["schema"]["fields"] if field.get("collation")]
    return Finding(
        f"collated: the {' and the '.join(collated)} column" if collated else "no collation", not collated
    )


def _removal(scratch: Scratch, expiry: Callable[[dict[str, Any]], object], **patch: Any) -> Finding:
    if expiry(scratch.dataset.get(scratch.table)) is None:
        return Finding("the table has inherited no expiry to remove", None)
    answer = attempt(lambda: scratch.dataset.patch(scratch.table, **patch))
    if answer.code == "403":
        raise Refused(answer)
    if not answer.ok:
        return Finding.of(answer, False)
    is_removed = expiry(scratch.dataset.get(scratch.table)) is None
    return Finding("removed" if is_removed else "OK, but it stays", is_removed)


def table_expiry(scratch: Scratch) -> Finding:
    scratch.dataset.insert(scratch.table, ID)
    return _removal(scratch, lambda table: table.get("expirationTime"), expirationTime=None)


def partition_expiry(scratch: Scratch) -> Finding:
    scratch.dataset.insert(scratch.table, DAY, timePartitioning=BY_DAY)
    cleared = {**BY_DAY, "expirationMs": None}
    return _removal(
        scratch, lambda table: table["timePartitioning"].get("expirationMs"), timePartitioning=cleared
    )


def stale_etag(scratch: Scratch) -> Finding:
    dataset, table = scratch.dataset, scratch.table
    dataset.insert(table, ID)
    etag = dataset.get(table)["etag"]
    dataset.patch(table, etag, description="First.")
    answer = attempt(lambda: dataset.patch(table, etag, description="Second."))
    return Finding.of(answer, answer.code == "412")
