"""The layers of docs/architecture.md, and what may load at start-up."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RUNTIME, CUSTOM_OPS, CONFORMANCE = "cntk2onnx_runtime", "cntk2onnx_custom_ops", "cntk2onnx_conformance"
FOLDERS = {
    "cntk2onnx": ROOT,
    RUNTIME: ROOT / "runtime",
    CUSTOM_OPS: ROOT / "custom_ops",
    CONFORMANCE: ROOT / "conformance",
}

COMMAND_LINE = {"cli", "__main__"}
CNTK_NAMES = {"building", "device", "initializer", "learners", "logging", "losses", "metrics", "ops", "random", "user"}
API = {"__init__", "api", "session", "stages", "train", *CNTK_NAMES}
BASE = {"errors", "collector", "onnx_file", "onnx_test_data", "cuda_kernels"}
CONVERSION = {"formats", "translate", "quantize"}
LAYERS = [COMMAND_LINE, API, CONVERSION, {"graph"}, {"semantics"}, {"core"}, BASE]

USERS = {
    RUNTIME: {*COMMAND_LINE, *API, *CONVERSION, *BASE, CONFORMANCE},
    CUSTOM_OPS: {"core"},
    CONFORMANCE: COMMAND_LINE,
    "onnx": {*COMMAND_LINE, *API, "quantize", "core", *BASE, CUSTOM_OPS},
    "onnxscript": {CUSTOM_OPS},
    "onnx_ir": set(),
    "cntk": {CONFORMANCE},  # The recorder, which is copied to a machine that has it.
}
HEAVY = {"onnx", "onnx_ir", "onnxscript", "onnxruntime", "google", "scipy", "tqdm", "fastapi", "pyarrow", "pyspark"}


def part_of(module):
    """A child of cntk2onnx, or else a top-level package."""
    package, child, *_ = [*module.split("."), "__init__"]
    if package != "cntk2onnx":
        return package
    return child if (ROOT / package / child).is_dir() or (ROOT / package / f"{child}.py").exists() else "__init__"


def modules_imported(node):
    """Also inside functions, but not for annotations alone."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from modules_imported(child)


def may_import(part, module):
    other = part_of(module)
    if other == part:
        return True
    if module.partition(".")[0] != "cntk2onnx":
        return other not in USERS or part in USERS[other]
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    return part not in FOLDERS and depth[part] <= depth[other] and not {part, other} <= CONVERSION


def test_every_module_has_a_layer():
    sources = (ROOT / "cntk2onnx").rglob("*.py")
    assert {Path(file.relative_to(ROOT).parts[1]).stem for file in sources} == set().union(*LAYERS)


@pytest.mark.parametrize("package", FOLDERS)
def test_imports_keep_to_the_layers(package):
    files = [file.relative_to(FOLDERS[package]) for file in (FOLDERS[package] / package).rglob("*.py")]
    assert files
    assert not [
        f"{file} imports {module}"
        for file in files
        for module in modules_imported(ast.parse((FOLDERS[package] / file).read_bytes()))
        if not may_import(part_of(".".join(file.with_suffix("").parts)), module)
    ]


@pytest.mark.parametrize(
    ("part", "module"),
    [
        ("core", "cntk2onnx.graph.model"),
        ("graph", "cntk2onnx.convert"),
        ("formats", "cntk2onnx.translate.walk"),
        ("semantics", "onnx.helper"),
        ("api", CONFORMANCE),
        (RUNTIME, "cntk2onnx.errors"),
        (CUSTOM_OPS, RUNTIME),
    ],
)
def test_a_breach_is_noticed(part, module):
    assert not may_import(part, module)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["-c", "import cntk2onnx"], HEAVY | {"numpy"}),
        (["-m", "cntk2onnx", "--help"], HEAVY | {"numpy"}),
        (["-c", f"from {RUNTIME} import PackedValue, Session; import {RUNTIME}.data"], HEAVY | {"cntk2onnx"}),
    ],
    ids=["import", "help", "runtime"],
)
def test_nothing_heavy_loads_before_it_is_needed(arguments, unwanted):
    log = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.stderr.splitlines()}
    assert loaded & FOLDERS.keys()
    assert not loaded & unwanted
