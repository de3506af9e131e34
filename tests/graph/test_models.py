"""Importing, tuning, applying and shipping whole models."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import small_models
import tvm
from small_models import Maker, convnet, encoder, expected, perceptron, saved
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import searchpolicy as sp
from measure.cuda.toolchain import find_compiler
from searchpolicy.apps.cli.main import main
from searchpolicy.graph.models import layout_choice
from searchpolicy.graph.passes import pipeline as forms
from searchpolicy.graph.tactics.compiler import TacticCompiler

IMAGE = np.random.default_rng(1).standard_normal((2, 3, 6, 6), "float32")
SHAPES = {"image": IMAGE.shape}
UNTUNED = {"on_miss": "default", "verbose": 0}


def assert_computes(built, model, **inputs):
    wanted = expected(model, **inputs)
    outputs = [np.full_like(array, np.nan) for array in wanted]
    built(*inputs.values(), *outputs)
    for got, want in zip(outputs, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with net.onnx and image.npz, and what `tune` made of them."""
    folder = tmp_path_factory.mktemp("tuned")
    saved(convnet(), folder / "net.onnx")
    np.savez(folder / "image.npz", image=IMAGE)
    with pytest.MonkeyPatch.context() as patch, open(folder / "report", "w") as report:
        patch.chdir(folder)
        patch.setattr("sys.stdout", report)
        assert not main(
            [
                "tune",
                "net.onnx",
                "--inputs",
                "image.npz",
                "--trials",
                "8",
                "--log",
                "net.jsonl",
                "--json",
            ]
        )
    return folder


def test_tune_reports_the_whole_models_time_and_check(tuned):
    report = json.loads((tuned / "report").read_text())
    assert (report["trials"], report["measured"], report["verified"]) == (8, True, True)
    assert report["best_s"] > 0 and report["max_error"] < 1e-5 and report["untuned"] == []
    names = [layer["layer"] for layer in sp.inspect(tuned / "net.so")]
    assert names == ["conv2d_1", "conv2d_2", "conv2d_3", "mean_1", "matmul_1"]


def test_the_library_runs_without_searchpolicy(tuned, python):
    script = (
        "import sys; sys.modules['searchpolicy'] = sys.modules['measure'] = None\n"
        "import numpy as np, tvm_ffi\n"
        f"image, scores = np.load('{tuned}/image.npz')['image'], np.zeros((2, 5), 'f4')\n"
        f"tvm_ffi.load_module('{tuned}/net.so')['main'](image, scores)\n"
        "print(scores.tolist())"
    )
    done = python("-c", "import tvm.runtime\n" + script)
    assert done.returncode == 0, done.stderr
    wanted = expected(convnet(), image=IMAGE)[0]
    np.testing.assert_allclose(json.loads(done.stdout), wanted, rtol=1e-4, atol=1e-5)


def test_run_times_the_library_and_its_layers(tuned, cli):
    flags = ("--inputs", tuned / "image.npz", "--outputs", "out.npz", "--time", 0.02, "--profile")
    report = json.loads(cli("run", tuned / "net.so", *flags, "--json")[1])
    assert (
        report["median_s"] > 0
        and [layer["seconds"] > 0 for layer in report["layers"]] == [True] * 5
    )
    wanted = expected(convnet(), image=IMAGE)[0]
    np.testing.assert_allclose(np.load("out.npz")["scores"], wanted, rtol=1e-4, atol=1e-5)
    np.savez("wrong.npz", image=IMAGE[:1])
    status, _, err = cli("run", tuned / "net.so", "--inputs", "wrong.npz")
    assert status == 2 and "float32[2, 3, 6, 6]" in err


def test_tasks_are_distinct_fused_layers_with_counts():
    tasks, counts = sp.extract_tasks(convnet(), "llvm", shapes=SHAPES)
    assert [task.desc for task in tasks] == ["conv2d_1", "conv2d_2", "mean_1", "matmul_1"]
    assert counts == [1, 2, 1, 1]
    # Batch norm has become the weights and a bias.
    assert len(tasks[1].constants) == 2 == len(tasks[1].compute_dag.definition.inputs) - 1


