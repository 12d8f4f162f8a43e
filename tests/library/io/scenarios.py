"""What the readers are compared on. Run under real CNTK, as `python scenarios.py`, it records `cntk.npz`.

A scenario writes its files into the current folder and yields named arrays. This file must run on Python 3.6.
"""

import base64
import os
import struct
import sys
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy import sparse

import cntk as C
from cntk.io import MinibatchSource, StreamDef, StreamDefs, StreamInformation, transforms

RECORDED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "cntk.npz")
IS_OURS = hasattr(C, "IS_CNTK2ONNX")
SCENARIOS = {}


def scenarios(**variants):
    def register(function):
        for name, options in variants.items():
            SCENARIOS[function.__name__ + "-" + name] = lambda options=options: function(**options)
        return function

    return register


def write(name, content):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def dense(data):
    """A stream's minibatch as a padded array."""
    array = data.asarray()
    if isinstance(array, list):
        array = [each.toarray() if sparse.issparse(each) else each for each in array]
    return array.toarray() if sparse.issparse(array) else np.asarray(array)


def sequences_of(data):
    if not data.is_sparse:
        return data.as_sequences()
    return [each.toarray() for each in data.as_sequences(C.sequence.input_variable(data.shape[-1], is_sparse=True))]


def minibatches(source, sizes, workers=1, rank=0, states=True):
    """Everything that a script can see of these minibatches."""
    seen = {}
    for size in sizes:
        batch = source.next_minibatch(size, num_data_partitions=workers, partition_index=rank)
        seen.setdefault("ended", []).append([not batch])
        for stream, data in batch.items():
            if not stream.m_name.startswith("_ignore_labels"):
                sequences = sequences_of(data)
                facts = [data.num_sequences, data.num_samples, data.end_of_sweep, data.is_sparse, *data.shape]
                seen.setdefault(stream.m_name + ".facts", []).append(facts + [len(each) for each in sequences])
                seen.setdefault(stream.m_name, []).extend(each.ravel() for each in sequences)
            data.data.erase()  # Otherwise CNTK cannot reuse the memory of a value that was unpacked.
        if states:
            seen.setdefault("state", []).append([value for _, value in sorted(source.get_checkpoint_state().items())])
    return {name: np.concatenate(parts).astype(np.float32) for name, parts in seen.items()}


def with_options(deserializer, **options):
    for name, value in options.items():
        deserializer[name] = value if IS_OURS else C.cntk_py.DictionaryValue(value)
    return deserializer


def sentences(count=23, longest=4, seed=0):
    """For each sequence, rows of the dense stream x and one-hot ids of the stream y, which is no longer than x."""
    random = np.random.RandomState(seed)
    lengths = random.randint(1, longest + 1, count)
    return [
        ([[number, step / 4] for step in range(length)], random.randint(0, 5, random.randint(1, length + 1)))
        for number, length in enumerate(lengths)
    ]


def text(name, data, ids=True, chunk=None, sizing=None, streams="xy", newline="\n"):
    lines = []
    for number, (x, y) in enumerate(data):
        for step, row in enumerate(x):
            fields = ["|X {} {}".format(*row), "|# a comment"] + [f"|Y {each}:1" for each in y[step : step + 1]]
            lines.append((f"{3 * number + 1}\t" if ids else "") + " ".join(fields) + newline)
    defs = {
        "x": StreamDef("X", 2, defines_mb_size=sizing == "x"),
        "y": StreamDef("Y", 5, is_sparse=True, defines_mb_size=sizing == "y"),
    }
    deserializer = C.io.CTFDeserializer(write(name, "".join(lines)), {key: defs[key] for key in streams})
    return with_options(deserializer, chunkSizeInBytes=chunk) if chunk else deserializer


IN_SAMPLES = dict(randomization_window_in_chunks=0, randomization_window_in_samples=24)
SIZES = [7] * 12 + [1, 1, 100, 3, 3]


@scenarios(
    in_order=dict(randomize=False),
    shuffled={},
    seeded=dict(randomization_seed=5),
    chunks=dict(chunk=200),
    window_of_1=dict(chunk=200, randomization_window_in_chunks=1),
    window_of_3=dict(chunk=200, randomization_window_in_chunks=3),
    window_of_4=dict(chunk=150, randomization_window_in_chunks=4),
    window_in_samples=dict(IN_SAMPLES, chunk=150),
    chunks_in_order=dict(chunk=150, randomize=False),
    max_samples=dict(max_samples=67),
    max_samples_in_order=dict(max_samples=67, randomize=False),
    one_sweep=dict(max_samples=C.io.FULL_DATA_SWEEP),
    two_sweeps=dict(max_sweeps=2, randomize=False),
    sized_by_labels=dict(sizing="y"),
    windows_line_ends=dict(chunk=200, newline="\r\n"),
)
def text_sequences(chunk=None, sizing=None, newline="\n", **options):
    deserializer = text("a.ctf", sentences(), chunk=chunk, sizing=sizing, newline=newline)
    return minibatches(MinibatchSource(deserializer, **options), SIZES)


