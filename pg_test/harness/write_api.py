"""Rows and connections for Google's official client of the Storage Write API."""

import queue
from collections.abc import Sequence
from importlib import import_module
from typing import Any
from urllib.parse import quote

# The client is only partly typed, so it is used as `Any` throughout.
storage: Any = import_module("google.cloud.bigquery_storage_v1")
transports: Any = import_module("google.cloud.bigquery_storage_v1.services.big_query_write.transports")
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
    """One AppendRows call, on which the caller sends and receives when it likes."""

    def __init__(
        self,
        client: Any,
        stream: str,
        proto: Proto,
        routing: str | None = None,
        metadata: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.stream, self.proto = stream, proto
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        header = ("x-goog-request-params", f"write_stream={quote(stream)}" if routing is None else routing)
        # The client's own method would wait for the first response before returning.
        self.call = client.transport.append_rows(
            iter(self._requests.get, None), metadata=[header, *metadata], timeout=60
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
