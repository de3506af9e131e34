import re
import shutil
import subprocess

import pytest
from helpers import TESTS, inner_loops, options, result

import searchpolicy as sp

TARGET = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+neon -num-cores=2"


@pytest.fixture(scope="module")
def kernel():
    task = sp.SearchTask(func="matmul", args=(64, 64, 64), target=TARGET)
    policy = sp.SketchPolicy(task, sp.AnalyticModel(), seed=1)
    states = policy.evolutionary_search(policy.sample_initial_population(), 100)
    state = next(state for state in states if "accumulate" in str(state))
    return sp.Kernel(task, (sp.MeasureInput(task, state), result(1, estimate=True)))


def test_tiles_are_sized_for_neon(kernel):
    assert kernel.state.stages[-1].iters[-1].range.extent == 4
    assert "fmla" in kernel.source("asm") and ".4s" in kernel.source("asm")


def first_pick(*shape):
    task = sp.SearchTask(func="matmul", args=shape, target=TARGET)
    policy = sp.SketchPolicy(task, sp.AnalyticModel(), {"eps_greedy": 0}, seed=1)
    return sp.Kernel(
        task, (sp.MeasureInput(task, *policy.first_picks(1)), result(1, estimate=True))
    )


def test_the_first_pick_fills_neons_registers_and_multiplies_by_lane():
    loops = inner_loops(first_pick(613, 397, 751).source("asm"))
    largest = max(loops, key=lambda body: body.count("fmla"))
    assert len(set(re.findall(r"fmla\s+(v\d+)", largest))) >= 20
    assert 2 * len(re.findall(r"fmla.*\.s\[\d\]", largest)) > largest.count("fmla")
    assert not any(re.search(r"\sst[rp]\s", body) for body in loops)


def test_it_is_not_run_on_another_architecture(kernel):
    with pytest.raises(sp.TargetError, match="cannot run on the .* RPC"):
        kernel.task.tune(options(1))


needs_qemu = pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu-user and gcc-aarch64-linux-gnu",
)


@needs_qemu
@pytest.mark.parametrize(
    "shape", [(50, 67, 45), pytest.param((3, 205, 90), marks=pytest.mark.slow)]
)
def test_a_first_pick_with_remainders_is_right_under_qemu(shape, tmp_path):
    first_pick(*shape).export(tmp_path / "libop.so", standalone=True)
    sizes = [f"-D{name}={size}" for name, size in zip("NMK", shape, strict=True)]
    flags = ["-I.", "-L.", "-lop", "-Wl,-rpath,$ORIGIN"]
    caller = TESTS / "c" / "call_product.c"
    subprocess.run(["aarch64-linux-gnu-gcc", caller, *sizes, *flags], cwd=tmp_path, check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "a.out"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "0 wrong\n"


@needs_qemu
def test_it_runs_under_qemu(kernel, tmp_path):
    kernel.export(tmp_path / "op.so")
    (built,) = sp.LocalBuilder().build([sp.MeasureInput(kernel.task, kernel.state)])
    caller = TESTS / "c" / "call_matmul.c"
    subprocess.run(
        ["aarch64-linux-gnu-gcc", "-rdynamic", caller, "-o", tmp_path / "caller"], check=True
    )
    for library in (tmp_path / "op.so", built.filename):
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "caller", library]
        assert subprocess.run(command, capture_output=True, text=True).stdout == "0 wrong\n"
