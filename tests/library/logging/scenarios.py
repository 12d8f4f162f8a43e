"""What the printer is compared on. Run under real CNTK, as `python scenarios.py`, it records `cntk.json`.

This file must run on Python 3.6.
"""

import contextlib
import io
import json
import os
import re
import sys
import tempfile

import numpy as np

import cntk as C

RECORDED = os.path.join(os.path.dirname(os.path.abspath(__file__)), "cntk.json")
OPTIONS = {
    "quiet": {},
    "every third": dict(freq=3, tag="Training", num_epochs=2, test_freq=2),
    "first two": dict(freq=4, first=2, test_freq=5, test_first=1, metric_is_pct=False),
    "table": dict(freq=0, test_freq=0),
    "to a file": dict(freq=5, log_to_file="log", rank=1, gen_heartbeat=True),
}


def batch(step):
    return np.arange(2 + step % 3, dtype=np.float32)[:, None] + step


def with_trainer(printer):
    """Sums of halves and a learning rate of 0 keep every digit the same on every processor."""
    x, weight = C.input_variable(1), C.parameter(1, init=0.5)
    loss, metric = x * weight, C.greater(x, 3)
    trainer = C.Trainer(loss, (loss, metric), [C.sgd([weight], C.learning_parameter_schedule(0.0))], [printer])
    C.logging.log_number_of_parameters(loss, trace_level=1)
    for _ in range(2):
        for step in range(9):
            trainer.train_minibatch({x: batch(step)})
        trainer.summarize_training_progress()
        for step in range(5):
            trainer.test_minibatch({x: batch(step)})
        trainer.summarize_test_progress()
    callback = C.logging.TrainingSummaryProgressCallback(4, print)
    trainer = C.Trainer(loss, (loss, metric), [C.sgd([weight], C.learning_parameter_schedule(0.0))], [callback])
    trainer.train_minibatch({x: batch(4)})
    trainer.summarize_training_progress()


def by_hand(printer):
    for with_metric in (True, False):
        for step in range(9):
            printer.update(step / 7, step % 4, 1 / (1 + step) if with_metric else None)
        print(printer.avg_loss_since_start(), printer.avg_metric_since_last())
        print(printer.epoch_summary(with_metric))
    printer.on_write_distributed_sync_update((10, 30), (1, 3), (0, 0))
    printer.log("a note")
    printer.end_progress_print("done")


def lines(feed, options):
    """What is printed and logged, without times."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        printer = C.logging.ProgressPrinter(**options)
        feed(printer)
        if printer.logfilename:
            with open(printer.logfilename) as file:
                print(file.read())
    return re.sub(r" \d+\.\d{3}s \( *\d+\.\d samples/s\)", " TIME", printed.getvalue()).splitlines()


SCENARIOS = {f"{feed.__name__}, {name}": (feed, OPTIONS[name]) for feed in (with_trainer, by_hand) for name in OPTIONS}

if __name__ == "__main__":
    if hasattr(C, "IS_CNTK2ONNX"):
        sys.exit("this records what Microsoft's CNTK does, so it needs that package")
    with tempfile.TemporaryDirectory() as folder, open(RECORDED, "w") as file:
        os.chdir(folder)
        json.dump({name: lines(*scenario) for name, scenario in SCENARIOS.items()}, file, indent=0)
