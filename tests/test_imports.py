"""The layers of docs/architecture.md, and what may load at start-up."""

import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.recorded import EXAMPLE

ROOT = Path(__file__).parents[1]
LIBRARY, RUNTIME, CUSTOM_OPS, CONFORMANCE = "cntk", "cntk2onnx_runtime", "cntk2onnx_custom_ops", "cntk2onnx_conformance"
FOLDERS = {
    "cntk2onnx": ROOT,
    LIBRARY: ROOT / "runtime",
    RUNTIME: ROOT / "runtime",
    CUSTOM_OPS: ROOT / "custom_ops",
    CONFORMANCE: ROOT / "conformance",
}
RECORDER = f"{CONFORMANCE}.recorder"  # It is copied to a machine that has real CNTK.

COMMAND_LINE = {"cli", "__main__"}
LAYERS = [
    COMMAND_LINE,
    {"__init__", "api", "execution"},
    {"export"},
    {"quantize"},
    {"formats"},
    {"lowering"},
    {"graph"},
    {"backend"},
    {"passes"},
    {"core"},
    {"errors", "collector"},
]
DEPTH = {name: number for number, layer in enumerate(LAYERS) for name in layer}
USERS = {
    LIBRARY: set(),
    RUNTIME: {*DEPTH, LIBRARY, CONFORMANCE} - {"graph", "passes", "core"},
    CUSTOM_OPS: {"backend"},
    CONFORMANCE: COMMAND_LINE,
    "onnx": {*DEPTH, LIBRARY, CUSTOM_OPS} - {"formats", "lowering", "graph", "passes"},
    "onnxscript": {CUSTOM_OPS},
    "onnx_ir": set(),
}
HEAVY = {"onnx", "onnx_ir", "onnxscript", "onnxruntime", "google", "scipy", "tqdm", "fastapi", "pyarrow", "pyspark"}


def names_imported(node):
    """Also inside functions, but not for annotations alone."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from names_imported(child)


@functools.cache
def imports():
    """For each module of the project, the modules that it imports."""
    files = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for package, folder in FOLDERS.items()
        for file in (folder / package).rglob("*.py")
    }

    def home(name):
        while name not in files and "." in name:
            name = name.rpartition(".")[0]
        return name

    return {
        module: {home(name) for name in names_imported(ast.parse(file.read_bytes()))} - {module}
        for module, file in files.items()
        if module != RECORDER
    }


def part_of(module):
    """A child of cntk2onnx, or else a top-level package."""
    package, child, *_ = [*module.split("."), "__init__"]
    return child if package == "cntk2onnx" else package


def may_import(part, module):
    other = part_of(module)
    if other == part:
        return True
    if module.partition(".")[0] != "cntk2onnx":
        return other not in USERS or part in USERS[other]
    if part == LIBRARY:
        return other not in {*COMMAND_LINE, "__init__"}
    return part in DEPTH and DEPTH[part] <= DEPTH[other]


def test_every_module_has_a_layer():
    assert {part_of(module) for module in imports()} == {*DEPTH, *FOLDERS} - {"cntk2onnx"}


def test_imports_keep_to_the_layers():
    pairs = ((module, other) for module, others in imports().items() for other in others)
    assert not [f"{module} imports {other}" for module, other in pairs if not may_import(part_of(module), other)]


@pytest.mark.parametrize("package", FOLDERS)
def test_no_imports_form_a_cycle(package):
    own = {module: others for module, others in imports().items() if module.partition(".")[0] == package}
    assert set(graphlib.TopologicalSorter(own).static_order()) >= {package}


@pytest.mark.parametrize(
    ("part", "module"),
    [
        ("core", "cntk2onnx.graph.model"),
        ("graph", "cntk2onnx"),
        ("lowering", "cntk2onnx.export.options"),
        ("lowering", "onnx"),
        ("api", CONFORMANCE),
        ("api", LIBRARY),
        (LIBRARY, "cntk2onnx"),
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
        (["-c", f"import cntk2onnx; cntk2onnx.Session({str(EXAMPLE / 'model.cntk')!r})"], {LIBRARY, "onnxscript"}),
    ],
    ids=["import", "help", "runtime", "convert"],
)
def test_nothing_heavy_loads_before_it_is_needed(arguments, unwanted):
    log = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.stderr.splitlines()}
    assert loaded & FOLDERS.keys()
    assert not loaded & unwanted
