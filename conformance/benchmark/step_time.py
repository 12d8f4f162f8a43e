"""step_time.py MODEL OUTPUT BATCH RESULT [GPU]: times a Trainer's step, and saves the time and the first losses.

It is an ordinary CNTK script, which run.py starts under real CNTK and under this project's `cntk`.
"""

import sys

import numpy as np
from feeds import load, two_feeds
from timing import fastest

import cntk as C


def main(path, output_id, batch_path, result_path, gpu=None):
    device = C.cpu() if gpu is None else C.gpu(int(gpu))
    model = load(path, output_id)
    learner = C.momentum_sgd(model.parameters, C.learning_parameter_schedule(1e-3), C.momentum_schedule(0.9))
    trainer = C.Trainer(model, (C.reduce_mean(C.square(model)), None), [learner])

    def step(feed):
        trainer.train_minibatch(feed, device=device)
        return trainer.previous_minibatch_loss_average

    feeds = two_feeds(model, batch_path)
    losses = [step(feed) for feed in feeds * 2]
    np.savez(result_path, answer=losses, seconds=fastest([lambda feed=feed: step(feed) for feed in feeds]))


if __name__ == "__main__":
    main(*sys.argv[1:])
