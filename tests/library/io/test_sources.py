"""What holds for every way of reading, what is refused, and how much stays in memory."""

import base64
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cntk as C
from cntk.io import CTFDeserializer, MinibatchSource, StreamDef, StreamDefs, shuffle, threads, timeline, transforms
from cntk.io import text as text_reader
from tests.library.io.scenarios import (
    Chunks,
    binary_file,
    bitmap,
    image_map,
    image_streams,
    minibatches,
    nearest,
    pictures,
    sentences,
    text,
    with_options,
    write,
)

quick = settings(max_examples=20, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
ORDERS = st.sampled_from(
    [
        dict(randomize=False),
        {},
        dict(randomization_window_in_chunks=2),
        dict(randomization_window_in_chunks=0, randomization_window_in_samples=15),
    ]
)


@pytest.fixture(autouse=True)
def in_small_pieces(tmp_path, monkeypatch):
    """Makes small files span many blocks, pages and runs, as large ones do."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_reader, "BLOCK_SIZE", 100)
    monkeypatch.setattr(timeline, "_MOST_IN_A_PAGE", 4)
    monkeypatch.setattr(shuffle, "_FEWEST_IN_A_RUN", 3)


def deserializer_of(kind):
    return Chunks() if kind == "user" else text("a.ctf", sentences(), chunk=150)


def read_all(source, size, workers=1, rank=0):
    sequences = []
    while batch := source.next_minibatch(size, None, None, workers, rank):
        data = batch[source["x"]]
        assert data.num_sequences == 1 or data.num_samples <= -(-size // workers)
        sequences += [each.tolist() for each in data.as_sequences()]
    return sequences


@quick
@given(st.sampled_from(["text", "user"]), ORDERS, st.integers(1, 30), st.integers(1, 7))
def test_workers_share_out_every_sequence_once_a_sweep(kind, order, size, workers):
    whole = read_all(MinibatchSource(deserializer_of(kind), max_sweeps=1, randomize=False), 1000)
    sources = [MinibatchSource(deserializer_of(kind), max_sweeps=2, **order) for _ in range(workers)]
    shares = [each for rank, source in enumerate(sources) for each in read_all(source, size, workers, rank)]
    assert sorted(shares) == sorted(whole * 2)


@quick
@given(st.sampled_from(["text", "user"]), ORDERS, st.integers(1, 30), st.integers(0, 12))
def test_a_new_source_goes_on_from_a_checkpoint(kind, order, size, done):
    first, second = (MinibatchSource(deserializer_of(kind), max_sweeps=3, **order) for _ in range(2))
    for _ in range(done):
        first.next_minibatch(size)
    second.current_position = first.current_position
    assert read_all(second, size) == read_all(first, size)


@quick
@given(ORDERS)
def test_the_sizes_of_blocks_and_pages_change_nothing(order):
    seen = minibatches(MinibatchSource(deserializer_of("text"), **order), [9] * 15)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_reader, "BLOCK_SIZE", 1 << 19)
        patch.setattr(timeline, "_MOST_IN_A_PAGE", 1 << 18)
        patch.setattr(shuffle, "_FEWEST_IN_A_RUN", 4096)
        np.testing.assert_equal(minibatches(MinibatchSource(deserializer_of("text"), **order), [9] * 15), seen)


def test_the_twister_is_that_of_the_standard():
    """C++ requires this as the 10,000th number from the default seed."""
    draws = shuffle._draws(5489)
    assert [next(draws) for _ in range(10_000)][-1] == 9981545732273789042


@pytest.mark.parametrize("order", [dict(randomize=False), dict(randomization_window_in_chunks=2)], ids=str)
def test_memory_does_not_grow_with_the_file(order, monkeypatch):
    monkeypatch.setattr(text_reader, "BLOCK_SIZE", 1 << 13)
    monkeypatch.setattr(timeline, "_MOST_IN_A_PAGE", 16)
    monkeypatch.setattr(threads, "THREADS", 1)
    lines, width = 1500, 500
    write("a.ctf", ("|x" + " 1" * width + "\n") * lines)
    deserializer = with_options(CTFDeserializer("a.ctf", {"x": StreamDef("x", width)}), chunkSizeInBytes=1 << 14)
    tracemalloc.start()
    try:
        source = MinibatchSource(deserializer, max_sweeps=1, **order)
        assert sum(batch[source["x"]].num_samples for batch in iter(lambda: source.next_minibatch(20), {})) == lines
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < lines * width * np.float32().nbytes / 2


def x_of(content, **options):
    deserializer = CTFDeserializer(write("a.ctf", content), StreamDefs(x=StreamDef("x", 2, **options)))
    source = MinibatchSource(deserializer, randomize=False, max_sweeps=1)
    return read_all(source, 10)


def test_a_file_as_people_save_it_reads_like_a_clean_one():
    messy = "\ufeff|# made by hand\r\n\r\n7 |x 1 2\r\n\r\n007\t|# é |x 3 4 |other 1\r\n18446744073709551615 |x 5 6"
    assert x_of(messy) == [[[1, 2], [3, 4]], [[5, 6]]]


def test_a_sequence_without_the_sizing_stream_is_passed_over():
    assert x_of("1 |y 1\n2 |x 1 2\n3 |y 1\n4 |x 3 4\n5 |y 1\n", defines_mb_size=True) == [[[1, 2]], [[3, 4]]]


def test_a_short_dense_sample_is_reported():
    with pytest.warns(UserWarning, match="a.ctf, line 2: .* fewer than 2"):
        x_of("|x 1 2\n|x 3\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("|# nothing\n\n", "holds no data"),
        ("|x 1 2\n" * 40 + "|x 1 2 3\n", "line 41: stream 'x' has 3 values"),
        ("|x 1 two\n", "found 'two'"),
        ("1 |x 1 2\n1 |X 1 2\n", "line 2: the line has none of the streams 'x'"),
        ("1 |x 1 2\n2 |y 1\n", "line 2: .* has no stream 'x'"),
        ("|x 1 2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_malformed_text_is_refused(content, message):
    with pytest.raises(ValueError, match=message):
        x_of(content)


def test_an_error_is_not_mistaken_for_the_end_of_the_data():
    class Flaky(Chunks):
        failures = 2

        def get_chunk(self, chunk_id):
            if chunk_id == 1 and self.failures:
                self.failures -= 1
                raise OSError("the disk is busy")
            return super().get_chunk(chunk_id)

    source, steady = (MinibatchSource(each, randomize=False, max_sweeps=1) for each in (Flaky(), Chunks()))
    for _ in range(2):
        with pytest.raises(OSError, match="busy"):
            source.next_minibatch(1000)
    assert read_all(source, 1000) == read_all(steady, 1000)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda d: MinibatchSource(d, max_samples=5, max_sweeps=1), "not both"),
        (lambda d: MinibatchSource(d, randomization_window_in_samples=5), "in_chunks=0"),
        (lambda d: MinibatchSource([d, d]), "different names"),
        (lambda d: MinibatchSource([d, Chunks()]), "a single UserDeserializer"),
        (lambda d: MinibatchSource(d, frame_mode=True).next_minibatch(99), "frame_mode is on"),
        (lambda d: MinibatchSource(d, truncation_length=3).next_minibatch(99), "equal length"),
        (lambda d: MinibatchSource(d).next_minibatch(0), "0 samples"),
        (lambda d: MinibatchSource(d).restore_from_checkpoint({"cursor": 1}), "minibatchSourcePosition"),
        (lambda d: MinibatchSource(d)["z"], "0 streams match 'z'"),
        (lambda d: with_options(d, multiViewCrop=True), "no option"),
        (lambda d: C.io.HTKFeatureDeserializer({}), "UserDeserializer"),
        (lambda d: transforms.scale(4, 4, 3, "area"), "one of nearest"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(act, message):
    with pytest.raises(ValueError, match=message):
        act(deserializer_of("text"))


def test_a_crop_with_two_ratios_is_refused_by_the_source_as_in_cntk():
    steps = [transforms.crop(side_ratio=0.5, area_ratio=0.5)]
    deserializer = C.io.ImageDeserializer(image_map(pictures()), image_streams(steps))
    with pytest.raises(ValueError, match="not both"):
        MinibatchSource(deserializer)


def test_a_binary_file_of_doubles_reads_like_one_of_floats():
    files = [write(number, binary_file(sentences(), 5, number)) for number in "fd"]
    np.testing.assert_equal(*(minibatches(MinibatchSource(C.io.CBFDeserializer(file)), [99]) for file in files))


@settings(quick, max_examples=80)
@given(st.data())
def test_a_damaged_binary_file_gives_an_error_or_data(data):
    content = bytearray(binary_file(sentences(4), 2))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.sampled_from([0, 1, 127, 255]))
    try:
        batch = MinibatchSource(C.io.CBFDeserializer(write("a.cbf", bytes(content)))).next_minibatch(10)
    except ValueError as error:
        assert "a.cbf" in str(error)
    else:
        assert all(each.num_sequences for each in batch.values())


def pixels_of(deserializer, size=8, **options):
    source = MinibatchSource(deserializer, randomize=False, max_sweeps=1, **options)
    return source.next_minibatch(size)[source["pixels"]].asarray()[:, 0]


def test_large_png_images_are_read_on_threads_as_blue_green_red_planes():
    images = np.random.default_rng(0).integers(0, 256, (5, 100, 120, 3), np.uint8)
    files = [cv2.imencode(".png", image)[1].tobytes() for image in images]
    seen = pixels_of(C.io.ImageDeserializer(image_map(files), image_streams([])))
    np.testing.assert_array_equal(seen, images.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("mode", ["crop", "pad"])
def test_scaling_in_proportion_gives_any_shape(mode):
    steps = [nearest(9, 3, scale_mode=mode)]
    assert pixels_of(C.io.ImageDeserializer(image_map(pictures()), image_streams(steps))).shape == (5, 3, 3, 9)


def test_one_channel_is_grey():
    with pytest.warns(UserWarning, match="grey"):
        steps = [transforms.scale(2, 2, 1)]
    red = bitmap(np.full((2, 2, 3), [0, 0, 200]))
    seen = pixels_of(C.io.ImageDeserializer(image_map([red]), image_streams(steps)))
    np.testing.assert_array_equal(seen, np.full((1, 1, 2, 2), round(0.299 * 200)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (".../none.bmp\t0", "line 6: cannot read .*none.bmp"),
        (".../map.txt\t0", "line 6: .* is not an image"),
        (".../map.txt@/0.bmp\t0", "line 6: cannot read .* not a zip"),
        (".../0.bmp\t4", "line 6: a label is a whole number below 4"),
        (".../0.bmp 1", "line 6: expected 2 or 3 columns"),
    ],
)
def test_a_bad_line_of_a_map_file_is_named(line, message):
    path = Path(image_map(pictures()))
    path.write_text(path.read_text() + line)
    with pytest.raises(ValueError, match=message):
        pixels_of(C.io.ImageDeserializer(path, image_streams([nearest()])))


def test_images_of_different_sizes_and_a_bad_mean_are_refused():
    path = image_map(pictures())
    with pytest.raises(ValueError, match="scale them"):
        pixels_of(C.io.ImageDeserializer(path, image_streams([])))
    with pytest.raises(ValueError, match="MeanImg"):
        pixels_of(C.io.ImageDeserializer(path, image_streams([nearest(), transforms.mean(path)])))


def test_only_max_errors_images_are_left_out():
    write("a.txt", b"0\tbroken\n0\t\xff\xff\n1\t" + base64.b64encode(pictures()[0]))
    deserializer = C.io.Base64ImageDeserializer("a.txt", image_streams([nearest()]))
    with pytest.warns(UserWarning, match="left out"):
        assert len(pixels_of(deserializer, 1, max_errors=2)) == 1
    with pytest.raises(ValueError, match="line 2: the image cannot be decoded"):
        pixels_of(deserializer, max_errors=1)


def test_data_in_memory_is_shared_out_and_a_long_sequence_still_comes():
    data = [np.full((length, 1), length, np.float32) for length in (1, 1, 1, 9, 1)]
    seen = []
    for rank in range(2):
        source = C.io.MinibatchSourceFromData({"x": C.Value(data)}, max_samples=C.io.FULL_DATA_SWEEP)
        seen.append([batch[source["x"]].num_samples for batch in iter(lambda: source.next_minibatch(3, 2, rank), {})])  # noqa: B023
    assert seen == [[2, 9, 1], [1, 0, 0]]


def test_sequences_are_written_as_text_format():
    streams = {"y": [{3: 1, 0: 0.5}], "x": np.array([[1, 2], [3, 4.5]], np.float32)}
    assert C.io.sequence_to_cntk_text_format(7, streams) == "7\t|x 1.0 2.0 |y 0:0.5 3:1\n7\t|x 3.0 4.5"