def test_history_is_applied_and_layers_without_a_record_are_listed(tuned, capsys):
    model = sp.import_model(convnet(), SHAPES)
    tasks, _ = sp.extract_tasks(model)
    lacking = tasks[1].workload_key
    records = [r for r in sp.load_records(tuned / "net.jsonl") if r[0].task.workload_key != lacking]
    with sp.ApplyHistoryBest(records) as history:
        assert sp.DispatchContext.current is history and history.query("llvm", lacking) is None
        best, _ = sp.load_best_record(tuned / "net.jsonl", tasks[0].workload_key)
        with sp.ApplyHistoryBest([]) as inner:
            state = inner.query("llvm", tasks[0].workload_key)
            assert state.transform_steps == best.state.transform_steps
            built = model.build()
    assert sp.DispatchContext.current.query("llvm", tasks[0].workload_key) is None
    assert built.untuned == ["conv2d_2", "conv2d_3"] and "conv2d_3" in capsys.readouterr().out
    assert_computes(built, convnet(), image=IMAGE)


def test_a_miss_is_sampled(small_task):
    asked = (small_task.target, small_task.workload_key, True, small_task.compute_dag, "f")
    assert sp.ApplyHistoryBestOrSample([]).query(*asked).transform_steps
    assert sp.ApplyHistoryBestOrSample([]).query(*asked[:2], False) is None


@pytest.mark.filterwarnings("error:.*default schedule")
def test_the_relax_pass_fits_a_users_pipeline(tuned):
    module = from_onnx(convnet(), {"image": [*IMAGE.shape]})
    pipeline = tvm.transform.Sequential([sp.apply_tuning(tuned / "net.jsonl")])
    module = pipeline(module)
    assert any(f.attrs.get("tirx.is_scheduled") for f in module.functions.values())
    assert "R.nn.conv2d" not in module["main"].script()
    executable = tvm.compile(module, sp.Target("llvm"))
    got = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(IMAGE))
    np.testing.assert_allclose(got.numpy(), expected(convnet(), image=IMAGE)[0], 1e-4, 1e-5)


def test_an_encoder_with_two_outputs_needs_no_tuning():
    built = sp.import_model(encoder(), {"ids": "1x8"}).build(**UNTUNED)
    assert built.check and built.untuned == [layer["layer"] for layer in built.layers]
    assert_computes(built, encoder(), ids=np.arange(3, 19, 2)[None])


@pytest.mark.slow
def test_a_blocked_layout_is_right_and_its_cache_is_recognised():
    cache = sp.TimingCache()
    sp.import_model(convnet(), SHAPES, layout="blocked").build(cache=cache, **UNTUNED)
    built = sp.import_model(convnet(), SHAPES).build(cache=cache, on_miss="error", verbose=0)
    assert built.layout == "blocked" and {layer["origin"] for layer in built.layers} == {"cache"}
    assert_computes(built, convnet(), image=IMAGE)


@pytest.mark.parametrize(("ratio", "layout"), [(0.5, "blocked"), (0.99, "channels-last")])
def test_the_layout_that_is_clearly_faster_wins(monkeypatch, ratio, layout):
    graphs = sp.import_model(convnet(), SHAPES)._graphs
    blocked = graphs["blocked"].layers
    monkeypatch.setattr(
        layout_choice, "_default_seconds", lambda compiler, layer: ratio if layer in blocked else 1
    )
    compiler = TacticCompiler(sp.BuildOptions(), graphs["channels-last"])
    assert layout_choice.faster_layout(graphs, compiler, np.inf) == (layout, pytest.approx(ratio))


def test_a_fault_in_the_rewriting_fails_the_check_of_the_whole(monkeypatch):
    def spoilt(network):
        return replace(network, constants={t: 1.01 * c for t, c in network.constants.items()})

    monkeypatch.setattr(forms, "fold_scales", spoilt)
    with pytest.raises(sp.TuningError, match="On ordinary inputs, the model disagrees with ONNX R"):
        sp.import_model(perceptron(8)).build(**UNTUNED)


def test_the_hunter_builds_a_model(cli):
    saved(perceptron(8), "net.onnx")
    status, out, err = cli("debug", "build", "net.onnx", "--until", 1)
    assert status == 0 and "it agrees with the naive build" in out, err