@scenarios(in_order=dict(randomize=False), shuffled={}, frame_mode=dict(frame_mode=True, max_sweeps=3))
def text_samples(**options):
    return minibatches(MinibatchSource(text("a.ctf", sentences(21, 1), ids=False), **options), SIZES)


@scenarios(short_samples=dict(content="|X 1\n|X 2 3\n"), lines_without_ids=dict(content="5 |X 1 2\n|X 3 4\n2 |X 5 6"))
def text_oddities(content):
    deserializer = C.io.CTFDeserializer(write("a.ctf", content), StreamDefs(x=StreamDef("X", 2)))
    return minibatches(MinibatchSource(deserializer, randomize=False), [2, 5])


@scenarios(in_order=dict(randomize=False), shuffled={}, window=dict(randomization_window_in_chunks=3))
def workers(**options):
    seen = {}
    for rank in range(3):
        source = MinibatchSource(text("a.ctf", sentences(), chunk=150), max_sweeps=3, **options)
        part = minibatches(source, [14] * 18, 3, rank, states=options.get("randomize", True))
        seen.update((f"{name}@{rank}", value) for name, value in part.items())
    return seen


@scenarios(in_order=dict(randomize=False), window=dict(randomization_window_in_chunks=3))
def restored(**options):
    source = MinibatchSource(text("a.ctf", sentences(), chunk=150), **options)
    source.restore_from_checkpoint({"minibatchSourcePosition": 140})
    return minibatches(source, [7] * 8)


@scenarios(in_order=dict(randomize=False, max_sweeps=2), shuffled={})
def truncated(**options):
    data = [(x, np.arange(len(x)) % 5) for x, _ in sentences(9, 9)]
    source = MinibatchSource(text("a.ctf", data), truncation_length=4, **options)
    # CNTK cannot unpack truncated sequences, so they are seen through a loss that depends on all earlier frames.
    x, y, total = C.sequence.input_variable(2), C.sequence.input_variable(5), C.placeholder(2)
    running = x + C.sequence.past_value(total)
    running.replace_placeholders({total: running.output})
    loss = C.reduce_sum(running * C.parameter(2, init=1)) * (1 + C.reduce_sum(y * np.arange(5, dtype=np.float32)))
    trainer, seen = C.Trainer(loss, (loss, loss), [C.sgd(loss.parameters, C.learning_parameter_schedule(0.0))]), []
    for _ in range(11):
        batch = source.next_minibatch(13, {x: source.streams.x, y: source.streams.y})
        if batch:
            trainer.train_minibatch(batch)
            summed = round(4 * trainer.previous_minibatch_loss_average * batch[x].num_samples)
            seen += [summed, batch[x].num_sequences, batch[x].num_samples, batch[x].end_of_sweep]
    return {"all": np.array(seen, np.float32)}


@scenarios(in_order=dict(randomize=False, missing=()), shuffled={}, sized_by_labels=dict(sizing="y"))
def joined(sizing=None, missing=(1, 22, 67), **options):
    keys = [key for key in range(70, 0, -1) if key not in missing]
    write("b.ctf", "".join(f"{key} |Y {key % 5}:1\n" * (1 + key % 3) for key in keys))
    labels = StreamDefs(y=StreamDef("Y", 5, is_sparse=True, defines_mb_size=sizing == "y"))
    deserializers = [text("a.ctf", sentences(), chunk=200, streams="x"), C.io.CTFDeserializer("b.ctf", labels)]
    return minibatches(MinibatchSource(deserializers, **options), SIZES)


def binary_file(data, per_chunk, number="f"):
    magic = struct.pack("<Q", 0x636E746B5F62696E)
    content, table = magic + struct.pack("<I", 1), b""
    chunks = [data[first : first + per_chunk] for first in range(0, len(data), per_chunk)]
    for chunk in chunks:
        table += struct.pack("<qII", len(content), len(chunk), sum(len(x) for x, _ in chunk))
        content += b"".join(struct.pack("<I", len(x)) for x, _ in chunk)
        content += b"".join(struct.pack(f"<I{2 * len(x)}{number}", len(x), *np.ravel(x)) for x, _ in chunk)
        for _, y in chunk:
            content += struct.pack(f"<II{len(y)}{number}{2 * len(y)}i", len(y), len(y), *y + 0.5, *y, *[1] * len(y))
    streams = struct.pack("<BI1sBI", 0, 1, b"X", number == "d", 2) + struct.pack(
        "<BI1sBI", 1, 1, b"Y", number == "d", 5
    )
    return content + magic + struct.pack("<II", len(chunks), 2) + streams + table + struct.pack("<q", len(content))


