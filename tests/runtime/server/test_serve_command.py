import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

import cntk2onnx
from cntk2onnx.cli import main
from cntk2onnx_runtime import Session
from cntk2onnx_runtime.server import listen
from tests.runtime import models
from tests.runtime.server.serving import INFER, message, wait_until

_MAIN = "import sys; from cntk2onnx.cli import main; sys.exit(main())"


def refuses(address):
    with socket.socket() as connection:
        return connection.connect_ex(address) != 0


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be caught there")
def test_a_cntk_file_is_served_and_a_stop_lets_an_accepted_request_finish(pytestconfig):
    model = pytestconfig.rootpath / "conformance/cases/example/model.cntk"
    command = [sys.executable, "-c", _MAIN, "serve", model, "--port", "0", "--ids", "words"]
    body = json.dumps(message(words=[[3, 1, 4]], words_lengths=[3])).encode()
    head = f"POST {INFER} HTTP/1.1\r\nHost: here\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = "127.0.0.1", int(re.search(r"http://127\.0\.0\.1:(\d+)/", server.stderr.readline())[1])
            with socket.create_connection(address, timeout=60) as connection, connection.makefile("rb") as answer:
                connection.sendall(head.encode())
                assert b" 100 " in answer.readline()
                server.send_signal(signal.SIGTERM)
                wait_until(lambda: refuses(address))
                connection.sendall(body)
                found = json.loads(answer.read().rpartition(b"\r\n\r\n")[2])["outputs"][0]
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()
    wanted = Session(cntk2onnx.convert(model)).run({"words": [[3, 1, 4]]})[found["name"]][0]
    assert_allclose(found["data"], wanted.ravel(), rtol=1e-5)


def test_mistakes_get_a_message(tmp_path, capsys):
    path = tmp_path / "model.onnx"
    path.write_bytes(models.doubler("batch").SerializeToString())
    with listen(port=0) as taken:
        for flags, cause in [
            (["--port", str(taken.getsockname()[1])], "cannot listen on host '127.0.0.1'"),
            (["--port", "70000"], "below 65536"),
            (["--port", "0", "--ids", "x"], "an ONNX file already"),
            (["--port", "0", "--name", "a/b"], "cannot be a model's name"),
        ]:
            assert main(["serve", str(path), *flags]) == 2
            assert cause in capsys.readouterr().err
