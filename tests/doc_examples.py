"""Runs the examples of the manual: its `python`, `sh` and `console` blocks, unless a comment says `not run: why`."""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

from cntk2onnx.cli import main
from tests.recorded import EXAMPLE

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
BLOCK = re.compile(r"^(?P<skipped><!-- not run: [^\n]+ -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S)


def run_examples(page, replacing=None):
    """In order, in the current folder, which gets a copy of the example model. Returns the Python names."""
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True)
    text = (DOCS / page).read_text("utf-8")
    for old, new in (replacing or {}).items():
        text = text.replace(old, new)
    names = {}
    for number, (skipped, language, code) in enumerate(BLOCK.findall(text)):
        if skipped:
            continue
        if language == "python":
            script = Path(f"example_{number}.py").resolve()  # onnxscript reads source files.
            script.write_text(code, "utf-8")
            names = runpy.run_path(str(script), names, "__main__")
        elif language == "sh":
            run_shell(code)
        elif language == "console":
            _replay(code)
    return names


def run_shell(script):
    """Returns what it prints. Plain cntk2onnx commands run in this process, which saves their start-up time."""
    lines = script.strip().splitlines()
    if all(re.fullmatch(r"cntk2onnx [^|&;<>$*\\]*", line) for line in lines):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as printed:
            for line in lines:
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
        printed.seek(0)
        return printed.read()
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"}
    return subprocess.check_output(["bash", "-ec", script], env=environment, text=True)


def _replay(transcript):
    """Each command must print the lines that are shown below it. `...` stands for more."""
    for exchange in re.split(r"^\$ ", transcript, flags=re.M)[1:]:
        command, *shown = exchange.splitlines()
        printed = run_shell(command)
        missing = set(map(_gist, shown)) - {"...", *map(_gist, printed.splitlines())}
        assert not missing, f"`{command}` does not print {missing}, but\n{printed}"


def _gist(line):
    """Fractions, and with them the widths of columns, differ from one processor to another."""
    return " ".join(re.sub(r"\d+\.\d+(e[-+]\d+)?", "#", line).split())
