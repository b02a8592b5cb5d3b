"""Listens to what Postgres sends to the sidecar."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator

from harness import workspace
from harness.stack import Stack


@contextlib.contextmanager
def overheard(stack: Stack) -> Iterator[list[bytearray]]:
    """Puts a relay between Postgres and its sidecar. Gives what each connection has carried to the sidecar."""
    path = stack.directory / "relay.sock"
    heard: list[bytearray] = []

    def carry(source: socket.socket, sink: socket.socket, record: bytearray) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def relay(worker: socket.socket) -> None:
        with (
            contextlib.suppress(ConnectionRefusedError, FileNotFoundError),
            worker,
            socket.socket(socket.AF_UNIX) as sidecar,
        ):
            sidecar.connect(str(stack.sidecar.socket))
            heard.append(record := bytearray())
            threading.Thread(target=carry, args=(sidecar, worker, bytearray()), daemon=True).start()
            carry(worker, sidecar, record)

    def serve(listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        os.chown(path, -1, workspace.server_account().gid)
        path.chmod(0o660)
        listener.listen()
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        stack.pg.configure(bq_cdc__socket=path)
        # The recorder's session began on the direct way.
        stack.sidecar.stop()
        stack.sidecar.start()
        try:
            yield heard
        finally:
            listener.shutdown(socket.SHUT_RDWR)
