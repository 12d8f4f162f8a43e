import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import cntk2onnx
import make_ops_table
from cntk2onnx.cli import main
from cntk2onnx.formats.v2.schema import OP_NAMES
from cntk2onnx_runtime.signature import Entry, Signature
from tests.doc_examples import BLOCK, DOCS, ROOT, run_examples, run_shell
from tests.test_imports import LAYERS

PAGES = sorted(page.name for page in DOCS.glob("*.md"))
# These need a server or Spark, or have tests that look at what their examples compute.
RUN_BY_OTHER_TESTS = {
    page
    for test in ROOT.glob("tests/**/test_*.py")
    for page in re.findall(r'run_examples\(\s*"(.+?)"', test.read_text("utf-8"))
}
BENCHMARK = "speed.md"


def read(path):
    return (ROOT / path).read_text("utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def first_column(page):
    cells = re.findall(r"^\| (.*?) \|", read(page), re.M)
    return {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}


@pytest.mark.parametrize("page", sorted(set(PAGES) - RUN_BY_OTHER_TESTS - {BENCHMARK}))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize(
    "block",
    ["python\nassert False", "sh\ncntk2onnx inspect absent.cntk", "console\n$ echo one\ntwo"],
)
def test_a_wrong_example_is_noticed(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.md").write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError):
        run_examples(tmp_path / "page.md")


def readme_steps(number):
    return [step.strip() for step in list(BLOCK.finditer(read("README.md")))[number]["code"].split("&&")]


def test_the_readme_converts_and_runs_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conformance").symlink_to(ROOT / "conformance")
    printed = run_shell("\n".join(step for step in readme_steps(0) if step.startswith("cntk2onnx")))
    scores = [[float(x) for x in row.split()] for row in re.findall(r"\|tags (.*)", printed)]
    labels = re.findall(r"\|labels (\d)", read("conformance/cases/example/sentences.ctf"))
    assert labels
    assert [str(row.index(max(row))) for row in scores] == labels


def test_the_readme_tests_as_ci_does():
    assert readme_steps(2)[-2:] == ['pip install -e ".[test]"', "pytest -n 2"]
    assert "pytest -n 2" in read(".ci/run").splitlines()


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *DOCS.glob("*.md")], ids=lambda page: page.name)
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", read("README.md"))) == set(PAGES)


def test_the_architecture_page_matches_the_folders():
    page = read("docs/architecture.md")
    places = [ROOT, *(ROOT / folder for folder in ("cntk2onnx", "cntk2onnx/backend/loops", "conformance"))]
    named = re.findall(r"`([\w/]+(?:/|\.py))`", page)
    assert not [path for path in named if not any((place / path).exists() for place in places)]
    table = page.partition("| In `cntk2onnx/`")[2].partition("\n\n")[0]
    rows = [{*re.findall(r"`(\w+)", row.split("|")[1])} for row in table.splitlines()[2:]]
    assert rows == LAYERS


def test_the_table_of_ops_is_current():
    assert read("docs/ops.md") == make_ops_table.current_page(), "run conformance/make_ops_table.py"
    assert set(OP_NAMES) - first_column("docs/ops.md") == {"Block", "Combine"}


def test_every_keyword_of_convert_is_described():
    assert set(inspect.signature(cntk2onnx.convert).parameters) - first_column("docs/convert.md") == {"model", "path"}


def test_every_field_of_the_signature_is_described():
    assert {field.name for field in (*fields(Signature), *fields(Entry))} <= first_column("docs/interface.md")


def test_every_flag_of_convert_is_described(capsys):
    with pytest.raises(SystemExit):
        main(["convert", "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.M))
    assert flags
    assert flags <= set(re.findall(r"`(--[\w-]+)", read("docs/cli.md")))
