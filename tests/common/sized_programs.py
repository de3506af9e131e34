"""Small programs whose sizes vary, linked from naive kernels, which take little time to build."""

from functools import cache

import numpy as np
import tvm
from tvm import relax

from searchpolicy.graph.frontends.layers import graph_of_operators
from searchpolicy.graph.frontends.ops.sizes import as_tir, varying
from searchpolicy.graph.frontends.ops.values import Value, build_module, concatenated, emit
from searchpolicy.graph.options import BuildOptions
from searchpolicy.graph.passes.pipeline import AS_GIVEN, GraphsByLayout
from searchpolicy.graph.programs.built import BuiltProgram
from searchpolicy.graph.programs.linking import Linker
from searchpolicy.graph.programs.whole_check import naive_choice
from searchpolicy.graph.tactics.compiler import TacticCompiler
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.records.cache.timing_cache import TimingCache

TABLE = np.random.default_rng(0).normal(size=(10, 2, 4)).astype("float32")


def variable(name, *shape, dtype="float32"):
    return relax.Var(name, relax.TensorType([*map(as_tir, shape)], dtype))


def linked(graph):
    with tvm.transform.PassContext():
        compiler = TacticCompiler(BuildOptions(verbose=0, threads=1), graph, True)
        choices = [naive_choice(compiler, layer) for layer in graph.layers]
        return BuiltProgram(Linker(compiler, graph), choices, TimingCache())


def graph_of(sizes, make):
    """`make` takes the sizes, and gives the inputs and a function that emits the outputs."""
    with varying(sizing := Sizing.of(sizes, may_be_empty=True)):
        module = build_module(*make(*sizing.dims.values()))
    return GraphsByLayout(graph_of_operators(module, sizing=sizing))[AS_GIVEN]


def _decoder(b, t, p):
    ids = variable("ids", b, t, dtype="int64")
    keys, values = variable("keys", b, 2, p, 4), variable("values", b, p, 2, 4)

    def body():
        x = emit(relax.op.take, Value(TABLE), Value(ids), 0)
        k = concatenated([Value(keys), x.transposed([0, 2, 1, 3])], 2)
        v = concatenated([Value(values), x + x], 1)
        sums = emit(relax.op.sum, k, [2])
        y = x * (sums + emit(relax.op.max, v, [1])).reshape([b, 1, 2, 4])
        return [y.expr, k.expr, emit(relax.op.sum, y, [1]).expr, v.expr]

    return [ids, keys, values], body


@cache
def decoder():
    """(ids, keys, values) -> (y, new keys, sums, new values), as `decoded` computes them."""
    return linked(graph_of({"B": (1, 3), "T": (1, 20), "P": (0, 40), "P + T": (1, 48)}, _decoder))


def decoded(ids, keys, values):
    x = TABLE[ids]
    k, v = np.concatenate([keys, x.transpose(0, 2, 1, 3)], 2), np.concatenate([values, x + x], 1)
    y = x * (k.sum(2) + v.max(1))[:, None]
    return [y, k, y.sum(1), v]
