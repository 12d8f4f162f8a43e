"""cntk_time.py MODEL OUTPUT BATCH RESULT [LOSS]: times real CNTK on a batch from run.py, and saves its time and answer.

With LOSS, it times the gradients of the output's squares, and saves that graph there.
CNTK gets its best case: inputs converted beforehand, and results left in its own form.
"""

import os
import sys

import cntk as C
import numpy as np
from scipy.sparse import csr_matrix
from timing import fastest


def to_value(variable, batch):
    key = variable.uid if variable.uid in batch else variable.name
    rows = batch[key]
    if variable.is_sparse:
        count, slots = rows.shape
        parts = np.ones(rows.size, variable.dtype), rows.ravel(), np.arange(count + 1) * slots
        rows = csr_matrix(parts, (count, variable.shape[0]))
    if len(variable.dynamic_axes) == 2:
        ends = np.cumsum(batch[key + ".lengths"])
        rows = [rows[end - length : end] for end, length in zip(ends, batch[key + ".lengths"])]
    return C.Value.create(variable, rows, device=C.cpu())


def time_values(model, feeds):
    answer = np.concatenate([np.ravel(sample) for sample in model.eval(feeds[0])])
    output, cpu = model.output, C.cpu()
    calls = [lambda feed=feed: model._forward(feed, {output: None}, cpu, set()) for feed in feeds]
    return {"seconds": fastest(calls), "answer": answer}


def time_gradients(model, feeds, loss_path):
    for dropout in C.logging.depth_first_search(model, lambda x: getattr(x, "op_name", "") == "Dropout", depth=-1):
        if dropout.is_primitive and not dropout.is_block:
            dropout.set_attribute("dropoutRate", 0.0)  # The two sides would draw different masks.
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
    C.cntk_py.set_max_num_cputhreads(os.cpu_count())
    nodes = C.logging.get_node_outputs(C.load_model(path))
    model = C.combine([next(x for x in nodes if output_id in (x.uid, x.name))])
    with np.load(batch_path) as batch:
        feeds = [{x: to_value(x, batch) for x in model.arguments} for _ in range(2)]
    np.savez(result_path, **(time_gradients(model, feeds, loss_path) if loss_path else time_values(model, feeds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
