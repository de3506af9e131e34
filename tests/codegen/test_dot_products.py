"""Dot products of bytes and of bfloat16s. An instruction that this CPU lacks is emulated."""

import re
import shutil
import subprocess
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from differential import proposals
from helpers import best_estimated, measure, result, state_of
from tvm import te, tirx

import searchpolicy as sp
from measure import host
from searchpolicy import workloads
from searchpolicy.codegen.cpu.lowering import instructions
from searchpolicy.ir.reference.cases import choose_cases, expectation
from searchpolicy.ir.reference.evaluator import evaluate
from searchpolicy.tasks import hardware
from searchpolicy.tuning.search_task import make_task

needs_avx2 = pytest.mark.skipif("avx2" not in host.cpu_flags(), reason="needs AVX2")
AVX2 = "llvm -mcpu=haswell"


def untuned(task):
    return sp.Kernel(task, (sp.MeasureInput(task, best_estimated(task)), result(1)))


def product(first, second, rows=13, columns=37, depth=70):
    a, b = te.placeholder((rows, depth), first, "A"), te.placeholder((depth, columns), second, "B")
    k, wide = te.reduce_axis((0, depth), "k"), "float32" if "float" in first else "int32"

    def element(i, j):
        return te.sum(a[i, k].astype(wide) * b[k, j].astype(wide), k)

    return [a, b, te.compute((rows, columns), element, "C")]


def faults(task, instruction, count):
    """The errors of random schedules that use the instruction."""
    states = [state_of(task, *proposal) for proposal in proposals(task, 1, 4 * count)]
    states = [s for s in states if any(x.dot_instruction == instruction for x in s.stages)][:count]
    assert len(states) == count
    return [
        (str(s), r.error_msg)
        for s, r in zip(states, measure(task, states), strict=True)
        if r.error_no
    ]


def as_vdpbf16ps(name, instruction, lanes):
    """Intel's definition: the odd terms, then the even ones, with zeros for subnormal numbers."""
    floats, words, body = f"<{lanes} x float>", f"<{lanes} x i32>", []

    def step(text):
        body.append(f"%v{len(body)} = {text}")
        return f"%v{len(body) - 1}"

    def flushed(bits):
        exponent = step(f"and {words} {bits}, splat (i32 {0x7F800000})")
        is_tiny = step(f"icmp eq {words} {exponent}, zeroinitializer")
        kept = step(f"select <{lanes} x i1> {is_tiny}, {words} zeroinitializer, {words} {bits}")
        return step(f"bitcast {words} {kept} to {floats}")

    total = flushed(step(f"bitcast {floats} %total to {words}"))
    for op, operand in ("and", -65536), ("shl", 16):
        a, b = (flushed(step(f"{op} {words} %{x}, splat (i32 {operand})")) for x in "ab")
        total = step(f"call {floats} @llvm.fma({floats} {a}, {floats} {b}, {floats} {total})")
        total = flushed(step(f"bitcast {floats} {total} to {words}"))
    head = f"define linkonce_odr {floats} @{name}({floats} %total, {words} %a, {words} %b) {{"
    return "\n".join([head, *body, f"ret {floats} {total}", "}"])


@pytest.fixture
def with_vdpbf16ps(monkeypatch):
    monkeypatch.setattr(hardware, "bfloat16_dot", lambda target: "vdpbf16ps")
    monkeypatch.setattr(hardware, "_INTEL_BFLOAT16_DOT", 1)
    monkeypatch.setattr(instructions, "_bfloat16_dot", as_vdpbf16ps)


@pytest.fixture
def with_vpdpbusd(monkeypatch):
    real = tirx.call_llvm_pure_intrin

    def emulated(dtype, name, *args):
        if "vpdpbusd" not in name:
            return real(dtype, name, *args)
        total, count = args[0], 4 * int(dtype.partition("x")[2])
        u, s = (
            tirx.Cast(f"int32x{count}", tirx.reinterpret(f"{kind}x{count}", bits))
            for kind, bits in zip(("uint8", "int8"), args[1:], strict=True)
        )
        return sum((tirx.Shuffle([u * s], [*range(n, count, 4)]) for n in range(4)), total)

    monkeypatch.setattr(hardware, "dot_instruction", lambda target: "vpdpbusd")
    monkeypatch.setattr(tirx, "call_llvm_pure_intrin", emulated)


@needs_avx2
@pytest.mark.slow
@pytest.mark.parametrize("constants", [[], ["B"]])
@pytest.mark.parametrize("types, depth", [(("int8", "int8"), 71), (("uint8", "uint8"), 72)])
def test_bytes_of_like_signs_are_right_with_vpdpbusd(with_vpdpbusd, types, depth, constants):
    task = make_task(product(*types, depth=depth), AVX2, 1, None, constants)
    assert faults(task, "vpdpbusd", 4) == []


