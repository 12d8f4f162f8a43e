import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import cntk2onnx
from cntk2onnx.cli import main
from cntk2onnx.formats.load import read_model
from cntk2onnx.formats.v2.writer import write_model
from cntk2onnx.graph.index import GraphIndex
from tests.recorded import CASES, EXAMPLE

LOOP = CASES / "recurrence" / "named-steps-forward"
MODEL = EXAMPLE / "model.cntk"


@pytest.fixture
def verify(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["verify", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def with_one_weight_changed(folder, parameter, path="changed.cntk"):
    root = read_model(folder / "model.cntk")
    weights = GraphIndex(root).select(parameter)
    weights.value = weights.value.copy()
    weights.value.flat[np.abs(weights.value).argmax()] *= 1.01
    write_model(root, path)
    return path


def recorded(folder, **keys):
    """Arrays of the first batch under new names. A key is an array's own, or the name of an inner node."""
    nodes = {
        node["name"]: f"node/{i}" for i, node in enumerate(json.loads((folder / "case.json").read_text())["nodes"])
    }
    with np.load(folder / "data.npz") as data:
        return {
            name + suffix: data[f"0/{nodes.get(key, key)}{suffix}"]
            for name, key in keys.items()
            for suffix in ("", ".lengths")
        }


def test_a_row_for_each_output_and_gradient(verify):
    status, text = verify(EXAMPLE)
    assert status == 0
    assert re.findall(r"output +(\w+) +\S+ +\S+ +ok", text) == ["tags", "loss", "errors"]
    assert len(re.findall(r"gradient .* ok", text)) == 6
    assert text.endswith("1 passed, 0 failed\n")


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(("weight", "node"), [("W", "drive"), ("G", "gate"), ("H", "memory"), ("V", "readout")])
def test_one_weight_off_by_a_percent_is_traced_to_its_node_even_in_a_loop(verify, direction, weight, node):
    folder = CASES / "recurrence" / f"named-steps-{direction}"
    status, text = verify(with_one_weight_changed(folder, weight), folder)
    assert status == 1
    assert f"First diverging node: {node} (Times" in text


def test_a_block_is_named_rather_than_the_delay_before_it(verify):
    assert "First diverging node: lstm (LSTM" in verify(with_one_weight_changed(EXAMPLE, "H"), EXAMPLE)[1]


def test_tolerances_decide(verify):
    changed = with_one_weight_changed(LOOP, "V")
    assert verify(changed, LOOP, "--rtol", 0.1)[0] == verify(changed, LOOP, "--atol", 0.1)[0] == 0
    assert verify(EXAMPLE, "--rtol", 1e-12)[0] == 1


@pytest.mark.parametrize(
    "options", [{}, {"ids": ["words"], "sequences": "packed"}, {"inputs": ["embedding"]}, {"gradients": "all"}]
)
def test_an_onnx_file_is_checked_as_it_is(verify, options):
    cntk2onnx.convert(MODEL, "right.onnx", **options)
    cntk2onnx.convert(with_one_weight_changed(EXAMPLE, "H"), "wrong.onnx", **options)
    assert (verify("right.onnx", EXAMPLE)[0], verify("wrong.onnx", EXAMPLE)[0]) == (0, 1)


def test_the_case_of_another_model_is_no_proof(verify):
    cntk2onnx.convert(MODEL, "model.onnx")
    status, text = verify("model.onnx", LOOP)
    assert status == 2
    assert "nothing to compare" in text


def test_an_npz_file_with_outputs_and_inner_nodes(verify):
    np.savez("data.npz", **recorded(LOOP, readout="output/0", memory="memory", drive="drive", signal="input/0"))
    assert verify(LOOP / "model.cntk", "data.npz", "--stream", "signal=x")[0] == 0
    status, text = verify(with_one_weight_changed(LOOP, "W"), "data.npz", "--stream", "signal=x")
    assert status == 1
    assert "First diverging node: drive" in text


def test_data_without_expected_values_is_no_proof(verify):
    status, text = verify(MODEL, EXAMPLE / "sentences.ctf")
    assert status == 2
    assert "no expected values for 'tags'" in text


@pytest.fixture
def written():
    """What CNTK computed for sentences.ctf."""
    with np.load(EXAMPLE / "data.npz") as data:
        return np.concatenate([data["0/output/0"], data["1/output/0"]])


@pytest.mark.parametrize("option", ["out.tags", "tags=out.tags"])
@pytest.mark.parametrize("number", ["%f", "%.2f"])
def test_text_format_with_the_output_of_write(verify, written, option, number):
    cntk2onnx.convert(MODEL, "model.onnx")
    for values, status in ((written, 0), (written + 0.02, 1)):
        np.savetxt("out.tags", values, number, newline="\r\n")
        for model in (MODEL, "model.onnx"):
            assert verify(model, EXAMPLE / "sentences.ctf", "--expected", option)[0] == status


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda values: values[:-1], "ends before"),
        (lambda values: values[[*range(len(values)), 0]], "goes on at line"),
        (lambda values: values.argmax(1), "line 1: it has 1 values where 'tags' has 3"),
    ],
)
def test_a_write_file_that_does_not_fit(verify, written, spoil, message):
    np.savetxt("out", spoil(written), "%f")
    status, text = verify(MODEL, EXAMPLE / "sentences.ctf", "--expected", "out")
    assert status == 2
    assert message in text


