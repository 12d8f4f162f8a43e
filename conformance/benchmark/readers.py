"""Times MinibatchSource alone, under whichever `cntk` the interpreter has. It must run on Python 3.6.

Usage: python readers.py FOLDER [WORKLOAD ...]

The data is made up, and written into FOLDER by the first run. The time is that of making the source and reading three
sweeps. The checksum is of the first minibatch of a second source, and should be the same under both packages.
"""

import os
import struct
import sys
import time

import numpy as np

import cntk as C
from cntk.io import StreamDef, transforms

SWEEPS = 3


def text_file(path, lines):
    if not os.path.exists(path):
        with open(path, "w") as file:
            file.writelines(lines)
    return path


def digits(folder, random):
    """Like MNIST."""

    def lines():
        for _ in range(60000):
            pixels = random.randint(0, 256, 784) * (random.rand(784) < 0.2)
            label = np.eye(10, dtype=int)[random.randint(10)]
            yield f"|y {' '.join(map(str, label))} |x {' '.join(map(str, pixels.tolist()))}\n"

    streams = {"x": StreamDef("x", 784), "y": StreamDef("y", 10)}
    return C.io.CTFDeserializer(text_file(f"{folder}/digits.ctf", lines()), streams), 64


def sentences(folder, random):
    """Like a corpus of tagged words."""
    lines = (
        f"{number}\t|x {word}:1 |# word\t|y {word % 129}:1 |# tag\n"
        for number in range(100000)
        for word in random.randint(0, 943, random.randint(3, 25)).tolist()
    )
    streams = {"x": StreamDef("x", 943, is_sparse=True), "y": StreamDef("y", 129, is_sparse=True)}
    return C.io.CTFDeserializer(text_file(f"{folder}/sentences.ctf", lines), streams), 256


def images(folder, random, count, side, scaled):
    """BMP files, since CNTK's wheel reads neither JPEG nor PNG."""

    def lines():
        head = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 3 * side * side, 54, 40, side, side, 1, 24)
        for number in range(count):
            with open(f"{folder}/{side}-{number}.bmp", "wb") as file:
                file.write(head + random.bytes(3 * side * side))
            yield f".../{side}-{number}.bmp\t{number % 10}\n"

    steps = [transforms.crop("randomside", side_ratio=0.8, jitter_type="uniratio"), transforms.scale(scaled, scaled, 3)]
    streams = {"x": StreamDef("image", transforms=steps), "y": StreamDef("label", 10)}
    return C.io.ImageDeserializer(text_file(f"{folder}/images-{side}.txt", lines()), streams), 64


WORKLOADS = {
    "digits": digits,
    "sentences": sentences,
    "small-images": lambda folder, random: images(folder, random, 10000, 32, 32),
    "large-images": lambda folder, random: images(folder, random, 500, 320, 224),
}


def checked_part(data):
    """The first sample. Of sequences, which CNTK cannot read out without a variable, it is which frames are real."""
    return np.asarray(data.mask > 0 if data.num_samples > data.num_sequences else data.asarray()[0], float).ravel()


def main(folder, *names):
    os.makedirs(folder, exist_ok=True)
    for name in names or WORKLOADS:
        deserializer, size = WORKLOADS[name](folder, np.random.RandomState(0))
        for randomize in (False, True):
            began, samples = time.perf_counter(), 0
            source = C.io.MinibatchSource(deserializer, max_sweeps=SWEEPS, randomize=randomize)
            for batch in iter(lambda: source.next_minibatch(size), {}):  # noqa: B023
                samples += batch[source.streams.x].num_samples
            seconds = time.perf_counter() - began
            source = C.io.MinibatchSource(deserializer, randomize=randomize)
            first = checked_part(source.next_minibatch(size)[source.streams.x])
            order = "shuffled" if randomize else "in order"
            checksum = first @ np.arange(len(first))
            print(f"{name:13} {order} {seconds:7.3f} s {samples / seconds:10.0f} samples/s, checksum {checksum:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
