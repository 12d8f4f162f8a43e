"""Records what CNTK computes for a model, as a folder that `cntk2onnx verify` checks on any other machine.

It needs only CNTK 2 with its NumPy and SciPy, on Python 2.7 or 3.5 and up. Examples:

  python record_cntk.py model.cmf recorded
  python record_cntk.py model.cmf recorded --data test.ctf --stream S0=query --gradients
"""

from __future__ import print_function

import argparse
import json
import os
import shutil
import sys
import tempfile

import numpy as np
import scipy.sparse

import cntk as C

LAYOUTS = ("static", "batch", "sequence")
RANDOM_OPS = ("RandomDistribution", "RandomSample")
# These hold positions in CNTK's own buffers, which mean nothing outside it.
PRIVATE_OPS = ("PackedIndex", "LabelsToGraph")
# What CNTK says when a slice leaves nothing of a sequence, or a kernel does not fit.
TOO_SHORT = ("one frame long", "<= input dim")
# Keras keeps both branches of dropout and batch normalization in the graph. This constant is 1 for training.
KERAS_PHASE = "_keras_learning_phase"
MEGABYTE = 1000 * 1000
NODE_MEGABYTES = 50

if getattr(C, "IS_CNTK2ONNX", False):
    sys.stderr.write(
        "error: `import cntk` found the package of cntk2onnx, and a recording made with that would prove nothing.\n"
        "Run this script with a Python that has Microsoft's CNTK.\n"
    )
    sys.exit(2)


def layout(variable):
    return LAYOUTS[len(variable.dynamic_axes)]


def primitives(function):
    """Every primitive under `function`, those inside blocks too."""
    found = C.logging.depth_first_search(function, lambda node: isinstance(node, C.Function), depth=-1)
    return [node for node in found if node.is_primitive and not node.is_block]


def draws_numbers(primitive, training=False):
    if primitive.op_name == "Dropout":
        return training and primitive.attributes["dropoutRate"] > 0
    if primitive.op_name == "RandomSampleInclusionFrequency":
        return not primitive.attributes["allowDuplicates"]
    return primitive.op_name in RANDOM_OPS


def operands(node):
    """The inputs that its value depends on in inference. Keras' choice by phase then takes its last one."""
    is_keras_choice = node.op_name == "Select" and node.inputs[0].name == KERAS_PHASE
    return node.inputs[2:] if is_keras_choice else node.inputs


def set_keras_phase(function, training):
    """A file holds whichever phase Keras was last in, whereas `predict` and `fit` each set their own."""
    for variable in list(function.constants) + list(function.parameters):
        if variable.name == KERAS_PHASE and variable.value.size == 1:
            variable.value = np.full(variable.shape, training, variable.dtype)


def fixed_batch_size(function):
    """A stateful Keras layer stores a row of state for each sample, so it takes no other number of them."""
    stored = [p.inputs[0] for p in primitives(function) if p.op_name == "ToBatchAxis"]
    sizes = [variable.shape[0] for variable in stored if variable.is_parameter or variable.is_constant]
    return sizes[0] if sizes else None


def computed_variables(roots):
    """What `roots` are computed from, operands first except around a loop. CNTK cannot show the inside of a block."""
    order, seen, stack = [], set(), [(root, False) for root in reversed(roots)]
    while stack:
        variable, finished = stack.pop()
        if finished:
            order.append(variable)
        elif variable.is_output and variable.uid not in seen:
            seen.add(variable.uid)
            stack.append((variable, True))
            stack.extend((operand, False) for operand in operands(variable.owner.root_function))
    return order


def random_uids(variables):
    """The uids of those `variables` that depend on a random draw, which no other program can repeat."""
    users, waiting, reached = {}, [], set()
    for variable in variables:
        node = variable.owner.root_function
        for operand in operands(node):
            users.setdefault(operand.uid, []).append(variable.uid)
        if any(draws_numbers(p) for p in (primitives(node.block_root) if node.is_block else [node])):
            waiting.append(variable.uid)
    while waiting:
        uid = waiting.pop()
        if uid not in reached:
            reached.add(uid)
            waiting.extend(users.get(uid, ()))
    return reached


