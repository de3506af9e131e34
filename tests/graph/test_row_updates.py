"""Rows of a state are written in place, and taken back if the call fails."""

import ctypes
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sized_programs import TABLE, linked, variable
from tvm import relax, te, tirx

import searchpolicy as sp
from searchpolicy.graph.effects import Effects
from searchpolicy.graph.frontends.layers import graph_of_operators
from searchpolicy.graph.frontends.ops.sizes import as_index, varying
from searchpolicy.graph.frontends.ops.stages import compute, reduce_axis
from searchpolicy.graph.frontends.ops.values import Value, build_module, emit, layer, stage
from searchpolicy.graph.passes.pipeline import AS_GIVEN, GraphsByLayout
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.runtime.tvm_library import open_library

FIRST = np.arange(2 * 8 * 4, dtype="float32").reshape(2, 8, 4)
ROWS = np.random.default_rng(2).normal(size=(2, 3, 4)).astype("float32")


def put_rows(old, index, rows):
    def stages(old, index, rows):
        def last(at):
            k = reduce_axis(count)
            return te.max(tirx.Select(index(k) == at[0], k.var, tirx.const(-1, k.var.ty)), k)

        def element(at):
            row = rows(at[0], tirx.max(source(at[1]), 0), at[2])
            return tirx.Select(source(at[1]) >= 0, row, old(*at))

        source = compute("source", [8], last)
        return compute("put_rows", FIRST.shape, element)

    count = index.shape[0]
    return layer("put_rows", stages, old, index, rows)


def put_slice(old, start, rows):
    def element(at, old, part):
        is_inside = tirx.all(at[1] >= as_index(start), at[1] <= as_index(start + rows.shape[1] - 1))
        return tirx.if_then_else(is_inside, part(at[0], at[1] - as_index(start), at[2]), old(*at))

    return stage("slice_scatter", old.shape, element, old, rows)


def graph_with(reads_old=False, count=(1, 3)):
    """(index, rows, token) -> y. `keys` start as FIRST, and `values` as zeros."""
    with varying(sizing := Sizing.of({"T": count})):
        (t,) = sizing.dims.values()
        inputs = [variable("index", t, dtype="int64"), variable("rows", 2, t, 4)]
        inputs += [variable("token", dtype="int64")]
        inputs += [variable(name, *FIRST.shape) for name in ("keys", "values")]

        def body():
            index, rows, token, keys, values = map(Value, inputs)
            new = put_rows(keys, index, rows), put_slice(values, t + 1, rows + rows)
            y = new[0] + new[1] + keys if reads_old else new[0] + new[1]
            late = token + emit(relax.op.max, y * 0, None).cast("int64")  # After the rows are in.
            y = y + emit(relax.op.take, Value(TABLE), late, 0).reshape([2, 1, 4])
            return [y.expr, new[0].expr, new[1].expr]

        module = build_module(inputs, body)
    operators = graph_of_operators(module, sizing=sizing if sizing.sizes else None)
    state = dict(zip(operators.inputs[3:], (FIRST, FIRST * 0), strict=True))
    effects = Effects(dict(zip(state, operators.outputs[1:], strict=True)), state)
    return replace(GraphsByLayout(replace(operators, effects=effects))[AS_GIVEN], effects=effects)


@cache
def built():
    return linked(graph_with())


class Wanted:
    def __init__(self):
        self.keys, self.values = FIRST.copy(), FIRST * 0

    def __call__(self, index, rows, token):
        self.keys[:, index] = rows
        self.values[:, len(index) + 1 : 2 * len(index) + 1] = rows + rows
        return self.keys + self.values + TABLE[token][:, None]


def given(*index, token=1):
    return np.array(index), ROWS[:, : len(index)] + index[0], np.array(token)


def exercise(run, reset):
    """`run` gives None for a call that it refuses."""
    for _ in range(2):
        wanted = Wanted()
        for inputs in [given(0, 1, 2), given(7), given(4, 4), given(-2, 3)]:
            np.testing.assert_allclose(run(*inputs), wanted(*inputs), rtol=1e-6)
            assert run(*given(5, 5, 1, token=10)) is None
            assert run(*given(5, 8)) is None and run(*given(-9)) is None
        reset()


def test_rows_are_written_in_place_and_a_failed_call_changes_nothing():
    def run(*inputs):
        try:
            return built().run(*inputs)[0]
        except sp.ArgumentError:
            return None

    state = built()._linker.driver(for_users=True).state
    assert (state.replaced_bytes, state.in_place_bytes, state.filled) == (0, 512, 256)
    built().reset()
    clock = np.zeros((len(built().layers) + 1, 2), "int64")
    built().module["profile"](*given(5, 6, 5), np.empty_like(FIRST), clock)
    exercise(run, built().reset)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_so_it_is_in_plain_c(tmp_path):
    built().export(tmp_path / "librows.so", standalone=True)
    library, state = ctypes.CDLL(str(tmp_path / "librows.so")), ctypes.c_void_p()
    assert library.rows_state_create(ctypes.byref(state)) == 0

    def run(*inputs):
        arrays = [*map(np.ascontiguousarray, inputs), y := np.empty_like(FIRST)]
        assert library.rows_state_copy(state, ctypes.byref(twin := ctypes.c_void_p())) == 0
        library.rows_state_free(state)
        state.value, count = twin.value, ctypes.c_int64(len(inputs[0]))
        return None if library.rows_state_run(state, *(a.ctypes for a in arrays), count) else y

    exercise(run, lambda: library.rows_state_reset(state))
    library.rows_state_free(state)


def test_the_library_that_is_checked_leaves_its_inputs_and_gives_the_new_state():
    wanted, state = Wanted(), [FIRST.copy(), FIRST * 0]
    outputs = [np.empty_like(FIRST) for _ in range(3)]
    open_library(built()._library)["main"](*given(6, 2), *state, *outputs)
    for got, right in zip(outputs, [wanted(*given(6, 2)), wanted.keys, wanted.values], strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-6)
    assert (state[0] == FIRST).all() and not state[1].any()
    open_library(built()._timed_library)["main"](*given(6, 2), *state, *outputs)
    np.testing.assert_array_equal(state[0], wanted.keys)


def test_a_state_that_is_read_both_before_and_after_is_not_updated_in_place():
    graph = graph_with(reads_old=True, count=3)
    assert [update.old.name for update in graph.row_updates] == ["values"]
    program = sp.Program()
    program._adopt(graph)
    assert "slice_scatter" in program.module.script()
