"""The code that only runs with a GPU, against a driver library that pretends to be one."""

import json
import os
import shutil
import subprocess

import pytest
from helpers import TESTS

import searchpolicy as sp
from measure.cuda.toolchain import find_compiler

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and find_compiler()), reason="needs cc and a CUDA compiler"
)
TUNE = (
    "-m",
    "searchpolicy",
    "tune",
    "matmul",
    "--shape",
    "32,32,32",
    "--target",
    "cuda",
    "--seed",
    1,
    "--json",
)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "versions").write_text("libcudart.so.13 { global: *; };")
    source, runtime = TESTS / "c" / "stand_in_driver.c", folder / "libcudart.so.13"
    subprocess.run(
        [
            "cc",
            "-shared",
            "-fPIC",
            source,
            f"-Wl,--version-script={folder / 'versions'}",
            "-o",
            runtime,
        ],
        check=True,
    )
    (folder / "libcuda.so.1").symlink_to(runtime)
    return folder


@pytest.fixture
def with_gpu(libraries, tmp_path):
    return os.environ | {
        "LD_LIBRARY_PATH": str(libraries),
        "STAND_IN_FAULT": str(tmp_path / "fault"),
    }


def report_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_local_gpu_is_detected_and_a_fault_costs_one_trial(python, with_gpu, tmp_path):
    (tmp_path / "fault").touch()
    report = report_of(python(*TUNE, "--trials", 4, env=with_gpu))
    assert (report["measured"], report["device"], report["failures"]) == (
        True,
        "Stand-in GPU",
        {"RUNTIME_DEVICE": 1},
    )
    assert "sm_86" in report["target"] and report["check"] == "float64:full, naive:full"
    (first, fault), *_ = sp.load_records(tmp_path / "tuning.jsonl")
    assert "ILLEGAL_ADDRESS" in fault.error_msg
    assert (
        first.task.hardware_params.max_threads_per_block,
        first.task.hardware_params.max_shared_memory_per_block,
    ) == (256, 16384)

    script = (
        "import numpy as np, tvm, searchpolicy as sp\n"
        "kernel = sp.load(sp.workloads.matmul(32, 32, 32), 'tuning.jsonl', 'cuda')\n"
        "kernel.export('op.so')\n"
        "for call in (kernel, tvm.runtime.load_module('op.so')['main']):\n"
        "    a, b, c = (tvm.runtime.tensor(np.ones((32, 32), 'f4'), tvm.cuda()) for _ in 'abc')\n"
        "    call(a, b, c)\n"
        "    print(c.numpy().min())\n"
        "print(kernel.run(a, b)[0].numpy().min())\n"
        "print(sp.load_library('op.so').run(a.numpy(), B=b.numpy())[0].min())\n"
        "kernel(a.numpy(), b, c)"
    )
    done = python("-c", script, env=with_gpu)
    assert done.stdout.split() == ["32.0"] * 4 and "A is on cpu" in done.stderr


@pytest.mark.slow
def test_a_machine_with_no_driver_measures_on_a_remote_gpu(cli, fleet, with_gpu):
    assert cli("tune", "matmul", "--shape", "32,32,32", "--target", "cuda", "--trials", 2)[0] == 0
    flags = ("--tracker", fleet.address, "--key", "gpu", "--json")
    with fleet.cli_server("gpu", with_gpu):
        status, out, err = cli("remeasure", "tuning.jsonl", *flags)
        assert (
            status == 0 and json.loads(out)["measured"] and "sm_86" in json.loads(out)["target"]
        ), err
        report = json.loads(cli(*TUNE[2:], "--trials", 2, *flags)[1])
    assert (report["measured"], report["device"], report["resumed_trials"]) == (
        True,
        "Stand-in GPU",
        2,
    )
    last, _ = list(sp.load_records("tuning.jsonl"))[-1]
    assert last.task.hardware_params.max_threads_per_block == 256


PROGRAM = """
import numpy as np, tvm, searchpolicy as sp
program, product, cache = sp.Program(), sp.workloads.matmul(32, 32, 32), sp.TimingCache()
x = program.input("x", (32, 32))
program.layer("cube", product, program.layer("square", product, x, x), x)
options = {"target": "cuda", "cache": cache, "editable": True, "on_miss": "default", "verbose": 0}
program.build(**options)
cache.set("cube", cache.show("cube")["tactics"][-1]["hash"])
built = program.build(**options)
assert len({layer["kernel"] for layer in built.layers}) == 2
x, y = (tvm.runtime.tensor(np.ones((32, 32), "float32"), tvm.cuda()) for _ in range(2))
built(x, y)
print(y.numpy().min(), y.numpy().max())
"""


def test_a_program_launches_each_layers_cubin_on_memory_of_the_device(python, with_gpu):
    done = python("-c", PROGRAM, env=with_gpu)
    assert done.stdout == "1024.0 1024.0\n", done.stderr


WEIGHTED = """
import numpy as np, tvm, searchpolicy as sp
from tvm import relax, te
x, builder = relax.Var("x", relax.TensorType((32, 32), "float32")), relax.BlockBuilder()
with builder.function("main", [x]):
    product = builder.add_func(te.create_prim_func(sp.workloads.matmul(32, 32, 32)), "product")
    for value in (2, 3):
        weight = relax.const(np.full((32, 32), value, "float32"))
        x = builder.emit(relax.call_tir(product, [x, weight], x.ty))
    builder.emit_func_output(x)
built = sp.Program(builder.get()).build(target="cuda", on_miss="default", verbose=0)
for _ in range(2):
    x, y = (tvm.runtime.tensor(np.ones((32, 32), "float32"), tvm.cuda()) for _ in range(2))
    built(x, y)
    print(y.numpy().min(), y.numpy().max())
"""


@pytest.mark.slow
def test_a_programs_weights_are_copied_to_the_device_once(python, with_gpu):
    done = python("-c", WEIGHTED, env=with_gpu | {"STAND_IN_TELLS_COPIES": "1"})
    assert done.stdout == "6144.0 6144.0\n" * 2, done.stderr
    assert done.stderr.count(f"copied {2 * 32 * 32 * 4}\n") == 1