def test_text_format_that_holds_its_expected_values(verify, written, tmp_path):
    lines = (EXAMPLE / "sentences.ctf").read_text().splitlines()
    rows = (" ".join(map(str, row)) for row in written)
    (tmp_path / "both.ctf").write_text("".join(f"{a} |z {b}\n" for a, b in zip(lines, rows, strict=True)))
    assert verify(MODEL, "both.ctf", "--stream", "z=tags")[0] == 0


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("case.json", b"{", "case.json is damaged"),
        ("case.json", b"{}", "lacks the field 'model'"),
        ("data.npz", b"text", "data.npz is damaged"),
        ("model.cntk", b"", "an empty file"),
    ],
)
def test_a_damaged_case_is_named_and_the_others_are_checked(verify, tmp_path, file, content, message):
    for name in "ab":
        shutil.copytree(LOOP, tmp_path / name)
    (tmp_path / "a" / file).write_bytes(content)
    status, text = verify(".")
    assert status == 2
    assert message in text
    assert "1 passed, 0 failed, 1 could not be checked" in text


def test_arrays_are_never_unpickled(verify):
    shutil.copytree(LOOP, "case")
    np.savez("case/data.npz", **{"0/input/0": np.array([print])})
    status, text = verify("case")
    assert status == 2
    assert "'0/input/0', cannot be read" in text


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.seen, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.seen.add(tag)

    def handle_data(self, data):
        self.text += data


def test_reports_agree_and_keep_names_as_text(verify, tmp_path):
    name = "<script>\x1b[2J & 結果"
    shutil.copytree(LOOP, "case")
    description = tmp_path / "case" / "case.json"
    description.write_text(description.read_text().replace('"readout"', json.dumps(name)))
    changed = with_one_weight_changed(LOOP, "V")
    status, text = verify(changed, "case", "--json", "r.json", "--junit", "r.xml", "--html", "r.html")
    assert status == 1
    assert "\x1b" not in text

    report = json.loads((tmp_path / "r.json").read_text())
    (case,) = report["cases"]
    assert (report["verdict"], case["first_diverging_node"]["name"]) == ("mismatch", name)
    failed = [row for row in case["rows"] if row["kind"] != "node" and row["verdict"] == "mismatch"]
    assert ElementTree.parse("r.xml").getroot().get("failures") == str(len(failed) + 1)
    page = Tags((tmp_path / "r.html").read_text("utf-8"))
    assert name in page.text
    assert "svg" in page.seen
    assert not page.seen & {"script", "link", "img"}


def test_json_alone_goes_to_standard_output(capsys):
    assert main(["verify", str(LOOP), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "ok"


@pytest.mark.parametrize("arguments", [("--json", "case/model.cntk", "case"), ("case", "--json", "case/case.json")])
def test_a_report_never_replaces_a_model_or_its_data(verify, arguments):
    shutil.copytree(LOOP, "case")
    assert verify(*arguments)[0] == 2
    assert verify("case")[0] == 0


def test_a_fixed_batch_size_need_not_divide_the_reference(verify):
    cntk2onnx.convert(cntk2onnx.negate(cntk2onnx.input_variable(2, name="x"), name="y"), "fixed.onnx", batch_size=2)
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.savez("right.npz", x=x, y=-x)
    np.savez("wrong.npz", x=x, y=-x * [[1], [1], [2]])
    assert [verify("fixed.onnx", reference)[0] for reference in ("right.npz", "wrong.npz")] == [0, 1]


@pytest.mark.parametrize(
    "fields",
    [
        '"feeds": Infinity',
        '"feeds": NaN',
        '"feeds": 1.5',
        '"feeds": null',
        f'"feeds": {10**400}',
        '"rtol": Infinity',
        '"atol": NaN',
        '"atol": -1',
        '"model": "a\\u0000"',
        '"model": 3',
        '"outputs": [3]',
    ],
    ids=lambda fields: fields[:20],
)
def test_a_case_with_a_senseless_field_is_damaged(verify, tmp_path, fields):
    description = shutil.copytree(LOOP, tmp_path / "case") / "case.json"
    description.write_text(f"{description.read_text().rstrip()[:-1]}, {fields}}}")
    status, text = verify("case")
    assert status == 2
    assert "case.json is damaged" in text


def test_rows_of_one_name_can_be_told_apart(verify):
    labels = [line.split("  ")[2] for line in verify(EXAMPLE)[1].splitlines() if line.startswith("  gradient")]
    assert len(set(labels)) == len(labels)
    assert sum(label.startswith("W (Parameter") for label in labels) == 2


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"target": "portable"}, {"opset": 9, "batch_size": 2}], ids=str)
def test_a_file_that_takes_other_batches_than_the_recorded_ones(verify, options):
    cntk2onnx.convert(MODEL, "right.onnx", **options)
    cntk2onnx.convert(with_one_weight_changed(EXAMPLE, "E"), "wrong.onnx", **options)
    assert [verify(path, EXAMPLE)[0] for path in ("right.onnx", "wrong.onnx")] == [0, 1]


def test_our_own_bug_is_not_blamed_on_the_case(verify, monkeypatch):
    monkeypatch.setattr("cntk2onnx.export.pipeline.export", lambda *_: np.zeros(2).reshape(3))
    status, text = verify(EXAMPLE)
    assert status == 70
    assert "a bug in cntk2onnx" in text


def test_a_portable_conversion_is_compared_without_gradients(verify):
    status, text = verify(EXAMPLE, "--target", "portable")
    assert status == 0
    assert "No inner node diverges" in text and "the target is for inference" in text
    assert verify(with_one_weight_changed(EXAMPLE, "E"), EXAMPLE, "--target", "portable")[0] == 1
