"""What the scripts that run under CNTK share: reading a model and a batch that run.py saved."""

import numpy as np
from scipy.sparse import csr_matrix

import cntk as C


def load(path, output_id):
    """The output's graph, without dropout, since two libraries would draw different masks."""
    nodes = C.logging.get_node_outputs(C.load_model(path))
    model = C.combine([next(x for x in nodes if output_id in (x.uid, x.name))])
    for dropout in C.logging.depth_first_search(model, lambda x: getattr(x, "op_name", "") == "Dropout", depth=-1):
        if dropout.is_primitive and not dropout.is_block:
            dropout.set_attribute("dropoutRate", 0.0)
    return model


def two_feeds(model, batch_path):
    """Equal data in different objects, because CNTK skips work on an input that it has just seen."""
    with np.load(batch_path) as batch:
        return [{x: _value(x, batch) for x in model.arguments} for _ in range(2)]


def _value(variable, batch):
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
