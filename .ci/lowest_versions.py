"""Prints pip constraints that hold each dependency, and ONNX Runtime, at the lowest version in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["cpu"]:
    if bound := re.match(r"([\w.-]+).*?>=([\w.]+)", requirement):
        print(*bound.groups(), sep="==")