@scenarios(in_order=dict(randomize=False), window=dict(randomization_window_in_chunks=2), samples=dict(longest=1))
def binary(longest=4, **options):
    write("a.cbf", binary_file(sentences(longest=longest), 5))
    return minibatches(
        MinibatchSource(C.io.CBFDeserializer("a.cbf", StreamDefs(x=StreamDef("X", 2))), **options), SIZES
    )


def bitmap(pixels):
    """A BMP file, one of the two formats that CNTK's wheel can read."""
    height, width, _ = pixels.shape
    rows = b"".join(row.tobytes() + bytes(-3 * width % 4) for row in pixels[::-1].astype(np.uint8))
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(rows), 54, 40, width, height, 1, 24) + rows


def pictures(count=5):
    random = np.random.RandomState(1)
    return [bitmap(random.randint(0, 256, (*random.randint(7, 14, 2), 3))) for _ in range(count)]


def image_streams(steps, classes=4):
    return StreamDefs(pixels=StreamDef("image", transforms=steps), label=StreamDef("label", classes))


def image_map(images):
    os.mkdir("images")
    for number, image in enumerate(images):
        write(f"images/{number}.bmp", image)
    return write("images/map.txt", "".join(f".../{n}.bmp\t{n % 4}\n" for n in range(len(images))))


def mean_file():
    values = " ".join(str(n % 50 + 0.25) for n in range(5 * 4 * 3))
    return write(
        "mean.xml",
        '<?xml version="1.0" ?>\n<opencv_storage>\n<Channel>3</Channel>\n<Row>4</Row>\n<Col>5</Col>\n'
        '<MeanImg type_id="opencv-matrix"><rows>1</rows><cols>60</cols><dt>f</dt>\n'
        f"<data>{values}</data></MeanImg>\n</opencv_storage>\n",
    )


def nearest(width=5, height=4, **options):
    return transforms.scale(width, height, 3, "nearest", **options)


def jittered(kind, **ratios):
    return [transforms.crop(kind, jitter_type="uniratio", **ratios), nearest()]


TRANSFORMS = dict(
    nearest=lambda: [nearest()],
    linear=lambda: [transforms.scale(5, 4, 3)],
    cubic=lambda: [transforms.scale(5, 4, 3, "cubic")],
    lanczos=lambda: [transforms.scale(5, 4, 3, "lanczos")],
    scale_and_crop=lambda: [nearest(4, 4, scale_mode="crop")],
    pad_with_edge=lambda: [nearest(6, 6, scale_mode="pad")],
    pad_with_value=lambda: [nearest(6, 6, scale_mode="pad", pad_value=114)],
    center_size=lambda: [transforms.crop(crop_size=(5, 3))],
    center_side=lambda: [transforms.crop(side_ratio=0.7), nearest()],
    multiview=lambda: [transforms.crop("multiview10", crop_size=4)],
    random_side=lambda: jittered("randomside", side_ratio=(0.5, 0.9)),
    random_area=lambda: jittered("randomarea", area_ratio=(0.3, 1.0), aspect_ratio=(0.6, 1.0)),
    mean=lambda: [nearest(), transforms.mean(mean_file())],
    color=lambda: [nearest(), transforms.color(0.3, 0.4, 0.5)],
    saturation=lambda: [nearest(), transforms.color(saturation_radius=0.5)],
)


@scenarios(**{name: dict(steps=steps) for name, steps in TRANSFORMS.items()})
def transformed(steps):
    deserializer = C.io.ImageDeserializer(image_map(pictures()), image_streams(steps()))
    return minibatches(MinibatchSource(deserializer, randomize=False), [3, 3, 2])


@scenarios(shuffled={})
def many_images():
    deserializer = C.io.ImageDeserializer(image_map(pictures(150)), image_streams([nearest(1, 1)]))
    return minibatches(MinibatchSource(deserializer), [64] * 4)


@scenarios(grey={})
def image_options():
    deserializer = C.io.ImageDeserializer(image_map(pictures()), image_streams([transforms.crop(crop_size=4)]))
    return minibatches(MinibatchSource(with_options(deserializer, grayscale=True)), [4])


