"""The calls that the probes make on the Storage Write API."""

from importlib import import_module
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from harness.destination import Destination
from harness.tokens import Tokens
from harness.write_api import Connection, Proto, detail, grpc, outcome, storage, transports
from probes.answer import Answer, Refused
from probes.waiting import Waiting

statuses: Any = import_module("google.rpc.status_pb2")

GOOGLE = "https://bigquerystorage.googleapis.com"
LOOPBACK = ("127.0.0.1", "::1", "localhost")
TIMEOUT_S = 60

PLAIN = Proto(id="int64")
CHANGE = Proto(id="int64", _CHANGE_TYPE="string", _CHANGE_SEQUENCE_NUMBER="string")


def upsert(key: int) -> dict[str, Any]:
    return {"id": key, "_CHANGE_TYPE": "UPSERT", "_CHANGE_SEQUENCE_NUMBER": "1"}


def _refusal(response: Any) -> Refused:
    details = response.error.details
    reason = detail(response).name if details and details[0].type_url.endswith(".StorageError") else ""
    rows = {error.index: error.message for error in response.row_errors}
    return Refused(Answer(outcome(response), reason, response.error.message, rows))


def _ending(error: Any) -> Refused:
    """The status that ends a call is read like one that refuses a single append."""
    trailers = dict(error.trailing_metadata() or ())
    status = statuses.Status.FromString(trailers.get("grpc-status-details-bin", b""))
    status.code, status.message = error.code().value[0], error.details() or ""
    return _refusal(storage.types.AppendRowsResponse(error=status))


def receive(connection: Connection) -> None:
    try:
        response = connection.receive()
    except grpc.RpcError as error:
        raise _ending(error) from error
    except StopIteration:
        raise Refused(Answer("end of call")) from None
    if response.error.code or response.row_errors:
        raise _refusal(response)


def append(connection: Connection, *rows: dict[str, Any], offset: int | None = None) -> None:
    connection.send(*rows, offset=offset)
    receive(connection)


def _is_too_new(answer: Answer) -> bool:
    """The write path can take a while to learn of a table."""
    return answer.code in ("PERMISSION_DENIED", "NOT_FOUND")


class Writer:
    def __init__(self, destination: Destination, waiting: Waiting) -> None:
        self._tables = f"projects/{destination.project}/datasets/{destination.dataset}/tables"
        self._waiting = waiting
        url = urlsplit(destination.write_endpoint or GOOGLE)
        self._session = requests.Session()
        # A proxy named in the environment must not get loopback traffic.
        self._session.trust_env = url.hostname not in LOOPBACK
        self._tokens = Tokens(destination.credentials_file, self._session)
        options = [("grpc.enable_http_proxy", int(self._session.trust_env))]
        if url.scheme == "http":
            self._channel = grpc.insecure_channel(url.netloc, options)
        else:
            self._channel = grpc.secure_channel(url.netloc, grpc.ssl_channel_credentials(), options)
        transport = transports.BigQueryWriteGrpcTransport(channel=self._channel)
        self._client = storage.BigQueryWriteClient(transport=transport)
        self._connections: list[Connection] = []

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        self._channel.close()
        self._session.close()

    def stream(self, table: str, name: str = "_default") -> str:
        return f"{self._tables}/{table}/streams/{name}"

    def _unary(self, method: str, request: Any, routed_by: str) -> Any:
        route = ("x-goog-request-params", f"{routed_by}={quote(getattr(request, routed_by))}")
        metadata = [route, *self._tokens.headers().items()]
        try:
            # The client's own methods would retry, and so hide the first answer.
            return getattr(self._client.transport, method)(request, metadata=metadata, timeout=TIMEOUT_S)
        except grpc.RpcError as error:
            raise _ending(error) from error

    def get(self, stream: str) -> None:
        self._unary("get_write_stream", storage.types.GetWriteStreamRequest(name=stream), "name")

    def finalize(self, stream: str) -> int:
        request = storage.types.FinalizeWriteStreamRequest(name=stream)
        return int(self._unary("finalize_write_stream", request, "name").row_count)

    def connect(self, stream: str, proto: Proto = PLAIN) -> Connection:
        connection = Connection(self._client, stream, proto, metadata=list(self._tokens.headers().items()))
        self._connections.append(connection)
        return connection

    def write(
        self, stream: str, proto: Proto, *rows: dict[str, Any], offset: int | None = None
    ) -> Connection:
        """Appends on a new connection, and returns that."""
        connection = self.connect(stream, proto)
        try:
            append(connection, *rows, offset=offset)
        except Refused:
            connection.close()
            raise
        return connection

    def start(self, table: str, proto: Proto, row: dict[str, Any]) -> None:
        """Gives a new table its first row. A later refusal is then not for a lack of permission."""
        self._waiting.retry(lambda: self.write(self.stream(table), proto, row), _is_too_new).close()

    def start_committed(self, table: str) -> Connection:
        """Returns an open connection to a new committed stream that has two rows."""
        request = storage.types.CreateWriteStreamRequest(
            parent=f"{self._tables}/{table}", write_stream={"type_": "COMMITTED"}
        )
        stream = self._waiting.retry(
            lambda: self._unary("create_write_stream", request, "parent"), _is_too_new
        )
        return self._waiting.retry(
            lambda: self.write(stream.name, PLAIN, {"id": 0}, {"id": 1}, offset=0), _is_too_new
        )
