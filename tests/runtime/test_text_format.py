import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cntk2onnx_runtime import DataError
from cntk2onnx_runtime.data import match_streams, open_data, text
from cntk2onnx_runtime.data.numbers import WIDEST, MalformedNumber, parse_reals
from cntk2onnx_runtime.data.text_block import TextBlock
from cntk2onnx_runtime.values import to_array
from tests.runtime.models import entry

ENTRIES = [entry("x", "packed", (2,)), entry("w", "packed", (3,), axis="other")]
CLEAN = "7 |x 1 2 |w 0:1\n7 |x -3.5 4e1\n9 |x 5 6 |w 1:0.5 2:-1\n9 |w\n"
SEQUENCES = [(7, [[1, 2], [-3.5, 40]], [[1, 0, 0]]), (9, [[5, 6]], [[0, 0.5, -1], [0, 0, 0]])]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "データ.ctf"

    def read(content, entries=ENTRIES, batch_size=3, block_size=text.BLOCK_SIZE, aliases=None):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with mock.patch.object(text, "BLOCK_SIZE", block_size), open_data(path) as data:
            batches = list(data.read(entries, match_streams(data, entries, aliases), batch_size))
        assert all(len(batch) == batch_size for batch in batches[:-1])
        return [
            (key, *(to_array(value[row]).tolist() for value in batch.values.values()))
            for batch in batches
            for row, key in enumerate(batch.ids.tolist())
        ]

    return read


@pytest.mark.parametrize("block_size", [1, 20, 1000])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" |", "|"),
        "\n \n" + CLEAN.replace("\n", "  \n\n  "),
        "|# a title\n" + CLEAN.replace("|x", "|# a: |# b |x").replace("\n", " |#слово\n|# 1 2\n"),
        CLEAN.replace("\n", " |# café\n").encode("latin-1"),
        CLEAN.replace("|x 1 2 |w 0:1", "|w 0:1 |xx any thing |x 1 2"),
        CLEAN.replace("7 |x -", "|x -").replace("9 |w\n", "009 |w\n"),
        CLEAN.replace("1 2 ", "+1. 0.2E+01 "),
    ],
)
def test_files_as_people_save_them(read, content, block_size):
    assert read(content, block_size=block_size) == SEQUENCES


@pytest.mark.parametrize("block_size", [1, 1000])
def test_a_stream_that_is_not_read_may_outlast_one_that_is(read, block_size):
    content = "1 |words 1 2 |word 0:1\n1 |word 1:1\n1 |# note\n2 |words 3 4 |word 0:1\n2 |words 5 6\n"
    words = [entry("words", "packed", (2,))]
    assert read(content, words, block_size=block_size) == [(1, [[1, 2]]), (2, [[3, 4], [5, 6]])]
    for cut_off in ("2 |wor", "3 |wrods 1 2 |word 0:1\n3 |words 1 2 |word 0:1"):
        with pytest.raises(DataError, match="line 6: the line has no stream 'words'"):
            read(content + cut_off, words, block_size=block_size)


def test_without_an_id_on_the_first_line_every_line_is_a_sequence(read):
    assert read("|x 1 2\n\n5 |x 3 4\n5 |x 5 6\n", ENTRIES[:1]) == [(0, [[1, 2]]), (1, [[3, 4]]), (2, [[5, 6]])]


def test_ids_are_exact_and_may_return(read):
    ids = [2**63, 2**63 + 1, 2**63, 2**64 - 1, 9, 10**19]
    assert [key for key, _ in read("".join(f"{key} |x 1 2\n" for key in ids), ENTRIES[:1])] == ids


def test_short_samples_can_be_filled_up():
    block = TextBlock(b"|x 1\n|x\n|x 2 3\n", "data", 1)
    assert block.dense(block.fields_of("x", 3), "x", 2, "float32", pad=True).tolist() == [[1, 0], [0, 0], [2, 3]]
    with pytest.raises(DataError, match="line 3: stream 'x' has 2 values"):
        block.dense(block.fields_of("x", 3), "x", 1, "float32", pad=True)


@pytest.mark.parametrize("name", ["Sl", "1S", "s1"])
def test_one_slip_in_a_short_name_loses_no_frame_of_a_second_axis(read, name):
    entries = [replace(entry(stream, "sequence", (1,)), axis=stream) for stream in ("S0", "S1")]
    with pytest.raises(DataError, match=f"line 2: the line has no stream 'S1', but '{name}'"):
        read(f"0 |S0 1 |S1 2\n0 |S0 3 |{name} 4\n", entries)


def test_aliases_and_shapes(read):
    entries = [entry("image", "batch", (2, 2)), entry("free", "batch", (None, 2))]
    expected = [(0, [[1, 2], [3, 4]], [[1, 2], [3, 4]])]
    assert read("|图 1 2 3 4\n", entries, aliases={"image": "图", "free_id": "图"}) == expected


