"""Several sizes that vary at run time, and sums of them."""

import json
import zlib

import numpy as np
import pytest
import tvm
from helpers import state_of
from tvm import te
from varying_operators import OF_SEVERAL, Walled, attention, check, random_call

import searchpolicy as sp
from searchpolicy.codegen.cpu.lowering.functions import lower, lower_varying
from searchpolicy.codegen.cpu.lowering.program import CpuProgram
from searchpolicy.codegen.lowering.statements import stores
from searchpolicy.graph.backends.applied import Applied
from searchpolicy.ir.definition.sizing import Sizing, with_sizing
from searchpolicy.ir.schedule import insertion
from searchpolicy.ir.schedule.bounds import with_ranges
from searchpolicy.ir.schedule.loops import PARALLEL, UNROLL, VECTORIZE
from searchpolicy.records.check import Check, Ranges
from searchpolicy.tasks.device import Device
from searchpolicy.tuning.varying import Family

SIZES = {"P": (0, 39), "T": (1, 9), "P + T": (1, 40)}


def scores(T, P):
    """P is no dimension, and may be 0."""
    q, k = te.placeholder((T, 8), name="Q"), te.placeholder((P + T, 8), name="K")
    d = te.reduce_axis((0, 8), "d")
    return [q, k, te.compute((T, P + T), lambda t, s: te.sum(q[t, d] * k[s, d], d), "Y")]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    log = tmp_path_factory.mktemp("several") / "log.jsonl"
    return sp.tune(scores, log=log, sizes=SIZES, trials=1, seed=1, verbose=0), log


def test_one_kernel_serves_every_point(tuned):
    kernel, rng = tuned[0], np.random.default_rng(0)
    assert list(kernel.times) == ["T = 1, P = 39", "T = 9, P = 31"] and kernel.sizes == SIZES
    assert Ranges((2, 0), (9, 39)) in Check.parse(str(kernel.check))
    for rows in range(1, 10):
        for total in range(rows, 41):
            q, k = (rng.random((n, 8), "float32") for n in (rows, total))
            np.testing.assert_allclose(kernel.run(q, k)[0], q @ k.T, rtol=1e-5)


def test_the_check_has_the_ends_of_each_range(tuned):
    points = [point for winner in tuned[0].winners for point in winner.awkward_points()]
    assert {0, 39} <= {p["P"] for p in points} and {1, 2, 9} <= {p["T"] for p in points}
    assert all(p["P"] + p["T"] <= 40 for p in points)


@pytest.mark.parametrize(
    "rows, total, words",
    [(10, 20, "T must be from 1 to 9"), (5, 4, "P must be from 0 to 39"), (5, 41, "at most 40")],
)
def test_a_point_out_of_range_is_an_error(tuned, rows, total, words):
    kernel = tuned[0]
    arrays = [np.ones(shape, "float32") for shape in ((rows, 8), (total, 8), (rows, total))]
    with pytest.raises(sp.ArgumentError, match=words):
        kernel(*arrays)
    with pytest.raises(ValueError, match=words):
        kernel.module["main"](*arrays)


def test_it_loads_with_nothing_run(tuned, monkeypatch):
    kernel, log = tuned
    monkeypatch.setattr("measure.local.KernelRunner.ask", None)
    assert sp.load(scores, log, sizes=SIZES).times == pytest.approx(kernel.times, 1e-4)


@pytest.mark.parametrize(
    "what, words",
    [
        (lambda T, P: sp.workloads.matmul(T, P, 4), "P must be at least 1, and may be 0"),
        (lambda T, P: sp.workloads.matmul(T, 4, 4), "No argument has a dimension of the size P"),
        (lambda T, P: sp.workloads.matmul(T, 4 if P == 0 else 5, 4), "Python cannot test P"),
    ],
)
def test_mistakes_are_named(what, words):
    with pytest.raises(sp.DefinitionError, match=words):
        sp.tune(what, sizes=SIZES, trials=1)


@pytest.mark.slow
def test_the_command_line_takes_several(cli):
    flags = ("matmul", "--shape", "K=8", "--size", "N=2:9", "--size", "M=1:20")
    status, out, err = cli("tune", *flags, "--trials", 1, "--json")
    assert status == 0 and json.loads(out)["verified"], err
    assert cli("verify", *flags)[0] == 0 and " from 2 to 9" in cli("show", *flags)[1]
    assert cli("export", *flags, "-o", "op.so")[0] == 0
    a, b, y = (np.ones(shape, "float32") for shape in ((3, 8), (8, 17), (3, 17)))
    tvm.runtime.load_module("op.so")["main"](a, b, y)
    assert (y == 8).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_SEVERAL)