class ModelFile(object):
    """A saved model, cut down to the outputs named. `substitute` maps it to an equal function that CNTK can run."""

    def __init__(self, path, outputs=None, substitute=None):
        self.path, self.output_names, self.substitute = path, outputs, substitute
        with open(path, "rb") as file:
            self.legacy = file.read(6) == "BCN".encode("utf-16-le")
            content = file.read() if self.legacy else b""
        self.relations = content[content.rfind("BRelation".encode("utf-16-le")) :]
        self.saved = self._read()
        self.arguments = self.saved.arguments

    def _read(self):
        function = C.load_model(self.path)
        if not self.output_names:
            return function
        variables = computed_variables(function.outputs)
        chosen = []
        for name in self.output_names:
            matches = [v for v in variables if name in (v.name, v.uid)]
            if len(matches) != 1:
                raise ValueError("%d nodes are called %r; give a name or uid that fits one" % (len(matches), name))
            chosen += matches
        return C.combine(chosen)

    def load(self, training=False):
        """A new function for each pass, since batch normalization and Assign change the one that runs."""
        function = self._read()
        # Some C# programs saved a placeholder where they meant an input.
        if function.placeholders:
            function.replace_placeholders({p: dense_input_like(p) for p in function.placeholders})
        if self.substitute:
            function = self.substitute(function)
        if [(a.name, a.shape) for a in function.arguments] != [(a.name, a.shape) for a in self.arguments]:
            raise ValueError("the function that CNTK can run has other inputs than the saved one")
        set_keras_phase(function, training)
        return function

    def id(self, variable):
        """What the file calls `variable`; None for a node that CNTK added while loading a legacy file."""
        if not self.legacy:
            return variable.uid
        uid = variable.owner.uid if variable.is_output else variable.uid
        for name in ("__v2libuid__" + uid + "__v2libname__" + variable.name, variable.name):
            if name and (name + "\0").encode("utf-16-le") in self.relations:
                return name
        return None

    def describe(self, variable, like=None):
        """`like` supplies the axes and shape where the saved variable leaves them open."""
        like = variable if like is None else like
        entry = {
            "id": self.id(variable),
            "name": variable.name,
            "layout": layout(like),
            "shape": [int(size) for size in like.shape],
            "dtype": np.dtype(like.dtype).name,
            "sparse": bool(like.is_sparse),
        }
        if entry["layout"] == "sequence":
            entry["axis"] = like.dynamic_axes[1].name
        return entry


def dense_input_like(variable):
    dtype = np.float32 if variable.is_placeholder else variable.dtype
    return C.input_variable(variable.shape, dtype, dynamic_axes=variable.dynamic_axes, name=variable.name)


# A value below is dense: an array, or a list of [time, ...] arrays for a sequence.


def to_cntk(variable, value):
    if layout(variable) == "sequence":
        value = [np.ascontiguousarray(sequence, variable.dtype) for sequence in value]
    else:
        value = np.array(value, variable.dtype, order="C")
    if not variable.is_sparse or layout(variable) == "static":
        return value
    if layout(variable) == "batch" and len(variable.shape) == 1:
        return scipy.sparse.csr_matrix(value)
    views = [
        C.NDArrayView.from_csr(scipy.sparse.csr_matrix(item.reshape(-1, item.shape[-1])), C.cpu(), shape=item.shape)
        for item in value
    ]
    return C.Value.create(variable, views)


def from_cntk(variable, value):
    def dense(part, leading=(-1,)):
        return part.toarray().reshape(leading + variable.shape) if scipy.sparse.issparse(part) else np.array(part)

    if layout(variable) == "sequence":
        return [dense(sequence) for sequence in value]
    if layout(variable) == "static":
        return dense(value, ())
    return np.concatenate([dense(part) for part in value]) if isinstance(value, list) else dense(value)


