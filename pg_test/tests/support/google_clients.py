"""Google's official clients, pointed at the emulator."""

import queue
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pytest

from harness.emulator import Emulator

# The clients are only partly typed, so they are used as `Any` throughout.
bigquery: Any = import_module("google.cloud.bigquery")
storage: Any = import_module("google.cloud.bigquery_storage_v1")
transports: Any = import_module("google.cloud.bigquery_storage_v1.services.big_query_write.transports")
errors: Any = import_module("google.api_core.exceptions")
credentials: Any = import_module("google.auth.credentials")
descriptors: Any = import_module("google.protobuf.descriptor_pb2")
descriptor_pool: Any = import_module("google.protobuf.descriptor_pool")
message_factory: Any = import_module("google.protobuf.message_factory")
grpc: Any = import_module("grpc")

Detail = storage.types.StorageError.StorageErrorCode


class Proto:
    """A proto2 message type. Fields are given as `name="int64"` or `name="repeated string"`."""

    def __init__(self, nested: Sequence["Proto"] = (), name_of_type: str = "Row", **fields: str) -> None:
        self.descriptor: Any = descriptors.DescriptorProto(
            name=name_of_type, nested_type=[n.descriptor for n in nested]
        )
        for number, (name, declaration) in enumerate(fields.items(), 1):
            label, _, kind = declaration.rpartition(" ")
            typed = (
                {"type": f"TYPE_{kind.upper()}"}
                if kind.islower()
                else {"type": "TYPE_MESSAGE", "type_name": kind}
            )
            self.descriptor.field.add(
                name=name, number=number, label=f"LABEL_{label.upper() or 'OPTIONAL'}", **typed
            )

    def encode(self, rows: Sequence[dict[str, Any]]) -> list[bytes]:
        pool = descriptor_pool.DescriptorPool()
        pool.Add(descriptors.FileDescriptorProto(name="row.proto", message_type=[self.descriptor]))
        message = message_factory.GetMessageClass(pool.FindMessageTypeByName(self.descriptor.name))
        return [message(**row).SerializeToString() for row in rows]

    def request(self, stream: str, rows: Sequence[dict[str, Any]], offset: int | None = None) -> Any:
        data = {
            "writer_schema": {"proto_descriptor": self.descriptor},
            "rows": {"serialized_rows": self.encode(rows)},
        }
        return storage.types.AppendRowsRequest(write_stream=stream, proto_rows=data, offset=offset)


class Connection:
    """One AppendRows call, on which a test sends and receives when it likes."""

    def __init__(self, client: Any, stream: str, proto: Proto, routing: str | None = None) -> None:
        self.stream, self.proto = stream, proto
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        header = ("x-goog-request-params", f"write_stream={quote(stream)}" if routing is None else routing)
        # The client's own method would wait for the first response before returning.
        self.call = client.transport.append_rows(
            iter(self._requests.get, None), metadata=[header], timeout=60
        )

    def send(self, *rows: dict[str, Any], offset: int | None = None) -> None:
        self._requests.put(self.proto.request(self.stream, rows, offset))

    def receive(self) -> Any:
        return next(self.call)

    def append(self, *rows: dict[str, Any], offset: int | None = None) -> Any:
        self.send(*rows, offset=offset)
        return self.receive()

    def ending(self) -> str:
        """The name of the status that ends the call, which must come before any further response."""
        try:
            response = self.receive()
        except grpc.RpcError:
            return str(self.call.code().name)
        raise AssertionError(f"the call went on: {response}")

    def close(self) -> None:
        self._requests.put(None)
        self.call.cancel()


def outcome(response: Any) -> str:
    return str(next(code.name for code in grpc.StatusCode if code.value[0] == response.error.code))


def detail(response: Any) -> Any:
    return storage.types.StorageError.deserialize(response.error.details[0].value).code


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