@pytest.mark.parametrize("block_size", [1, 1000])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("11 |x 1 |w 0:1", "stream 'x' has 1 values, but a sample has 2"),
        ("11 |x 1 2 3 |w 0:1", "stream 'x' has 3 values"),
        ("11 |x 1,5 2 |w 0:1", "expected a number in stream 'x', found '1,5'"),
        ("11 |x 0:1 1:1 |w 0:1", "expected a number in stream 'x', found '0:1'"),
        ("11 |x 1 2 |w 3:1", "index 3 in stream 'w' is outside 0 to 2"),
        ("11 |x 1 2 |w -1:1", "expected index:value .* found '-1'"),
        ("11 |x 1 2 |w 1 0 0", "expected index:value .* found '1'"),
        ("11 |x 1 2 |w 1:", "expected index:value .* found '1:'"),
        ("11 |x 1 2", "the sequence that starts here has no stream 'w'"),
        ("11 |x 1 2 |x 1 2 |w", "stream 'x' appears twice"),
        ("9 |X 1 2", "the line has no stream 'x' or 'w', but 'X'"),
        ("9 |y 1 2", "the line has no stream 'x' or 'w', but 'y'"),
        ("9 |x1 2 |w 0:1", "the line has no stream 'x', but 'x1'"),
        ("9 |w 0:1 |x\xa01 2", "the line has no stream 'x', but"),
        ("9 |w 0:1 |label 1 x 1 2", "the name of the stream 'x' has no"),
        ("9", "the line ends after its sequence id"),
        ("11 | x 1 2", "a stream's name must follow"),
        ("11 1 2", r"expected '\|name' after the sequence id, found '1'"),
        (f"{2**64} |x 1 2 |w", "expected a sequence id"),
        ("a,b", "expected a sequence id .* found 'a,b'"),
        ("11 |x 1 2\0", "this is not .* saved as UTF-8"),
    ],
)
def test_errors_give_the_file_and_line(read, line, message, block_size):
    with pytest.raises(DataError, match=f"データ.ctf, line 6: {message}"):
        read(f"{CLEAN}\n{line}\n", block_size=block_size)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "holds no data"),
        ("\n|# only this\n", {}, "holds no data"),
        (CLEAN.encode("utf-16"), {}, "saved as UTF-8"),
        (CLEAN.replace("|w", "|S1"), {}, "nothing for the input 'w'; it has 'x', 'S1'.*--stream STREAM=w"),
        (CLEAN, {"aliases": {"x": "S0"}}, "no stream 'S0'"),
        (CLEAN, {"aliases": {"y": "x"}}, "no input 'y'"),
        (CLEAN, {"entries": [entry("x", "batch", (2,))]}, "line 2: 'x' has no sequence axis"),
        (CLEAN, {"entries": [entry("x", "static", (2,))]}, "no batch axis"),
    ],
)
def test_files_that_do_not_fit(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


@pytest.mark.parametrize("content", ["1 |x 1 2\n" * 100, "|x" + " 1" * 500])
def test_a_sequence_has_a_limit(read, content):
    with mock.patch.object(text, "MAX_SEQUENCE_SIZE", 100), pytest.raises(DataError, match=r"line 1: .* limit of 100"):
        read(content, ENTRIES[:1], block_size=10)


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", 4096)
    peaks = []
    for copies in (200, 2000):
        (tmp_path / "data").write_text(CLEAN * copies)
        tracemalloc.start()
        with open_data(tmp_path / "data") as data:
            assert sum(map(len, data.read(ENTRIES, {"x": "x", "w": "w"}, 64))) == 2 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


FRAMES = st.lists(st.lists(st.floats(width=32, allow_nan=False), min_size=2, max_size=2), min_size=1, max_size=4)


@given(st.lists(FRAMES, min_size=1, max_size=6), st.booleans(), st.integers(1, 4), st.integers(1, 200))
def test_any_sequences_read_back(read, sequences, sparse, batch_size, block_size):
    def sample(frame):
        return " ".join(f"{i}:{x:.9g}" for i, x in enumerate(frame) if x) if sparse else " ".join(map(repr, frame))

    content = "".join(f"{key} |x {sample(frame)}\n" for key, frames in enumerate(sequences) for frame in frames)
    assert read(content, ENTRIES[:1], batch_size, block_size) == list(enumerate(sequences))


@given(st.lists(st.tuples(st.integers(0, len(CLEAN) - 1), st.sampled_from(b"|#: \n\r-.e9x\0\xff")), max_size=3))
def test_damage_gives_one_outcome_whatever_the_block_size(read, changes):
    content = bytearray(CLEAN.encode())
    for position, character in changes:
        content[position] = character

    def outcome(block_size):
        try:
            return read(bytes(content), block_size=block_size)
        except DataError:
            return "refused"

    assert outcome(1) == outcome(1000)


def parse(words):
    sizes = np.array([len(word) for word in words])
    ends = (sizes + 1).cumsum() - 1
    return parse_reals(np.frombuffer((" ".join(words) + " " * WIDEST).encode(), np.uint8), ends - sizes, ends)


@given(st.lists(st.from_regex(r"[+-]?[0-9]{1,24}(\.[0-9]{0,24})?([eE][+-]?[0-9]{1,3})?", fullmatch=True), min_size=1))
def test_numbers_are_pythons(words):
    np.testing.assert_allclose(parse(words), [float(word) for word in words], rtol=1e-15)


@given(st.text("0123.eE+-_", min_size=1, max_size=6))
def test_only_numbers_are_numbers(word):
    try:
        expected = float(word.replace("_", "?"))
    except ValueError:
        with pytest.raises(MalformedNumber):
            parse(["1.5", word])
    else:
        assert parse(["1.5", word])[1] == pytest.approx(expected, rel=1e-15, abs=0)