def to_arrays(key, variable, value):
    if layout(variable) != "sequence":
        return {key: np.asarray(value, variable.dtype)}
    lengths = np.array([len(sequence) for sequence in value], np.int64)
    return {key: np.concatenate(value).astype(variable.dtype), key + ".lengths": lengths}


def numbered_arrays(prefix, variables, values):
    arrays = {}
    for index, (variable, value) in enumerate(zip(variables, values)):
        arrays.update(to_arrays("%s/%d" % (prefix, index), variable, value))
    return arrays


def bind(function, arguments, feed):
    used = set(function.arguments)
    return {a: to_cntk(a, value) for a, value in zip(arguments, feed) if a in used}


def evaluate(function, variables, feed):
    combined = C.combine(variables)
    results = combined.forward(bind(combined, function.arguments, feed), combined.outputs)[1]
    return [from_cntk(variable, results[variable]) for variable in variables]


def inner_nodes(model, function):
    """The variables worth comparing, and their descriptions."""
    variables = computed_variables(function.outputs)
    random = random_uids(variables)
    # Of the nodes that CNTK builds for one legacy node, the last has its value.
    last = {model.id(v): v.uid for v in variables}
    nodes, entries = [], []
    for variable in variables:
        node, entry = variable.owner.root_function, model.describe(variable)
        comparable = not (variable.uid in random or variable.is_sparse or node.op_name in PRIVATE_OPS)
        if comparable and entry["id"] and last[entry["id"]] == variable.uid:
            entry.update(op=node.op_name, operands=[model.id(v) for v in node.inputs if v.is_output and model.id(v)])
            nodes.append(variable)
            entries.append(entry)
    return nodes, entries


def within_budget(sizes, budget):
    """The positions of nodes that fit into `budget` together, spread along the graph to still locate a fault."""
    if sum(sizes) <= budget:
        return list(range(len(sizes)))
    chosen, allowance = [], 0.0
    for position, size in enumerate(sizes):
        allowance += float(budget) / len(sizes)
        if size <= allowance:
            chosen.append(position)
            allowance -= size
    return chosen


def thinned(entries, chosen):
    """The entries at the positions `chosen`. Each names as its operands the nearest chosen nodes behind it."""
    kept, behind = {entries[position]["id"] for position in chosen}, {}
    for entry in entries:
        found = [behind.get(key, []) if key not in kept else [key] for key in entry["operands"]]
        behind[entry["id"]] = sorted({key for keys in found for key in keys})
    return [dict(entries[position], operands=behind[entries[position]["id"]]) for position in chosen]


def byte_count(value):
    return sum(part.nbytes for part in value) if isinstance(value, list) else value.nbytes


