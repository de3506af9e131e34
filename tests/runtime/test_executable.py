"""Kernels, programs and the libraries of both are run, bound and inspected in one way."""

import json

import numpy as np
import pytest
import tvm
from example_programs import scaled
from executables import TABLE, UNTUNED, counter, lookup, varying_dense
from helpers import TESTS, kernel_of
from pinned_dense import BIAS, W, X, taking
from tvm import te

import searchpolicy as sp
from measure.compiler import compile_function
from searchpolicy.runtime.manifest import read_manifest

IDS, ONES = np.arange(64, dtype="int32") % 6, np.ones((64, 512), "float32")
both_ways = pytest.mark.parametrize("way", ["built", "loaded"])


def with_library(executable, tmp_path_factory):
    executable.export(path := tmp_path_factory.mktemp("exported") / "op.so", name="op")
    return {"built": executable, "loaded": sp.load_library(path), "path": path}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return with_library(lookup(), tmp_path_factory)


@pytest.fixture(scope="module")
def counters(tmp_path_factory):
    return with_library(counter(), tmp_path_factory)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return with_library(taking("0:4,1:4,1:4,0:4"), tmp_path_factory)


@pytest.fixture(scope="module")
def varying(tmp_path_factory):
    return with_library(varying_dense(), tmp_path_factory)


@both_ways
def test_run_takes_inputs_by_position_or_name_and_makes_new_arrays(programs, way):
    run, strided = programs[way].run, np.ones((512, 64), "float32").T
    results = [run(IDS, ONES), run(IDS, x=strided), run(x=ONES, ids=IDS)]
    for (y,) in results:
        assert type(y) is np.ndarray and (y == TABLE[IDS] + 1).all()
    assert not np.shares_memory(results[0][0], results[1][0])


@both_ways
@pytest.mark.parametrize(
    ("inputs", "by_name", "words"),
    [
        ((IDS,), {}, "missing: x"),
        ((), {}, "missing: ids, x"),
        ((IDS,), {"x": ONES, "idz": IDS}, "no input 'idz'.*ids"),
        ((IDS, ONES), {"y": ONES}, "no input 'y'"),
        ((IDS, ONES), {"ids": IDS}, "ids is given twice"),
        ((IDS, ONES, ONES), {}, r"only the inputs \(ids, x\), but got 3"),
        ((IDS[1:], ONES), {}, r"ids has the shape \(63,\), but must have \(64,\)"),
        ((IDS.astype("int64"), ONES), {}, "ids has the dtype int64, but must have int32"),
        ((IDS.tolist(), ONES), {}, "ids must be a NumPy, torch or DLPack array, not list"),
        ((IDS + 1, ONES), {}, "of size 6"),
    ],
)
def test_run_names_what_is_wrong(programs, way, inputs, by_name, words):
    with pytest.raises(sp.ArgumentError, match=words):
        programs[way].run(*inputs, **by_name)


def test_run_takes_scalars_odd_names_and_an_output_that_comes_first():
    a, b = te.placeholder((), name="same"), te.placeholder((2,), name="same")
    c = te.placeholder((2,), "bool", "self")
    y = te.compute((2,), lambda i: te.if_then_else(c[i], a(), b[i]))
    kernel, data = kernel_of([y, a, b, c]), (np.float32(7), np.ones(2, "float32"))
    assert kernel.run(*data, self=np.array([True, False]))[0].tolist() == [7, 1]
    with pytest.raises(sp.ArgumentError, match="Several inputs are called same"):
        kernel.run(same=data[0])
    with pytest.raises(sp.ArgumentError, match="self has the dtype uint8"):
        kernel.run(*data, np.ones(2, "uint8"))


@both_ways
def test_run_takes_a_constant_raw_or_packed_but_not_in_another_layout(kernels, way):
    kernel = kernels[way]
    assert (kernel.layouts, kernel.packed_shapes) == ({"W": "0:4,1:4,1:4,0:4"}, {1: (4, 4, 4, 4)})
    for weights in (W, kernel.pack(W), kernels["built"].pack(W)):
        np.testing.assert_allclose(kernel.run(X, weights, BIAS)[0], X @ W.T + BIAS, rtol=1e-5)
    with pytest.raises(sp.ArgumentError, match="is a pack of W in the layout 1:4"):
        kernel.run(X, taking("1:4,0:4,1:4,0:4").pack(W), BIAS)
    with pytest.raises(sp.ArgumentError, match=r"W has the shape \(15, 16\), but must have \(16,"):
        kernel.run(X, W[1:], BIAS)


def test_a_kernels_library_is_checked_and_bound_under_either_name(kernels):
    library, y = kernels["loaded"], np.empty((4, 16), "float32")
    library.bind(X, pack := library.pack(W), BIAS, y)()
    np.testing.assert_allclose(y, X @ W.T + BIAS, rtol=1e-5)
    for call in (library, library["op"], library["main"], library.bind):
        with pytest.raises(sp.ArgumentError, match="overlaps X"):
            call(y, pack, BIAS, y)
    with pytest.raises(sp.UsageError, match="linked already"):
        library.export(kernels["path"].with_name("again.so"))


