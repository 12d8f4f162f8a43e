import re
import shutil
import subprocess
import sys

import pytest

import cntk2onnx
from tests.doc_examples import run_examples
from tests.recorded import EXAMPLE


@pytest.mark.skipif(not shutil.which("curl"), reason="an example calls curl")
def test_the_clients_in_the_manual_get_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cntk2onnx.convert(EXAMPLE / "model.cntk", "tagger.onnx", ids=["words"])
    command = [sys.executable, "-m", "cntk2onnx", "serve", "tagger.onnx", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", server.stderr.readline())[0]
            names = run_examples("serving.md", {"127.0.0.1:8000": address})
        finally:
            server.kill()
    assert names["tags"].shape == (2, 3, 3)
