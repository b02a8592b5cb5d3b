"""Bad bytes on the socket get a clear error at either end, and harm nothing."""

import contextlib
import os
import socket
import struct
import threading

import pytest
from support import add, assert_in_step
from support.faults import wait_for_error, worker

from harness import workspace
from harness.processes import peak_memory
from harness.wait import until

pytestmark = pytest.mark.live

CAP = 64 << 20
GREETING_BYTES = 8


def prefix(message, payload=0):
    return struct.pack("<II", message, payload)


def bad_streams(greeting):
    """What a peer sends, by the words that it must be answered with."""
    return {
        "does not speak the bq_cdc protocol": b"HTTP/1.1 400 Bad Request\r\n\r\n",
        "speaks protocol version 65535": b"bq_cdc\xff\xff",
        f"a frame of {2 * 0xFFFF_FFFF} bytes exceeds the limit": greeting + prefix(0xFFFF_FFFF, 0xFFFF_FFFF),
        f"a frame of {CAP + 1} bytes exceeds the limit": greeting + prefix(1, CAP),
        "ended in the middle of a frame": greeting + prefix(CAP) + b"abc",
        # Two zeros, and then a length of 2 ** 60 for the first text or list of either side's message.
        "a frame is malformed": greeting + prefix(11) + b"\0\0\xfd" + struct.pack("<Q", 1 << 60),
    }


def connect(stack):
    peer = socket.socket(socket.AF_UNIX)
    peer.settimeout(60)
    peer.connect(str(stack.sidecar.socket))
    return peer


def greeting_of(stack):
    with connect(stack) as peer:
        return peer.recv(GREETING_BYTES, socket.MSG_WAITALL)


def say_and_hear_out(peer, data):
    """Closing first could reset the connection before the other end has read it."""
    with contextlib.suppress(ConnectionError):
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        while peer.recv(65536):
            pass


@contextlib.contextmanager
def impostor(path, data, mode=0o660):
    """Listens in the sidecar's place, and answers every connection with `data`."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        os.chown(path, -1, workspace.server_account().gid)
        path.chmod(mode)
        listener.listen()

        def serve():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as peer:
                        say_and_hear_out(peer, data)

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield
        finally:
            path.unlink()
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.fixture
def stack(make_stack):
    stack = make_stack()
    stack.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    add(stack, "t", "append_only")
    return stack


def test_the_sidecar_names_what_is_wrong_with_a_connection_and_serves_the_others(stack):
    before, decoder = peak_memory(stack.sidecar.pid), worker(stack, "bq_cdc decoder")
    for words, data in bad_streams(greeting_of(stack)).items():
        with connect(stack) as peer:
            say_and_hear_out(peer, data)
        until(lambda words=words: words in stack.sidecar.log(), f"the sidecar to say {words!r}")
    stack.sql("INSERT INTO t VALUES (2)")
    assert_in_step(stack, "t")
    assert worker(stack, "bq_cdc decoder") == decoder
    assert peak_memory(stack.sidecar.pid) - before < CAP / 4


def test_postgres_names_what_is_wrong_with_a_sidecar_and_goes_on_with_a_sound_one(stack):
    greeting, recorder = greeting_of(stack), worker(stack, "bq_cdc recorder")
    before = peak_memory(recorder)
    stack.sidecar.stop()
    stack.sql("INSERT INTO t VALUES (2)")
    for words, data in bad_streams(greeting).items():
        with impostor(stack.sidecar.socket, data):
            assert "of the same release" in wait_for_error(stack, words)["hint"]
    assert worker(stack, "bq_cdc recorder") == recorder
    assert peak_memory(recorder) - before < CAP / 4
    stack.sidecar.start()
    assert_in_step(stack, "t")


def test_postgres_refuses_a_socket_that_any_user_may_connect_to(stack):
    greeting = greeting_of(stack)
    stack.sidecar.stop()
    with impostor(stack.sidecar.socket, greeting, mode=0o666):
        assert "--socket-mode 660" in wait_for_error(stack, "any user may connect")["hint"]
