"""The cases that real CNTK recorded for this project."""

from pathlib import Path

from cntk2onnx_conformance.cases import find_cases

CASES = Path(__file__).parents[1] / "conformance" / "cases"
EXAMPLE = CASES / "example"
FOLDERS = find_cases(CASES)


def case_name(folder):
    return folder.relative_to(CASES).as_posix()