def test_random_schedules_are_right_and_stay_inside_at_any_point(name):
    assert check(name, zlib.crc32(name.encode()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decoder", "long sum"])
def test_a_reduction_over_a_size_is_shared_among_threads(name, monkeypatch):
    factored, right = [], insertion._bounds_of_terms
    monkeypatch.setattr(insertion, "_bounds_of_terms", lambda *a: factored.append(a) or right(*a))
    assert check(name, 2, schedules=3, cache="cold") and factored


def test_a_query_reads_a_cold_cache_in_place_and_by_positions():
    what = attention(*map(te.var, "BTP"))
    dag = sp.ComputeDAG(what, Sizing.of({"B": 2, "T": 1, "P": 127}))
    task = sp.SearchTask(compute_dag=dag, target="llvm")
    task = task.on(Device.of("llvm", 2, "cold"))
    for space in sp.SketchPolicy(task, sp.RandomModel(), seed=0).spaces:
        stages = {stage.name: stage for stage in space.sketch.stages}
        dots, parts = stages["dots"], stages["mixed.rf"]
        assert dots.axes_of(dots.iters[0].uid) == {dots.compute.axes[-1]} and dots.reduces_in_lanes
        assert dots.iters[0].annotation == parts.iters[0].annotation == PARALLEL


def test_scratch_memory_follows_the_sizes_of_a_call():
    sizing = Sizing.of({"B": (1, 32), "T": (1, 512), "P": (0, 8191)}, True)
    dag = sp.ComputeDAG(attention(*map(te.var, "BTP")), sizing)
    state = dag.get_init_state()
    dots = next(n for n, stage in enumerate(state.stages) if stage.name == "dots")
    state.pack(dots, 1)
    function = Walled(lower_varying(sizing, dag.definition, {sizing["T"]: state.state_object}))
    small = with_sizing(dag.definition, sizing.at({"B": 1, "T": 9, "P": 0}))
    arrays, expected = random_call(small, np.random.default_rng(0))
    function(*arrays)
    np.testing.assert_allclose(arrays[-1].reshape(-1), expected.data, atol=1e-4)
    assert 0 < function.largest < 16 << 10


def test_the_scratch_memory_that_is_reported_is_that_of_the_tops():
    sizing = Sizing.of({"T": (1, 100), "S": (1, 1008)})
    x = te.placeholder((te.var("T"), te.var("S")))
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2)
    plus_first_row = te.compute(x.shape, lambda i, j: doubled[i, j] + doubled[0, j])
    state = sp.ComputeDAG([x, plus_first_row], sizing).init_state
    assert Applied(lower(state), state, "", state).scratch_bytes(2) == 100 * 1008 * 4


def test_only_a_batch_is_tuned_at_two():
    sizing = Sizing.of({"B": (1, 8), "T": (1, 32), "P": (0, 31)}, may_be_empty=True)
    family = Family(OF_SEVERAL["padded image"](*map(te.var, "BTP")), sizing, None)
    assert family.parts[-1].point == {"P": 31, "B": 2, "T": 32}


def tiled(rows, columns, sizes):
    """The program of a product with a tile of 6 rows and two vectors."""
    dag = sp.ComputeDAG(sp.workloads.matmul(rows, columns, 8), Sizing.of(sizes))
    state = dag.get_init_state()
    i, j, k = state.stages[2].iters
    (i0, i1), (j0, j1, lanes) = state.split(2, i, [6]), state.split(2, j, [2, 8])
    state.reorder(2, [i0, j0, k, i1, j1, lanes])
    state.accumulate(2, k)
    state.unroll(2, i1)
    state.unroll(2, j1)
    state.vectorize(2, lanes)
    return CpuProgram(with_ranges(state.state_object)).body()


def test_versions_of_a_tile_add_up_and_are_few_where_the_axis_is_long():
    def versions(rows, columns, **sizes):
        return sum(store.name.endswith("_init") for store in stores(tiled(rows, columns, sizes)))

    T, S = te.var("T"), te.var("S")
    assert versions(T, 32, T=(2, 99)) == 6
    assert versions(T, S, T=(2, 99), S=(1, 99)) == 7
    assert versions(T, 32, T=(200, 999)) == 2
    assert versions(12 * T, 32, T=(1, 99)) == 1


def test_no_loop_that_grows_is_unrolled_or_a_vector():
    x = te.placeholder((3, te.var("T"), te.var("S")))
    what = [x, te.compute(x.shape, lambda *at: x(*at) + 1)]
    dag = sp.ComputeDAG(what, Sizing.of({"T": 2, "S": 2}))
    task = sp.SearchTask(compute_dag=dag, target="llvm")
    rng = np.random.default_rng(0)
    for space in sp.SketchPolicy(task, sp.RandomModel(), seed=0).spaces:
        space.repair(rows := space.sample(20, rng), rng)
        for stage in (state_of(task, space, row).stages[-1] for row in rows):
            marked = [it for it in stage.iters if it.annotation in (UNROLL, VECTORIZE)]
            assert marked and not any(stage.grows(it.uid) for it in marked)
