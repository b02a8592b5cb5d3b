"""Google's official clients, pointed at the emulator."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from harness.emulator import Emulator
from harness.write_api import Connection, Detail, Proto, detail, grpc, outcome, storage, transports

__all__ = ["BigQuery", "Detail", "Proto", "bigquery", "detail", "errors", "grpc", "outcome", "storage"]

# The clients are only partly typed, so they are used as `Any` throughout.
bigquery: Any = import_module("google.cloud.bigquery")
errors: Any = import_module("google.api_core.exceptions")
credentials: Any = import_module("google.auth.credentials")


class BigQuery:
    """An emulator that has the dataset `p.d`, and a client for each of its APIs."""

    def __init__(self, emulator: Emulator, cleanup: ExitStack) -> None:
        self.emulator, self._cleanup = emulator, cleanup
        endpoint = {"api_endpoint": emulator.rest_url}
        self.rest = bigquery.Client("p", credentials.AnonymousCredentials(), client_options=endpoint)
        cleanup.callback(self.rest.close)
        self.write = self.write_client()
        self.rest.create_dataset("d")

    def write_client(self, **options: Any) -> Any:
        target = self.emulator.grpc_url.removeprefix("http://")
        channel = grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)], **options)
        self._cleanup.callback(channel.close)
        return storage.BigQueryWriteClient(transport=transports.BigQueryWriteGrpcTransport(channel=channel))

    def table(self, name: str, columns: dict[str, Any], key: Sequence[str] = (), **resource: Any) -> str:
        """Creates a table and returns its default stream. A column is a type's name or a field resource."""
        fields = [
            {"name": n, **({"type": kind} if isinstance(kind, str) else kind)} for n, kind in columns.items()
        ]
        resource |= {
            "tableReference": {"projectId": "p", "datasetId": "d", "tableId": name},
            "schema": {"fields": fields},
        }
        if key:
            resource["tableConstraints"] = {"primaryKey": {"columns": list(key)}}
        self.rest.create_table(bigquery.Table.from_api_repr(resource), retry=None)
        return f"projects/p/datasets/d/tables/{name}/streams/_default"

    def stream(self, table: str, kind: str = "COMMITTED") -> str:
        parent = f"projects/p/datasets/d/tables/{table}"
        return str(
            self.write.create_write_stream(parent=parent, write_stream={"type_": kind}, retry=None).name
        )

    def finalize(self, stream: str) -> int:
        return int(self.write.finalize_write_stream(name=stream, retry=None).row_count)

    def connect(
        self, stream: str, proto: Proto, routing: str | None = None, client: Any = None
    ) -> Connection:
        connection = Connection(client or self.write, stream, proto, routing)
        self._cleanup.callback(connection.close)
        return connection

    def rows(self, table: str, **options: Any) -> list[tuple[Any, ...]]:
        return [row.values() for row in self.rest.list_rows(f"p.d.{table}", retry=None, **options)]

    def query(self, sql: str, **configuration: Any) -> list[tuple[Any, ...]]:
        job = bigquery.QueryJobConfig(**configuration)
        return [
            row.values() for row in self.rest.query_and_wait(sql, job_config=job, retry=None, job_retry=None)
        ]


@pytest.fixture
def bq(tmp_path: Path) -> Iterator[BigQuery]:
    with ExitStack() as cleanup:
        emulator = Emulator(tmp_path)
        emulator.start()
        cleanup.callback(emulator.stop)
        yield BigQuery(emulator, cleanup)
