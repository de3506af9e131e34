"""Direct convolutions: their first picks, and the transposition that writes their tiles back."""

import re

import numpy as np
import pytest
from helpers import best_estimated
from small_models import Maker
from tvm import te

import searchpolicy as sp
from searchpolicy.codegen.cpu.lowering.masking import masked, vector_loop
from searchpolicy.codegen.cpu.lowering.tir import CpuWriter
from searchpolicy.codegen.cpu.lowering.transposing import transposed
from searchpolicy.codegen.lowering.guards import guarded
from searchpolicy.codegen.lowering.statements import For, If, Scope, Store
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Load, Tensor, Var
from searchpolicy.trials.verification import verify_state

AVX2 = "llvm -mcpu=haswell"


def task_of(tensors, target=AVX2):
    hardware = sp.HardwareParams(1, target=target)
    dag = sp.ComputeDAG(tensors)
    return sp.SearchTask(
        compute_dag=dag, target=target, hardware_params=hardware, constants=["weight"]
    )


@pytest.mark.parametrize(
    ("rows", "lanes", "dtype"),
    [
        *((rows, 8, "float32") for rows in (2, 6, 13)),
        (3, 4, "float32"),
        (14, 16, "float32"),
        (5, 4, "float64"),
        (19, 8, "int16"),
        (7, 8, "int8"),
    ],
)
def test_a_block_is_transposed(rows, lanes, dtype):
    source, target = Tensor("source", (rows, lanes), dtype), Tensor("target", (lanes, rows), dtype)
    row, lane = Var("row", rows), Var("lane", lanes)

    def write(value):
        store = Store("target", (Load(target, (lane, row)),), (value,))
        return For((lane,), vector_loop(row, store))

    body = transposed("source", row, lane, Load(source, (row, lane)), write)
    function = sp.build(CpuWriter().prim_func(body, (source, target)))
    given = np.arange(rows * lanes).astype(dtype).reshape(rows, lanes)
    function(given, got := np.empty((lanes, rows), dtype))
    np.testing.assert_array_equal(got, given.T)


@pytest.mark.slow
def test_the_channels_are_the_innermost_terms_of_a_strided_convolution():
    tensors = sp.workloads.conv2d_bias_relu(1, 18, 18, 24, 48, 3, 2, 1)
    state = best_estimated(task := task_of(tensors, "llvm"))
    assert re.search(r"for rx .*\n *for rc\.1 ", str(state))
    assert verify_state(task, state).check


def test_a_grouped_convolution_shares_its_input_among_a_groups_filters():
    x, w = te.placeholder((96, 32, 34), name="x"), te.placeholder((120, 24, 3, 3), name="weight")
    c, r, s = map(te.reduce_axis, [(0, 24), (0, 3), (0, 3)], "crs")

    def element(f, y, z):
        return te.sum(x[f // 30 * 24 + c, y + 2 * r, z + s] * w[f, c, r, s], [c, r, s])

    state = best_estimated(task_of([x, w, te.compute((120, 28, 32), element, "y")]))
    assert 30 % int(re.search(r"unroll f\S* \(0,(\d+)\)", str(state))[1]) == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Schedules are made for")
def test_threads_divide_the_rows_of_a_models_images():
    m = Maker()
    y = m("Conv", m.input("x", [1, 72, 28, 28]), m.weight(216, 72, 1, 1))
    y = m("Conv", m("Relu", y), m.weight(216, 1, 5, 5), pads=[2] * 4, group=216)
    y = m("Conv", m("Relu", y), m.weight(8, 216, 1, 1))
    tasks, _ = sp.extract_tasks(m.model(y), target=AVX2, threads=2)
    (task,) = (
        task for task in tasks if task.compute_dag.definition.arguments[1].shape[1:] == (5, 5)
    )
    loops = re.search(r"parallel (\S+) ", str(best_estimated(task)))[1]
    assert "i2" in loops


def depthwise(rows, columns, channels, stride):
    """With the channels last, and its padding in a stage of its own."""
    x = te.placeholder((rows, columns, channels), name="x")
    w = te.placeholder((channels, 3, 3), name="weight")
    r, s = map(te.reduce_axis, [(0, 3), (0, 3)], "rs")

    def padded(y, z, c):
        inside = te.all(y >= 1, y <= rows, z >= 1, z <= columns)
        return te.if_then_else(inside, x[y - 1, z - 1, c], 0.0)

    pad = te.compute((rows + 2, columns + 2, channels), padded, "pad")

    def element(y, z, c):
        return te.sum(pad[y * stride + r, z * stride + s, c] * w[c, r, s], [r, s])

    shape = (-(-rows // stride), -(-columns // stride), channels)
    return [x, w, te.compute(shape, element, "conv")]


def test_a_depthwise_convolution_makes_no_padded_copy():
    assert "pad = " not in str(best_estimated(task_of(depthwise(56, 56, 48, 2))))


@pytest.mark.parametrize("shape", [(19, 17, 20, 1), (18, 21, 40, 2)])
@pytest.mark.slow
def test_its_borders_are_right_under_any_tile(shape):
    task = task_of(depthwise(*shape), "llvm")
    states = sp.SketchPolicy(task, seed=0).sample_initial_population()
    states = [s for s in states if "pad = " not in str(s) and "pack pad" not in str(s)][:4]
    assert len(states) == 4
    for state in states:
        assert verify_state(task, state).check


def test_a_short_row_that_may_also_overhang_is_stored_without_a_mask():
    source, target = Tensor("source", (57,), "float32"), Tensor("target", (5, 5), "float32")
    tile, lane = Var("tile", 5), Var("lane", 8)
    place = Affine.of(tile) * 14 + Affine.of(lane)
    store = Store("target", (Load(target, (tile, lane)),), (Load(source, (place.expr(),)),))
    row = vector_loop(
        lane, guarded([Affine((), 4) - Affine.of(lane), Affine((), 56) - place], store)
    )
    fitted = masked(row, 32, (source, target))
    (versions,), body = fitted.body, Scope((For((tile,), fitted),))
    assert isinstance(versions, If) and isinstance(versions.then, For)
    assert versions.then.pieces[0].extent == 5
    function = sp.build(CpuWriter().prim_func(body, (source, target)))
    function(np.arange(57, dtype="float32"), got := np.zeros((5, 5), "float32"))
    places = np.add.outer(14 * np.arange(5), np.arange(5))
    np.testing.assert_array_equal(got, places * (places < 57))
