"""Small models whose sizes vary."""

import numpy as np
from onnx import TensorProto
from small_models import Maker
from tvm import relax, tirx

WEIGHT = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
DECODER_SIZES = {"batch": (1, 3), "new": (1, 10), "past": (0, 30), "past + new": (1, 36)}


def relax_module(inputs, body):
    """`inputs` has shapes by name, in which a word is a size. `body` gives the results."""
    sizes = {n: tirx.Var(n, "int64") for s in inputs.values() for n in s if isinstance(n, str)}
    params = [
        relax.Var(name, relax.TensorType([sizes.get(n, n) for n in shape], "float32"))
        for name, shape in inputs.items()
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


def dense():
    return relax_module({"x": ["B", "T", 8]}, lambda x: relax.op.matmul(x, relax.const(WEIGHT)))


def running_sum():
    """It keeps every row that it has seen, as a decoder does, and returns their sum."""

    def body(x, seen):
        rows = relax.BlockBuilder.current().emit(relax.op.concat([seen, x + x], 1))
        return relax.Tuple([rows, relax.op.sum(rows, [1])])

    return relax_module({"x": [2, "T", 4], "seen": [2, "P", 4]}, body)


def decoder():
    """One head of attention in ONNX, with learned positions, a mask, and keys that are kept."""
    m = Maker()
    ids, positions = (m.input(n, ["batch", "new"], TensorProto.INT64) for n in ("ids", "positions"))
    mask = m.input("mask", ["batch", "past + new"], TensorProto.INT64)
    x = m("Add", m("Gather", m.weight(50, 8), ids), m("Gather", m.weight(36, 8), positions))
    keys = m("Concat", m.input("keys", ["batch", "past", 8]), x, axis=1, name="present")
    hidden = m("Cast", m("Equal", mask, m.constant(0)), to=TensorProto.FLOAT)
    bias = m("Unsqueeze", m("Mul", hidden, m.constant(np.float32(-1e9))), m.constant([1]))
    scores = m("Add", m("MatMul", x, m("Transpose", keys, perm=[0, 2, 1])), bias)
    return m.model(m("MatMul", m("Softmax", scores), keys, name="states"), keys)
