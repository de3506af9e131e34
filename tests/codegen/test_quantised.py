"""Products with quantised weights: scales outside their groups, and fields of bits as floats."""

import re

import numpy as np
import pytest
from helpers import best_estimated, result, runnable_targets, task_of
from tvm import te

import searchpolicy as sp
from searchpolicy import workloads
from searchpolicy.codegen.build import lower_state
from searchpolicy.tuning.search_task import make_task

WEIGHTS = ["W", "scales"]
ROWS, OUTPUTS, TERMS = 3, 37, 96


def untuned(tensors, target="llvm", constants=WEIGHTS):
    task = make_task(tensors, target, 1, None, constants)
    return sp.Kernel(task, (sp.MeasureInput(task, best_estimated(task)), result(1)))


@pytest.fixture(scope="module", params=runnable_targets()[:2])
def int4_kernel(request):
    return untuned(workloads.dense_int4(ROWS, OUTPUTS, TERMS), request.param)


def assert_as_written(kernel, x, codes, scales):
    fields = (codes + 8).astype("uint8")
    w = fields[:, ::2] | fields[:, 1::2] << 4
    (y,) = kernel.run(x, kernel.pack(w, "W"), kernel.pack(scales, "scales"))
    with np.errstate(all="ignore"):
        terms = x[:, None].astype(float) * (codes.astype("float32") * scales.repeat(32, 1))
        wanted, bound = terms.sum(-1), 1e-6 * np.abs(terms).sum(-1) + 1e-43
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(y[~finite], wanted[~finite])
    assert finite.any() and (np.abs(y[finite] - wanted[finite]) <= bound[finite]).all()


@pytest.mark.parametrize(
    "activation, scale",
    [
        (1, 1),
        (np.nan, 1),
        (np.inf, 1),
        (-np.inf, 0),
        (1, np.inf),
        (1, np.nan),
        (1e20, 1),  # Where its code is 0, it may not swamp the others.
        (3e38, 1e-30),  # Its product with a code overflows, but not that with a weight.
        (1e-30, 1e38),  # Here the weight does.
        (1e-42, 1e30),
    ],
)
def test_scaled_groups_give_what_their_terms_do(int4_kernel, activation, scale):
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(ROWS, TERMS)).astype("f4"), rng.integers(-8, 8, (OUTPUTS, TERMS))
    scales = rng.uniform(0.5, 1, (OUTPUTS, TERMS // 32)).astype("f4")
    codes[::5, 40] = 0
    if scale > 1:
        x[:, 32:64] *= np.float32(activation)
    x[1, 40], scales[slice(None) if scale < 1 else [3, -1], 1] = activation, scale
    assert_as_written(int4_kernel, x, codes, scales)


@pytest.mark.parametrize("dtype, bits", [("uint8", 2), ("int8", 4), ("uint16", 4), ("int32", 4)])
def test_every_field_of_a_word_is_read_with_its_zero_point(dtype, bits):
    count = 8 * np.dtype(dtype).itemsize // bits
    x, w = te.placeholder((32, 32), name="X"), te.placeholder((16, 32 // count), dtype, "W")
    zeros, k = te.placeholder((16,), "int8", "zeros"), te.reduce_axis((0, 32), "k")

    def element(t, n):
        field = (w[n, k // count].astype("int32") >> k % count * bits) & 2**bits - 1
        return te.sum(x[t, k] * (field - zeros[n].astype("int32")).astype("float32"), k)

    kernel = untuned([x, w, zeros, te.compute((32, 16), element, "Y")], constants=["W"])
    stored = np.random.default_rng(0).integers(256, size=(16, 4 * bits), dtype="uint8")
    points = np.linspace(-128, 127, 16).astype("int8")
    (y,) = kernel.run(np.eye(32, dtype="float32"), kernel.pack(stored.view(dtype), "W"), points)
    fields = (stored[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(16, 32)
    np.testing.assert_array_equal(y, fields.T - points)


@pytest.mark.parametrize("cpu, marker", [("haswell", r"vp?or"), ("skylake-avx512", "vperm")])
def test_a_weight_of_four_bits_is_neither_converted_nor_scaled_by_itself(cpu, marker):
    code = untuned(workloads.dense_int4(1, 256, 1024), f"llvm -mcpu={cpu}").source("asm")
    blocks = [b for b in re.split(r"^\.LBB\w+:|^\s+j\w+\s", code, flags=re.M) if "vfmadd" in b]
    fast = [b for b in blocks if re.search(marker, b) and not re.search("vcvtdq2ps|vmulps", b)]
    assert any(len(re.findall(marker, b)) == b.count("vfmadd") >= 8 for b in fast)


def test_cold_codes_that_are_read_once_are_fetched_a_page_ahead():
    dag = sp.ComputeDAG(workloads.dense_int8(1, 512, 1024))
    task = sp.SearchTask(compute_dag=dag, target="llvm", constants=WEIGHTS, cache="cold")
    text = str(lower_state(best_estimated(task), takes_packs=True))
    assert any("W_packed" in line and "4096" in line for line in re.findall(".*prefetch.*", text))


def test_a_kernel_packs_its_scales_where_a_block_of_groups_overhangs():
    task = task_of(workloads.dense_int8(3, 10, 120, 24))
    state, y = task.compute_dag.get_init_state(), 3
    t, n, k = state.stages[y].iters
    blocks, groups, terms = state.split(y, k, [3, 24])
    state.reorder(y, [blocks, t, groups, terms, n])
    state.accumulate(y, groups), state.vectorize(y, n), state.vector_unit(64)
    state.pack_ahead(y, 2)
    rng, out = np.random.default_rng(0), np.empty((3, 10), "float32")
    x, w, scales = (rng.integers(-8, 8, shape) for shape in ((3, 120), (10, 120), (10, 5)))
    built = sp.build(*task.compute_dag.apply_steps_from_state(state))
    built(x.astype("float32"), w.astype("int8"), scales.astype("float32"), out)
    np.testing.assert_array_equal(out, x @ (w * scales.repeat(24, 1)).T)
