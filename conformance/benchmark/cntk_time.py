"""cntk_time.py MODEL OUTPUT BATCH RESULT: times real CNTK on a batch from run.py, and saves its time and its answer.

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


def main(path, output_id, batch_path, result_path):
    C.cntk_py.set_max_num_cputhreads(os.cpu_count())
    nodes = C.logging.get_node_outputs(C.load_model(path))
    model = C.combine([next(x for x in nodes if output_id in (x.uid, x.name))])
    with np.load(batch_path) as batch:
        feeds = [{x: to_value(x, batch) for x in model.arguments} for _ in range(2)]
    answer = np.concatenate([np.ravel(sample) for sample in model.eval(feeds[0])])
    output, cpu = model.output, C.cpu()
    calls = [lambda feed=feed: model._forward(feed, {output: None}, cpu, set()) for feed in feeds]
    np.savez(result_path, seconds=fastest(calls), answer=answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