def record_inner_nodes(model, feeds, budget):
    """Returns the descriptions and the arrays. Those of a large model would take gigabytes, so `budget` limits them."""
    arrays, chosen = {}, None
    for index, feed in enumerate(feeds):
        function = model.load()
        variables, entries = inner_nodes(model, function)
        values = evaluate(function, variables, feed) if variables else []
        if chosen is None:
            sizes = [byte_count(value) * len(feeds) for value in values]
            chosen = within_budget(sizes, budget)
        picked = [[each[position] for position in chosen] for each in (variables, values)]
        arrays.update(numbered_arrays("%d/node" % index, *picked))
    if len(chosen) == len(entries):
        return entries, arrays
    print(
        "Recording %d of the %d inner nodes. All would take %d MB: raise --node-megabytes to have them."
        % (len(chosen), len(entries), sum(sizes) // MEGABYTE + 1)
    )
    return thinned(entries, chosen), arrays


def differentiate(model, feed, prefix, rng):
    """Sends a random gradient back from the first output. Returns the descriptions and the arrays."""
    function = model.load(training=True)
    root = C.combine([function.outputs[0]])
    if any(draws_numbers(p, training=True) for p in primitives(root)):
        raise ValueError("gradients depend on dropout or other random draws and cannot be compared; leave them out")
    if model.substitute and not {p.uid for p in root.parameters} <= {p.uid for p in model.saved.parameters}:
        raise ValueError("CNTK can record the gradients of this model only on a GPU")
    arguments = function.arguments
    if any(a.is_sparse for a in root.arguments):  # They would give sparse gradients, which Python cannot read.
        stand_ins = {a: dense_input_like(a) if a.is_sparse else a for a in root.arguments}
        root, arguments = root.clone(C.CloneMethod.share, stand_ins), [stand_ins.get(a, a) for a in arguments]
    wanted = [a for a in root.arguments if a.needs_gradient] + list(root.parameters)
    if not wanted:
        raise ValueError("the first output depends on no parameter, so there is no gradient to record")
    output = root.outputs[0]
    state, results = root.forward(bind(root, arguments, feed), [output], {output})
    value = from_cntk(output, results[output])
    if layout(output) == "sequence":
        seed = [rng.uniform(-1, 1, sequence.shape).astype(output.dtype) for sequence in value]
    else:
        seed = np.asarray(rng.uniform(-1, 1, value.shape), output.dtype)
    gradients = root.backward(state, {output: seed}, set(wanted))
    arrays = numbered_arrays(prefix + "/gradient", wanted, [from_cntk(v, gradients[v]) for v in wanted])
    arrays.update(to_arrays(prefix + "/seed", output, seed))
    saved = dict(zip(arguments, model.arguments))
    return [model.describe(saved.get(v, v), v) for v in wanted], arrays


def record(model, feeds, folder, gradients=False, nodes=False, node_megabytes=NODE_MEGABYTES, **facts):
    """Writes the case `folder`. A feed has a value for each of `model.arguments`; `facts` go into case.json."""
    if os.path.exists(folder):
        raise ValueError("%s exists already; name a new folder" % folder)
    function = model.load()
    case = dict(facts, model="model.cntk", format="legacy" if model.legacy else "v2", feeds=len(feeds))
    case["ops"] = sorted({p.op_name for p in primitives(model.saved)})
    case["inputs"] = [model.describe(*pair) for pair in zip(model.arguments, function.arguments)]
    case["outputs"] = [model.describe(*pair) for pair in zip(model.saved.outputs, function.outputs)]
    random = random_uids(computed_variables(model.saved.outputs))
    for entry, output in zip(case["outputs"], model.saved.outputs):
        if output.uid in random:
            entry["random"] = True
    arrays, rng = {}, np.random.RandomState(0)
    for index, feed in enumerate(feeds):
        function = model.load()
        values = evaluate(function, function.outputs, feed)
        arrays.update(numbered_arrays("%d/input" % index, function.arguments, feed))
        arrays.update(numbered_arrays("%d/output" % index, function.outputs, values))
        if gradients:
            case["gradients"], found = differentiate(model, feed, str(index), rng)
            arrays.update(found)
    if nodes and not model.substitute:
        case["nodes"], found = record_inner_nodes(model, feeds, node_megabytes * MEGABYTE)
        arrays.update(found)
    write_case(folder, model.path, case, arrays)


def write_case(folder, model_path, case, arrays):
    """The folder appears only once it is complete."""
    parent = os.path.dirname(os.path.abspath(folder))
    if not os.path.isdir(parent):
        os.makedirs(parent)
    scratch = tempfile.mkdtemp(dir=parent)
    try:
        partial = os.path.join(scratch, "case")
        os.mkdir(partial)
        shutil.copyfile(model_path, os.path.join(partial, case["model"]))
        np.savez_compressed(os.path.join(partial, "data.npz"), **arrays)
        with open(os.path.join(partial, "case.json"), "w") as file:
            file.write(json.dumps(case, sort_keys=True) + "\n")
        os.rename(partial, folder)
    finally:
        shutil.rmtree(scratch)


def one_hot_rows(rng, shape):
    return (np.arange(shape[-1]) == rng.randint(shape[-1], size=shape[:-1] + (1,))).astype(np.float32)


def made_up_feed(arguments, lengths, draw, free_size):
    """One batch. `draw(variable, shape)` makes the numbers; each further sequence axis gets other lengths."""
    axes, feed = [], []
    for variable in arguments:
        shape = tuple(size if size > 0 else free_size for size in variable.shape)
        if layout(variable) != "sequence":
            feed.append(draw(variable, ((len(lengths),) if variable.dynamic_axes else ()) + shape))
            continue
        axis = variable.dynamic_axes[1].name
        if axis not in axes:
            axes.append(axis)
        shift = axes.index(axis)
        own = np.roll(lengths, shift) if len(lengths) > 1 else [lengths[0] + shift]
        feed.append([draw(variable, (int(length),) + shape) for length in own])
    return feed


def random_feeds(arguments, options):
    rng = np.random.RandomState(options.seed)

    def draw(variable, shape):
        return one_hot_rows(rng, shape) if variable.is_sparse else rng.uniform(*options.range, size=shape)

    for _ in range(options.batches):
        lengths = rng.randint(2, 10, options.batch_size)
        lengths[1:2] = 1
        yield made_up_feed(arguments, lengths + options.shortest - 1, draw, options.free_size)


def source_names(arguments, options):
    """What the data file calls each argument."""
    aliases = {name: alias for alias, _, name in (stream.partition("=") for stream in options.stream)}
    unknown = set(aliases) - {name for a in arguments for name in (a.name, a.uid)}
    if unknown:
        known = [a.name or a.uid for a in arguments]
        raise ValueError("--stream names %r, but the inputs are %r" % (sorted(unknown), known))
    return [aliases.get(a.uid) or aliases.get(a.name) or a.name or a.uid for a in arguments]


def npz_feeds(arguments, options):
    columns = []
    with np.load(options.data, allow_pickle=False) as arrays:
        for variable, name in zip(arguments, source_names(arguments, options)):
            if name not in arrays.files:
                raise ValueError("%s has no array %r, only %r" % (options.data, name, arrays.files))
            value = arrays[name]
            if name + ".lengths" in arrays.files:
                value = np.split(value, np.cumsum(arrays[name + ".lengths"])[:-1])
            elif layout(variable) == "sequence" and value.ndim == len(variable.shape) + 1:
                value = value[:, None]
            columns.append(value)
    count = max([len(value) for a, value in zip(arguments, columns) if a.dynamic_axes] + [1])
    for start in range(0, count, options.batch_size)[: options.batches]:
        yield [v[start : start + options.batch_size] if a.dynamic_axes else v for a, v in zip(arguments, columns)]


def text_format_feeds(arguments, options):
    sizes = [int(np.prod(a.shape)) for a in arguments]
    streams = {
        a.uid: C.io.StreamDef(name, size, a.is_sparse or name in options.sparse)
        for a, name, size in zip(arguments, source_names(arguments, options), sizes)
    }
    for stream in streams.values():  # CNTK's own errors do not say what it was looking for.
        print("Reading the %s stream %r" % ("sparse" if stream.is_sparse else "dense", stream.stream_alias))
    reader = C.io.CTFDeserializer(options.data, C.io.StreamDefs(**streams))
    source = C.io.MinibatchSource(reader, randomize=False, max_sweeps=1)
    flat = [C.sequence.input_variable(n, is_sparse=streams[a.uid].is_sparse) for a, n in zip(arguments, sizes)]
    for _ in range(options.batches):
        # A minibatch is counted in frames and holds whole sequences, so asking for one frame gives one sequence.
        columns = [[] for _ in arguments]
        while len(columns[0]) < options.batch_size:
            minibatch = source.next_minibatch(1)
            if not minibatch:
                break
            for column, variable, stream in zip(columns, arguments, flat):
                (frames,) = from_cntk(stream, minibatch[source[variable.uid]].as_sequences(stream))
                column.append(frames.reshape(((-1,) if layout(variable) == "sequence" else ()) + variable.shape))
        if columns[0]:
            yield columns


def unicode_text(argument):
    """Python 2 gives arguments as bytes, and CNTK's names as text."""
    return argument.decode(sys.getfilesystemencoding()) if isinstance(argument, bytes) else argument


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="a CNTK model file")
    add("folder", help="a new folder for the recording, which includes a copy of the model")
    add("--data", metavar="FILE", help="inputs, as .npz or CNTK Text Format (default: random numbers)")
    names = {"type": unicode_text, "default": []}
    add("--stream", action="append", metavar="ALIAS=INPUT", help="the data's name for an input", **names)
    add("--sparse", nargs="+", metavar="STREAM", help="sparse streams that feed dense inputs", **names)
    add("--outputs", nargs="+", metavar="NODE", help="names or uids to record (default: the model's outputs)", **names)
    add("--gradients", action="store_true", help="also record the gradients of the first output")
    add("--no-inner-nodes", action="store_true", help="record less, at the price of not locating a difference")
    about = "record only as many inner nodes as fit into this (default: %(default)s)"
    add("--node-megabytes", type=positive, default=NODE_MEGABYTES, metavar="N", help=about)
    add("--batches", type=positive, default=2, metavar="N", help="how many batches to record (default: 2)")
    add("--batch-size", type=positive, default=4, metavar="N", help="sequences or samples in each (default: 4)")
    add("--range", nargs=2, type=float, default=(-1, 1), metavar=("LOW", "HIGH"), help="of random data (default: -1 1)")
    add("--free-size", type=positive, default=64, metavar="N", help="of free dimensions in random data (default: 64)")
    add("--shortest", type=positive, default=1, metavar="N", help="frames of a random sequence, at least (default: 1)")
    add("--seed", type=int, default=0, help="of random data (default: 0)")
    return parser.parse_args()


