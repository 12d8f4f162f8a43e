"""Runs the Python examples of a page of the manual."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def run_examples(page):
    """All of them as one script in the current folder, because onnxscript reads source files. Returns its names."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)
    script = Path("examples.py").resolve()
    script.write_text("\n".join(blocks), "utf-8")
    return runpy.run_path(str(script), run_name="examples")
