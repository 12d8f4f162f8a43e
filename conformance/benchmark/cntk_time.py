"""cntk_time.py MODEL OUTPUT BATCH RESULT [LOSS]: times real CNTK on a batch from run.py, and saves its time and answer.

With LOSS, it times the gradients of the output's squares, and saves that graph there.
CNTK gets its best case: inputs converted beforehand, and results left in its own form.
"""

import os
import sys

import numpy as np
from feeds import load, two_feeds
from timing import fastest

import cntk as C


def time_values(model, feeds):
    answer = np.concatenate([np.ravel(sample) for sample in model.eval(feeds[0])])
    output, cpu = model.output, C.cpu()
    calls = [lambda feed=feed: model._forward(feed, {output: None}, cpu, set()) for feed in feeds]
    return {"seconds": fastest(calls), "answer": answer}


def time_gradients(model, feeds, loss_path):
    loss = C.reduce_sum(C.square(model), C.Axis.all_axes())
    loss.save(loss_path)
    output, parameters, cpu = loss.output, loss.parameters, C.cpu()
    one = {output: C.cntk_py.Value(C.NDArrayView.from_dense(np.ones((), output.dtype), cpu))}

    def step(feed):
        loss._backward(loss._forward(feed, {output: None}, cpu, {output}), one, dict.fromkeys(parameters))

    found = loss.backward(loss.forward(feeds[0], [output], {output})[0], one, set(parameters), as_numpy=False)
    answers = {x.uid: g.asarray() for x, g in found.items() if not g.is_sparse}  # CNTK cannot read out the others.
    return dict(answers, seconds=fastest([lambda feed=feed: step(feed) for feed in feeds]))


def main(path, output_id, batch_path, result_path, loss_path=None):
    if hasattr(C, "IS_CNTK2ONNX"):
        sys.exit("this script needs Microsoft's CNTK, and this Python has the cntk package of cntk2onnx")
    C.cntk_py.set_max_num_cputhreads(os.cpu_count())
    model = load(path, output_id)
    feeds = two_feeds(model, batch_path)
    np.savez(result_path, **(time_gradients(model, feeds, loss_path) if loss_path else time_values(model, feeds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