@pytest.mark.skipif(not (find_compiler() and shutil.which("g++")), reason="needs NVRTC and g++")
def test_a_cuda_model_compiles_with_no_gpu(cli):
    saved(perceptron(), "net.onnx")
    status, out, err = cli("tune", "net.onnx", "--target", "cuda", "--json")
    assert status == 0, err
    report = json.loads(out)
    assert (report["measured"], report["best_s"]) == (False, None)
    assert "has not run" in report["check"] and len(sp.inspect("net.so")) == 2


@pytest.mark.slow
def test_a_torch_model_is_imported():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU()), torch.randn(4, 8)
    built, y = (
        sp.import_model(torch.export.export(module, (x,))).build(**UNTUNED),
        torch.empty(4, 16),
    )
    built(x, y)
    torch.testing.assert_close(y, module(x))


def _unsupported():
    m = Maker()
    return m.model(m("Frobnicate", m.input("x", [2]), name="odd")).SerializeToString()


WHOLE = convnet(8).SerializeToString()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (WHOLE, "", "--input image=1x3x6x6"),
        (WHOLE, "--input imag=1x3x6x6", "Did you mean 'image'"),
        (WHOLE, "--input image=1x4x6x6", "is batchx3x6x6, not 1x4x6x6"),
        (WHOLE, "--input image=0x3x6x6", "all its outputs are empty"),
        (WHOLE, "--shape 1,2", "--input NAME=SHAPE"),
        (WHOLE, "--inputs net.onnx", "not an .npz file"),
        (WHOLE, "--input image=1x3x6x6 --trials 2", "4 distinct layers"),
        (WHOLE[: len(WHOLE) // 2], "", "net.onnx is damaged"),
        (b"", "", "net.onnx is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "", "Git LFS pointer"),
        (_unsupported(), "", "'Frobnicate' (at 'odd')"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(cli, tmp_path, content, flags, message):
    (tmp_path / "net.onnx").write_bytes(content)
    status, _, err = cli("tune", "net.onnx", *flags.split())
    assert status == 2 and message in err


def test_weights_in_a_file_of_their_own_are_read(tmp_path):
    path = tmp_path / "net.onnx"
    onnx.save(small_models.perceptron(), path, save_as_external_data=True, location="weights")
    assert len(sp.import_model(path).graph.constants) == 2
    (tmp_path / "weights").unlink()
    with pytest.raises(sp.UsageError, match="keeps apart"):
        sp.import_model(path)


def test_the_winner_in_the_model_is_applied_until_its_layer_is_searched_further(tuned, tmp_path):
    log = shutil.copy(tuned / "net.jsonl", tmp_path)
    measured, won = next(r for r in sp.load_records(log) if r[1].in_model)
    key = measured.task.workload_key
    other = next(
        m for m, r in sp.load_records(log) if m.task.workload_key == key and not r.in_model
    )
    quicker = sp.MeasureResult([1e-10], 0, "", 0, 0, check="x", device=won.device, confirmed=True)
    sp.save_records(log, [other, measured], [quicker, won])
    assert sp.load_best_record(log, key)[1].in_model
    quicker.timestamp = won.timestamp + 1
    sp.save_records(log, [other], [quicker])
    assert sp.load_best_record(log, key)[1].mean_cost == 1e-10


@pytest.mark.parametrize("rows", [12, 19])
@pytest.mark.slow
def test_winograd_and_prefetched_weights_give_the_convolution(rows):
    model, cold = small_models.wide_convolution(rows), sp.LocalRunner(enable_cpu_cache_flush=True)
    built = sp.import_model(model).build(runner=cold, **UNTUNED)
    assert any("winograd" in layer["kernel"] for layer in built.layers)
    assert "prefetch" in built.source("conv2d_1")
    x, got = (
        np.random.default_rng(0).random((1, 128, rows, 10), "float32"),
        np.empty((1, 128, rows, 10), "float32"),
    )
    built(x, got)
    np.testing.assert_allclose(got, expected(model, x=x)[0], atol=1e-4)