def main():
    options = parse_arguments()
    try:
        model = ModelFile(options.model, options.outputs)
        on_cpu = C.use_default_device().type() == C.cpu().type()
        if on_cpu and any(p.op_name == "OptimizedRNNStack" for p in primitives(model.saved)):
            print("CNTK runs cuDNN layers only on a GPU. Recording its CPU version of them, without inner nodes.")
            model.substitute = C.misc.convert_optimized_rnnstack
        if options.data is None:
            read = random_feeds
        else:
            read = npz_feeds if options.data.lower().endswith(".npz") else text_format_feeds
        fixed = fixed_batch_size(model.saved)
        if fixed:
            print("The model takes batches of %d only." % fixed)
            options.batch_size = fixed
        feeds = list(read(model.load().arguments, options))
        feeds = [feed for feed in feeds if not fixed or all(len(value) == fixed for value in feed)]
        if not feeds:
            raise ValueError("%s holds no %s" % (options.data, "whole batch" if fixed else "data"))
        origin = "recorded with CNTK " + C.__version__
        nodes = not options.no_inner_nodes
        record(model, feeds, options.folder, options.gradients, nodes, options.node_megabytes, origin=origin)
    except (ValueError, RuntimeError, EnvironmentError) as error:
        print("error: " + str(error).split("[CALL STACK]")[0].strip(), file=sys.stderr)
        if options.data is None and any(sign in str(error) for sign in TOO_SHORT):
            print("The random data may be too small for this model: raise --shortest or --free-size.", file=sys.stderr)
        return 2
    size = sum(os.path.getsize(os.path.join(options.folder, name)) for name in os.listdir(options.folder))
    print("Recorded %.1f MB, the model included." % (float(size) / MEGABYTE))
    print("Copy the folder to the new machine and run: cntk2onnx verify " + options.folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
