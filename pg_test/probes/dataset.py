"""A scratch dataset, and the REST calls that the probes make in it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import requests

from harness.bigquery import TIMEOUT_S, BigQuery, BigQueryError
from harness.destination import Destination
from probes.answer import Answer, Refused
from probes.waiting import Waiting

T = TypeVar("T")
DAY_MS = 86_400_000
LABELS = {"bq_cdc": "probes"}
# The probes need defaults to inherit. These also empty a dataset that a killed run has left.
EXPIRY = {"defaultTableExpirationMs": str(DAY_MS), "defaultPartitionExpirationMs": str(DAY_MS)}
RATE_LIMIT_S = 30

ID = {"name": "id", "type": "INT64"}
KEYED = {"tableConstraints": {"primaryKey": {"columns": ["id"]}}, "clustering": {"fields": ["id"]}}


def _refusing(call: Callable[[], T]) -> T:
    try:
        return call()
    except BigQueryError as failure:
        reason = message = ""
        # A proxy's answer need not be JSON.
        with suppress(ValueError, LookupError, TypeError):
            error = json.loads("{" + str(failure).partition("{")[2])["error"]
            message = error["message"]
            reason = error["errors"][0]["reason"]
        raise Refused(Answer(str(failure.status), reason, message)) from failure


class Dataset:
    def __init__(self, destination: Destination, waiting: Waiting) -> None:
        self.project, self.name = destination.project, destination.dataset
        self._credentials_file, self._waiting = destination.credentials_file, waiting
        self._rest = BigQuery(destination)
        self._may_exist = False

    def create(self, **defaults: str) -> None:
        reference = {"projectId": self.project, "datasetId": self.name}
        # The dataset can be made even if the answer never comes.
        self._may_exist = True
        try:
            self.call(
                "POST",
                "datasets",
                json={"datasetReference": reference, "labels": LABELS, **EXPIRY, **defaults},
            )
        except Refused as refused:
            self._may_exist = not refused.answer.code.startswith("4")
            raise

    def remove(self) -> None:
        if self._may_exist:
            self._rest.delete_dataset()
        self._rest.close()

    def _send(self, call: Callable[[], T]) -> T:
        if self._waiting.ended.is_set():
            raise InterruptedError
        return self._waiting.retry(
            lambda: _refusing(call), lambda answer: answer.reason == "rateLimitExceeded", RATE_LIMIT_S
        )

    def call(self, method: str, path: str, **arguments: Any) -> dict[str, Any]:
        return self._send(lambda: self._rest.request(method, path, **arguments))

    def path(self, table: str) -> str:
        return f"datasets/{self.name}/tables/{table}"

    def quoted(self, table: str) -> str:
        return f"`{self.project}`.`{self.name}`.`{table}`"

    def reference(self, table: str) -> dict[str, str]:
        return {"projectId": self.project, "datasetId": self.name, "tableId": table}

    def insert(self, table: str, *fields: Mapping[str, str], **resource: Any) -> None:
        schema = {"schema": {"fields": fields}} if fields else {}
        body = {"tableReference": self.reference(table), **schema, **resource}
        self.call("POST", f"datasets/{self.name}/tables", json=body)

    def get(self, table: str) -> dict[str, Any]:
        return self.call("GET", self.path(table))

    def patch(self, table: str, etag: str | None = None, **resource: Any) -> dict[str, Any]:
        # The harness passes the headers itself, so one more has to come through this hook.
        def add_etag(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers.update({"If-Match": etag} if etag else {})
            return request

        return self.call("PATCH", self.path(table), json=resource, auth=add_etag)

    def list_a_row(self, table: str) -> int:
        """Calls tabledata.list as the sidecar does, and returns how many rows came."""
        return len(self.call("GET", f"{self.path(table)}/data", params={"maxResults": 1}).get("rows", []))

    def query(self, sql: str) -> list[Any]:
        """Returns the first column."""
        return [next(iter(row.values())) for row in self._send(lambda: self._rest.query(sql))]

    def statistics(self, sql: str) -> dict[str, Any]:
        body = {"query": sql, "useLegacySql": False, "useQueryCache": False}
        reference = self.call("POST", "queries", json=body)["jobReference"]
        job = self._waiting.poll(
            lambda: self.call(
                "GET", f"jobs/{reference['jobId']}", params={"location": reference.get("location")}
            ),
            lambda job: job["status"]["state"] == "DONE",
            TIMEOUT_S,
        )
        if job["status"]["state"] != "DONE":
            raise TimeoutError
        if error := job["status"].get("errorResult"):
            raise Refused(Answer("failed job", error.get("reason", ""), error.get("message", "")))
        return dict(job["statistics"])

    def caller(self) -> str:
        """The IAM member that makes these calls, so that no policy or grant has to name anyone else."""
        known = json.loads(Path(self._credentials_file).read_text()) if self._credentials_file else {}
        name = str(
            known.get("client_email") or known.get("account") or self.query("SELECT SESSION_USER()")[0]
        )
        if name.startswith("principal:"):
            return name
        return f"serviceAccount:{name}" if name.endswith(".gserviceaccount.com") else f"user:{name}"