@both_ways
def test_outputs_follow_the_size_that_varies(varying, way):
    rng, run = np.random.default_rng(0), varying[way].run
    x, w, bias = (rng.random(shape, "float32") for shape in ((10, 16), (32, 16), (32,)))
    for rows in (2, 5, 9):
        y, half = run(x[:rows], w, bias)
        np.testing.assert_allclose(y, x[:rows] @ w.T + bias, rtol=1e-5)
        np.testing.assert_allclose(half, bias[0] + np.arange((rows + 1) // 2 + 2), rtol=1e-6)
    for bad, words in [(x, "from 2 to 9"), (x[:1], "from 2 to 9"), (x[0], r"must have \(T, 16\)")]:
        with pytest.raises(sp.ArgumentError, match=words):
            run(bad, w, bias)


@both_ways
def test_run_carries_state_and_changes_an_input_in_place(counters, way):
    model, ids, x = counters[way], np.zeros(1, "int32"), np.ones(4, "float32")
    model.reset()
    assert [model.run(x, ids)[0][0] for _ in range(2)] == [11, 13] and x[0] == 4
    with pytest.raises(sp.ArgumentError, match="contiguous"):
        model.run(np.ones(8, "float32")[::2], ids)
    with pytest.raises(sp.ArgumentError, match="x is an output, but overlaps ids"):
        model.run(x, x[:1].view("int32"))
    model.reset()
    assert model.run(x, ids)[0][0] == 14


def test_each_load_has_a_state_of_its_own(counters):
    first, second = (sp.load_library(counters["path"]) for _ in range(2))
    ids = np.zeros(1, "int32")
    totals = [each.run(np.ones(4, "float32"), ids)[0][0] for each in (first, first, second)]
    assert totals == [11, 12, 11]


def test_a_literal_is_left_out_or_has_its_value(counters):
    model, ids, x = counters["built"], np.zeros(1, "int32"), np.zeros(4, "float32")
    model.reset()
    assert model.run(x, 3, ids) == model.run(x, step=3, ids=ids) == model.run(x, 3, ids=ids) == [10]
    model(x, 3, ids, y := np.empty(1, "float32"))
    for call in (
        lambda: model.run(x, 4, ids),
        lambda: model.run(x, ids, step=4),
        lambda: model(x, 4, ids, y),
        lambda: model.bind(x, 4, ids, y),
    ):
        with pytest.raises(sp.ArgumentError, match="step is 4, but the model was made for 3"):
            call()


@both_ways
def test_what_changes_anything_is_no_torch_operator(counters, way):
    with pytest.raises(sp.UsageError, match="changes x, total, which an operator must not"):
        counters[way].as_torch_op()


def test_a_name_may_be_any_kind_of_string(tmp_path):
    program = sp.Program()
    program.layer(np.str_("twice"), scaled, program.input(np.str_("x"), (4,)), 2)
    program.build(**UNTUNED).export(tmp_path / "op.so")
    assert sp.load_library(tmp_path / "op.so").run(x=np.ones(4, "float32"))[0].tolist() == [2] * 4


def test_tvm_alone_finds_a_named_program_under_main_too(programs):
    module = tvm.runtime.load_module(str(programs["path"]))
    for name in ("op", "main"):
        module[name](IDS, ONES, y := np.empty_like(ONES))
        assert (y == TABLE[IDS] + 1).all()


def test_inspect_lists_a_kernels_schedules(cli, kernels, varying):
    (layer,) = sp.inspect(kernels["path"])
    assert [layer] == kernels["built"].layers and layer["seconds"] == kernels["built"].seconds
    status, out, _ = cli("inspect", varying["path"])
    assert status == 0 and "at T = 4" in out and "at T = 9" in out and "None" not in out


def test_the_run_command_takes_any_library(cli, varying, programs):
    x, w, bias = (np.ones(shape, "float32") for shape in ((3, 16), (32, 16), (32,)))
    names = [argument.name for argument in varying["built"].manifest.arguments]
    np.savez("in.npz", **dict(zip(names, (x, w, bias), strict=False)))
    quick = ("run", varying["path"], "--time", 0.001)
    assert cli(*quick, "--inputs", "in.npz", "--outputs", "out.npz")[0] == 0
    with np.load("out.npz") as saved:
        assert saved[names[3]].tolist() == [[17] * 32] * 3 and saved["half"].shape == (4,)
    assert "random inputs at T = 9" in cli(*quick)[1]
    assert "a kernel has none" in cli(*quick, "--profile")[2]
    report = json.loads(cli("run", programs["path"], "--time", 0.001, "--profile", "--json")[1])
    assert [layer["layer"] for layer in report["layers"]] == ["rows", "y"]


def test_a_kernel_from_before_manifests_still_loads(tmp_path):
    kernel = taking("plain")
    compile_function(kernel.func, {"kind": "llvm"}).export_library(str(tmp_path / "old.so"))
    library = sp.load_library(tmp_path / "old.so")
    library(X, kernel.pack(W), BIAS, y := np.empty((4, 16), "float32"))
    library.reset()
    np.testing.assert_allclose(y, X @ W.T + BIAS, rtol=1e-5)
    with pytest.raises(sp.UsageError, match="earlier release"):
        library.run(X, W, BIAS)


def test_the_manifest_of_version_2_is_read_and_a_newer_one_is_refused(tmp_path):
    text, path = (TESTS / "fixtures" / "manifest-v2.json").read_bytes().strip(), tmp_path / "op.so"
    path.write_bytes(b"\x7fELF" + text + b"\0")
    manifest = read_manifest(path)
    assert (manifest.function, manifest.sizes) == ("op", {"T": (2, 9)})
    assert manifest.encode() == text + b"\0"
    for old, new, words in [
        (b'"version": 2', b'"version": 4', "newer searchpolicy"),
        (b'"floordiv"', b'"pow"', "damaged"),
    ]:
        path.write_bytes(b"\x7fELF" + text.replace(old, new) + b"\0")
        with pytest.raises(sp.UsageError, match=words):
            sp.load_library(path)
