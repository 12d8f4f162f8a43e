"""Trains the README's example and records it into cases/example. Run it with a Python that has CNTK 2.7.

The model marks the origin and the destination in sentences like "book a train to oslo from lima". Any city can be
either, so it has to remember the word before.
"""

import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cntk as C
from cntk2onnx_conformance import recorder

FOLDER = Path(__file__).parent / "cases" / "example"
CITIES = ["oslo", "lima", "cairo", "perth", "kyoto", "quito"]
WORDS = ["from", "to", "book", "find", "a", "flight", "train", "today", "please", *CITIES]
TAGS = ["other", "origin", "destination"]


def sentence(rng):
    """Pairs of a word and its tag."""
    start, end = rng.sample(CITIES, 2)
    legs = [[("from", "other"), (start, "origin")], [("to", "other"), (end, "destination")]]
    opening = rng.choice(["book a flight", "find a train", "book a train", "flight", ""]).split()
    closing = rng.choice(["today", "please", ""]).split()
    route = [pair for leg in rng.sample(legs, rng.choice([1, 2, 2])) for pair in leg]
    return [(word, "other") for word in opening] + route + [(word, "other") for word in closing]


def train(rng):
    words = C.sequence.input_variable(len(WORDS), is_sparse=True, name="words")
    labels = C.sequence.input_variable(len(TAGS), is_sparse=True, name="labels")
    memory = C.layers.Recurrence(C.layers.LSTM(8, name="lstm"))(C.layers.Embedding(6, name="embedding")(words))
    tags = C.layers.Dense(len(TAGS), name="tags")(memory)
    loss = C.cross_entropy_with_softmax(tags, labels, name="loss")
    errors = C.classification_error(tags, labels, name="errors")
    learner = C.sgd(tags.parameters, C.learning_parameter_schedule(2.0))
    trainer = C.Trainer(tags, (loss, errors), [learner])
    for _ in range(600):
        batch = [sentence(rng) for _ in range(16)]
        word_ids = [[WORDS.index(word) for word, _ in pairs] for pairs in batch]
        tag_ids = [[TAGS.index(tag) for _, tag in pairs] for pairs in batch]
        trainer.train_minibatch(
            {words: C.Value.one_hot(word_ids, len(WORDS)), labels: C.Value.one_hot(tag_ids, len(TAGS))}
        )
    return C.combine([tags, loss, errors])


def text_format(sentences):
    line = "{}\t|words {}:1\t|labels {}:1\t|# {}: {}\n"
    return "".join(
        line.format(number, WORDS.index(word), TAGS.index(tag), word, tag)
        for number, pairs in enumerate(sentences)
        for word, tag in pairs
    )


def main():
    rng = random.Random(0)
    C.cntk_py.set_fixed_random_seed(1)
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model.cntk"), Path(scratch, "sentences.ctf")
        train(rng).save(str(model))
        data.write_text(text_format(sentence(rng) for _ in range(8)))
        options = ["--data", str(data), "--gradients"]
        subprocess.check_call([sys.executable, recorder.__file__, str(model), str(FOLDER), *options])
        shutil.copy(str(data), str(FOLDER))


if __name__ == "__main__":
    main()
