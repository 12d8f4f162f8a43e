import json
import socket
import time
from contextlib import suppress

import numpy as np
import pytest

from tests.runtime import models
from tests.runtime.server.serving import INFER, message, serving, wait_until

HEAD = f"POST {INFER} HTTP/1.1\r\nHost: here\r\n"


def request(x):
    body = json.dumps(message(x=x))
    return f"{HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.fixture(scope="module")
def server():
    with serving(models.doubler("batch"), header_timeout=0.5, body_timeout=0.2) as found:
        yield found


def connect(client):
    # Below uvicorn's own five seconds between requests, which must not be what closes it.
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=4)


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(2**16):
            received += more
    return received


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (HEAD.encode(), b""),
        (request([[1.0] * 4]) + b"PO", b"HTTP/1.1 200"),
        (request([[1.0] * 4])[:-5], b"HTTP/1.1 408"),
        (b"GET /v2 HTTP/1.1\r\nHost: here\r\nContent-Length: 9\r\n\r\n1", b"HTTP/1.1 200"),
    ],
)
def test_a_stalled_connection_is_closed(server, sent, answer):
    with connect(server[0]) as connection:
        connection.sendall(sent)
        assert read_until_closed(connection)[:12] == answer


def test_headers_that_trickle_gain_no_time(server):
    with connect(server[0]) as connection, pytest.raises(ConnectionError):
        for byte in HEAD.encode() + b"x" * 400:
            connection.sendall(bytes([byte]))
            time.sleep(0.02)


def test_waiting_for_the_model_is_no_stall(server):
    client, gate = server
    gate.opened.clear()
    gate.calls.clear()
    with connect(client) as connection:
        connection.sendall(request([[1.0] * 4]))
        wait_until(lambda: gate.calls)
        time.sleep(1)
        gate.opened.set()
        assert b"[2.0,2.0,2.0,2.0]" in read_until_closed(connection)


def test_an_answer_that_nobody_reads_is_dropped():
    size = 2**23
    x, y = models.entry("x", "batch", (1,)), models.entry("y", "batch", (size,), role="value")
    model = models.build([x], [y], [models.node("Expand", ["x", "shape"], ["y"])], {"shape": np.int64([1, size])})
    body = json.dumps(message(x=[[1.0]]) | {"parameters": {"binary_data_output": True}})
    with serving(model, body_timeout=0.1) as (client, _), connect(client) as connection:
        connection.sendall(f"{HEAD}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        assert connection.recv(12) == b"HTTP/1.1 200"
        time.sleep(1)
        assert len(read_until_closed(connection)) < 4 * size