@scenarios(with_text={})
def archived():
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number, image in enumerate(pictures()):
            archive.writestr(f"in/{number}.bmp", image)
    write("map.txt", "".join(f"{3 * n + 1}\ta.zip@/in/{n}.bmp\t0\r\n" for n in range(5)))
    images = C.io.ImageDeserializer("map.txt", StreamDefs(pixels=StreamDef("image", transforms=[nearest()])))
    return minibatches(MinibatchSource([images, text("a.ctf", sentences(4))]), [5] * 4)


@scenarios(with_ids=dict(ids=True), in_order=dict(randomize=False), one_damaged=dict(damaged=2, max_errors=5))
def encoded(ids=False, damaged=None, **options):
    images = [base64.b64encode(b"no image" if n == damaged else each).decode() for n, each in enumerate(pictures())]
    write("a.txt", "".join(f"{7 * n}\t" * ids + f"{n % 4}\t{image}\n" for n, image in enumerate(images)))
    deserializer = C.io.Base64ImageDeserializer("a.txt", image_streams([nearest()]))
    return minibatches(MinibatchSource(deserializer, **options), [3] * 4)


class Chunks(C.io.UserDeserializer):
    def __init__(self, longest=3):
        super().__init__()
        self.longest = longest

    def stream_infos(self):
        return [
            StreamInformation("x", 0, "dense", np.float32, (2,)),
            StreamInformation("y", 1, "sparse", np.float32, (5,)),
        ]

    def num_chunks(self):
        return 5

    def get_chunk(self, chunk_id):
        data = sentences(4 + chunk_id % 2, self.longest, chunk_id)
        x = [np.array(x, np.float32) + 10 * chunk_id for x, _ in data]
        y = [sparse.csr_matrix(np.eye(5, dtype=np.float32)[y]) for _, y in data]
        return dict(x=x, y=y) if self.longest > 1 else dict(x=np.concatenate(x), y=sparse.vstack(y).tocsr())


USER_STATE = dict(baseSweepCount=1, baseSampleCount=50, baseCurrentSequencePositionInWindow=3)


@scenarios(
    in_order=dict(randomize=False, max_sweeps=3),
    samples=dict(longest=1, randomize=False, max_sweeps=4),
    shuffled=dict(max_samples=100),
    window=dict(randomization_window_in_chunks=2, randomization_seed=3),
    window_in_samples=IN_SAMPLES,
    restored=dict(randomization_window_in_chunks=2, state=dict(USER_STATE, chunkPosition=3, sweepIndex=1)),
    restored_in_order=dict(randomize=False, state=dict(USER_STATE, currentChunkPosition=2, currentSequencePosition=0)),
)
def user_chunks(longest=3, state=None, **options):
    source = MinibatchSource([Chunks(longest)], **options)
    if state:
        source.next_minibatch(11)  # CNTK crashes if this source is restored before its first minibatch.
        source.restore_from_checkpoint(state)
    return minibatches(source, [11] * 12, states=False)


@scenarios(samples={}, limited=dict(max_samples=17), sequences=dict(longest=4))
def in_memory(longest=1, **options):
    x = [np.array(x, np.float32) for x, _ in sentences(10, longest)]
    y = sparse.csr_matrix(np.eye(5, dtype=np.float32)[np.arange(10) % 5])
    if longest > 1:
        x = x, C.layers.typing.Sequence[C.layers.typing.Tensor[2]]
    source = C.io.MinibatchSourceFromData(dict(x=x if longest > 1 else np.concatenate(x), y=y), **options)
    seen = []
    for _ in range(9):
        batch = source.next_minibatch(4)
        for data in [batch[source.streams[name]] for name in "xy" if batch]:
            seen += [[data.num_sequences, data.num_samples, data.end_of_sweep, *data.shape], dense(data).ravel()]
    return {"all": np.concatenate(seen).astype(np.float32)}


def run_in(folder, scenario):
    os.chdir(folder)
    return SCENARIOS[scenario]()


if __name__ == "__main__":
    if IS_OURS:
        sys.exit("this records what Microsoft's CNTK does, so it needs that package")
    recorded = {}
    for scenario in SCENARIOS:
        # A process for each, because CNTK's threads go on calling a user's deserializer after its source is gone.
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as process:
            seen = process.submit(run_in, folder, scenario).result()
        recorded.update((f"{scenario}/{name}", value) for name, value in seen.items())
    names = sorted(recorded)
    values = [recorded[name] for name in names]
    np.savez_compressed(
        RECORDED, names=names, ends=np.cumsum([len(each) for each in values]), values=np.concatenate(values)
    )
