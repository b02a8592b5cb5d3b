"""Reads a dataset through BigQuery's REST API, the emulator's or Google's."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from time import monotonic
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from harness.cells import JSON_NULL, decode_row
from harness.destination import Destination
from harness.tokens import Tokens

__all__ = ["JSON_NULL", "BigQuery", "BigQueryError"]

GOOGLE = "https://bigquery.googleapis.com"
TIMEOUT_S = 240
EXACT_TIMESTAMPS = {"formatOptions.useInt64Timestamp": "true"}


class BigQueryError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


def literal(time: datetime | None) -> str:
    return "NULL" if time is None else f"TIMESTAMP '{time.isoformat()}'"


class BigQuery:
    def __init__(self, destination: Destination) -> None:
        self.project = destination.project
        self.dataset = destination.dataset
        self._endpoint = endpoint = (destination.rest_endpoint or GOOGLE).rstrip("/")
        self._url = f"{endpoint}/bigquery/v2/projects/{self.project}"
        self._session = requests.Session()
        # A proxy named in the environment must not get loopback traffic.
        self._session.trust_env = urlsplit(endpoint).hostname not in ("127.0.0.1", "::1", "localhost")
        # The emulator needs no token, and asking for one would use up the faults meant for the sidecar.
        self._tokens = Tokens(destination.credentials_file, self._session) if destination.live else None

    def close(self) -> None:
        self._session.close()

    def sign_in(self, refresh_token: str) -> None:
        """From here on it calls the emulator as the member that this names."""
        grant = {"grant_type": "refresh_token", "refresh_token": refresh_token}
        answer = self._session.post(f"{self._endpoint}/token", json=grant, timeout=TIMEOUT_S).json()
        self._session.headers["authorization"] = f"Bearer {answer['access_token']}"

    def request(self, method: str, path: str, **arguments: Any) -> dict[str, Any]:
        """Any call, with `path` relative to the project and `arguments` as for `requests`."""
        headers = self._tokens.headers() if self._tokens else {}
        url = f"{self._url}/{path}"
        response = self._session.request(method, url, headers=headers, timeout=TIMEOUT_S, **arguments)
        if not response.ok:
            raise BigQueryError(response.status_code, f"{method} {path}: {response.text}")
        return dict(response.json()) if response.content else {}

    def _unless_missing(self, method: str, path: str, **arguments: Any) -> dict[str, Any] | None:
        try:
            return self.request(method, path, **arguments)
        except BigQueryError as error:
            if error.status != 404:
                raise
            return None

    def _pages(self, path: str, params: Mapping[str, str], token: str) -> Iterator[dict[str, Any]]:
        page = self.request("GET", path, params=params)
        yield page
        while page.get(token):
            page = self.request("GET", path, params={**params, "pageToken": page[token]})
            yield page

    def _path(self, table: str) -> str:
        return f"datasets/{self.dataset}/tables/{quote(table, safe='')}"

    def table(self, name: str) -> dict[str, Any] | None:
        return self._unless_missing("GET", self._path(name))

    def _names(self, kind: str) -> list[str]:
        """Sorted, and empty if the dataset does not exist."""
        if self._unless_missing("GET", f"datasets/{self.dataset}") is None:
            return []
        pages = self._pages(f"datasets/{self.dataset}/{kind}s", {}, "nextPageToken")
        return sorted(
            item[f"{kind}Reference"][f"{kind}Id"] for page in pages for item in page.get(f"{kind}s", [])
        )

    def tables(self) -> list[str]:
        """Tables and views."""
        return self._names("table")

    def routines(self) -> list[str]:
        return self._names("routine")

    def delete(self, name: str) -> None:
        self.request("DELETE", self._path(name))

    def delete_dataset(self) -> None:
        self._unless_missing("DELETE", f"datasets/{self.dataset}", params={"deleteContents": "true"})

    def list_rows(self, name: str) -> list[dict[str, Any]]:
        pages = list(self._pages(f"{self._path(name)}/data", EXACT_TIMESTAMPS, "pageToken"))
        # Read after the rows, so that it covers them even if the table has just gained a column.
        fields = self.request("GET", self._path(name))["schema"]["fields"]
        return [decode_row(fields[: len(row["f"])], row) for page in pages for row in page.get("rows", [])]

    def _start(self, sql: str, dry_run: bool = False) -> dict[str, Any]:
        body = {
            "dryRun": dry_run,
            "query": sql,
            "useLegacySql": False,
            "useQueryCache": False,
            "defaultDataset": {"projectId": self.project, "datasetId": self.dataset},
            "formatOptions": {"useInt64Timestamp": True},
        }
        return self.request("POST", "queries", json=body)

    def bytes_processed(self, sql: str) -> int:
        """Without running it."""
        return int(self._start(sql, dry_run=True)["totalBytesProcessed"])

    def query(self, sql: str) -> list[dict[str, Any]]:
        page = self._start(sql)
        deadline = monotonic() + TIMEOUT_S
        rows: list[dict[str, Any]] = []
        while True:
            rows += [decode_row(page["schema"]["fields"], row) for row in page.get("rows", [])]
            if page["jobComplete"] and not page.get("pageToken"):
                return rows
            if monotonic() > deadline:
                raise TimeoutError(f"waited {TIMEOUT_S} s for the query {sql}")
            job = page["jobReference"]
            params = {**EXACT_TIMESTAMPS, "location": job.get("location"), "pageToken": page.get("pageToken")}
            page = self.request("GET", f"queries/{job['jobId']}", params=params)