@needs_avx2
@pytest.mark.parametrize("constants, depth", [([], 71), (["B"], 70)])
def test_bytes_are_right_in_widened_pairs(constants, depth):
    task = make_task(product("uint8", "int8", depth=depth), AVX2, 1, None, constants)
    assert faults(task, "vpmaddwd2", 3) == []


@needs_avx2
def test_pairs_of_bfloat16_pass_the_check(with_vdpbf16ps):
    assert faults(make_task(product("bfloat16", "bfloat16"), AVX2, 1), "vdpbf16ps", 3) == []


@needs_avx2
def test_pairs_of_bfloat16_keep_infinities_and_nans(with_vdpbf16ps):
    kernel = untuned(make_task(product("bfloat16", "bfloat16", 64, 64, 64), AVX2, 1))
    assert kernel.state.stages[-1].dot_instruction == "vdpbf16ps"
    a, b = np.random.default_rng(0).integers(1, 9, (2, 64, 64)).astype("float32")
    a[0, 5], a[9, 63], a[63, 0], b[5, :3] = np.inf, np.nan, -np.inf, (1e-39, 0, -1e-39)
    a, b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
    with np.errstate(invalid="ignore"):
        wanted = (a.astype(float)[..., None] * b.astype(float)).sum(1)
    np.testing.assert_array_equal(kernel.run(a, b)[0], wanted)


@pytest.mark.parametrize(
    "target, depth, instruction",
    [
        ("llvm -mcpu=znver4", 256, "vdpbf16ps"),
        ("llvm -mcpu=znver4", 255, None),
        ("llvm -mcpu=sapphirerapids", 256, None),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1", 256, "bfdot"),
    ],
)
def test_bfloat16_uses_a_dot_product_where_that_pays(target, depth, instruction):
    code = untuned(make_task(workloads.matmul(256, 256, depth, "bfloat16"), target, 1)).source(
        "asm"
    )
    assert {*re.findall(r"\t(vdpbf16ps|bfdot)\t", code)} == {instruction} - {None}


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")),
    reason="needs qemu and a cross compiler",
)
@pytest.mark.parametrize(
    "types, instruction", [(("bfloat16", "bfloat16"), "bfdot"), (("uint8", "int8"), "sdot")]
)
def test_arms_instructions_pass_the_check_under_qemu(types, instruction, tmp_path):
    task = make_task(product(*types), "llvm -mtriple=aarch64-linux-gnu -mattr=+bf16,+dotprod", 1)
    kernel, definition = untuned(task), task.compute_dag.definition
    assert kernel.state.stages[-1].dot_instruction == instruction
    kernel.export(tmp_path / "libop.so", standalone=True)
    (tmp_path / "main.c").write_text(
        "#include <stdio.h>\nint op(void*, void*, void*); int a[9999], b[9999], c[13 * 37];\n"
        'int main(void) { fread(a, 4, 9999, fopen("A", "r")); fread(b, 4, 9999, fopen("B", "r"));\n'
        "return op(a, b, c) || !fwrite(c, sizeof c, 1, stdout); }"
    )
    command = ["aarch64-linux-gnu-gcc", "main.c", "-L.", "-lop", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(command, cwd=tmp_path, check=True)
    qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "max", "a.out"]
    oracle = partial(evaluate, definition, rng=np.random.default_rng(0))
    for case in choose_cases(definition, {}, oracle):
        for tensor, data in case.inputs.items():
            (tmp_path / tensor.name).write_bytes(data.tobytes())
        ((output, reference),) = case.outputs.items()
        got = np.frombuffer(subprocess.check_output(qemu, cwd=tmp_path), output.dtype)
        bounds = expectation(reference, output.dtype)
        assert ((bounds.low <= got) & (got <= bounds.high)).all()


def test_bfloat16_has_schedules_without_the_instruction():
    def instructions_of(**options):
        task = sp.SearchTask(
            func="matmul", args=(64, 64, 64, "bfloat16"), target="llvm -mcpu=znver4", **options
        )
        sketches = sp.SketchPolicy(task).generate_sketches()
        return {max(stage.dot_instruction for stage in sketch.stages) for sketch in sketches}

    assert instructions_of() == {"", "vdpbf16ps"} and instructions_of(vector_math=False) == {""}


def test_a_dot_product_of_the_wrong_type_is_refused():
    state = sp.ComputeDAG(product("int8", "int8")).get_init_state()
    with pytest.raises(sp.ScheduleError, match="not a float32 sum of products of bfloat16s"):
        state.dot_product(2, state.stages[2].iters[-1], "vdpbf16ps")
