"""Weights are packed once, are mapped from a file, and travel inside an exported library."""

import ctypes
import gc
import itertools
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tvm
from example_programs import scaled
from executables import TABLE, UNTUNED, Imported, lookup
from in_process import in_child
from small_models import perceptron

import searchpolicy as sp
from measure.arrays import aligned_empty, as_tensor
from measure.constants import packer_name
from measure.workers import scratch_path
from searchpolicy.graph.effects import Effects
from searchpolicy.graph.programs import packing, weights
from searchpolicy.graph.programs.weights import as_taken
from searchpolicy.graph.programs.whole_check import naive_choice
from searchpolicy.runtime.elf import ElfFile
from searchpolicy.runtime.weight_files import WeightFile

IDS, X = np.arange(64, dtype="int32") % 6, np.ones((64, 512), "float32")
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def built():
    return lookup()


@pytest.fixture
def library(built, tmp_path):
    built.export(tmp_path / "net.so")
    return tmp_path / "net.so"


def weight_files():
    return {*scratch_path().parent.glob("*.weights")}


def products(rows=40, columns=70, dtype="float32"):
    """Two products that share their weights. Returns it built, its input and its output."""
    program, rng = Imported(), np.random.default_rng(0)
    x, w = program.input("x", (rows, 33), dtype), program.input("w", (columns, 33), dtype)
    data, given = (rng.integers(-2, 3, t.shape).astype(dtype) for t in (w, x))

    def product(x, w):
        k = tvm.te.reduce_axis((0, 33))
        return tvm.te.compute((rows, columns), lambda i, j: tvm.te.sum(x[i, k] * w[j, k], k))

    outputs = [program.layer(name, product, x, w) for name in "ab"]
    program.changes = {"arguments": (x, *outputs), "constants": {w: data}}
    return program.build(**UNTUNED), given, given.astype(float) @ data.astype(float).T


@pytest.mark.parametrize("piece", [1, 7, 64, 1 << 17])
def test_a_pack_made_in_pieces_has_each_element_at_its_digits(piece, monkeypatch):
    monkeypatch.setattr(packing, "_PIECE", piece)
    data = np.arange(11 * 7).reshape(11, 7)
    for layout in itertools.permutations([(0, 4), (1, 2), (0, 5), (1, 3)]):
        digits, at = np.indices([extent for _, extent in layout]), [0, 0]
        for (dimension, extent), digit in zip(layout, digits, strict=True):
            at[dimension] = at[dimension] * extent + digit
        found = np.concatenate([*packing.rearranged(data, layout)], axis=None)
        np.testing.assert_array_equal(found, data[np.minimum(at[0], 10), at[1]].ravel())


def test_weights_are_packed_once_for_each_layout_and_by_numpy(tmp_path):
    before, (built, x, wanted) = weight_files(), products()
    np.testing.assert_array_equal(built.run(x), [wanted, wanted])
    linker, choices = built._linker, [*built._choices.values()]
    compiler, layer = linker.compiler, linker.compiler.extract(choices[0].layer)
    pack = as_taken(compiler, linker.graph, choices[0], 1)
    assert packing.forms_of(compiler, choices[0])[1].name.startswith("float32 (70, 33) as")
    by_loops, (raw,) = aligned_empty(pack.shape, "float32"), linker.graph.constants.values()
    packer = compiler.packing(layer, choices[0].tactic, {"kind": "llvm"})[packer_name(1)]
    packer(as_tensor(raw), as_tensor(by_loops))
    np.testing.assert_array_equal(pack, by_loops)

    (first,) = weight_files() - before
    assert pack.nbytes <= first.stat().st_size < pack.nbytes + 256
    built.export(tmp_path / "one.so", name="other")
    assert weight_files() - before == {first}
    mixed = [choices[0], naive_choice(compiler, choices[1].layer)]
    for _ in range(2):
        linker.link(mixed, tmp_path / "mixed.so")
    assert len(weight_files() - before) == 2
    np.testing.assert_array_equal(sp.load_library(tmp_path / "mixed.so").run(x), [wanted, wanted])

    del built, linker, compiler, layer
    gc.collect()
    assert weight_files() <= before
    with pytest.raises(RuntimeError, match="weights are gone"):
        sp.load_library(tmp_path / "mixed.so").run(x)
    np.testing.assert_array_equal(sp.load_library(tmp_path / "one.so").run(x), [wanted, wanted])


@pytest.mark.slow
def test_a_pack_that_is_no_mere_rearrangement_is_made_by_its_own_loops(monkeypatch):
    monkeypatch.setattr(packing, "_only_moves", lambda packer: False)
    before, (built, x, wanted) = weight_files(), products()
    np.testing.assert_array_equal(built.run(x), [wanted, wanted])
    (file,) = weight_files() - before
    assert file.stat().st_size < 2 * 70 * 33 * 4


@pytest.mark.slow
def test_a_program_that_is_dropped_while_its_function_is_held_keeps_its_weights():
    y = np.empty_like(X)
    call = lookup(-TABLE).bind(IDS, X, y)
    gc.collect()
    call()
    np.testing.assert_array_equal(y, X - TABLE[IDS])


def test_weights_are_mapped_from_the_library_which_may_then_go(library):
    function, y = tvm.runtime.load_module(str(library))["main"], np.empty_like(X)
    lines = Path("/proc/self/maps").read_text().splitlines()
    _, permissions, offset, *_ = [line for line in lines if str(library) in line][-1].split()
    assert permissions == "r--p"
    assert library.read_bytes()[int(offset, 16) :].startswith(TABLE.tobytes())
    library.unlink()
    function(*map(as_tensor, (IDS, X, y)))
    np.testing.assert_array_equal(y, X + TABLE[IDS])


@pytest.mark.skipif(not shutil.which("strip"), reason="needs binutils")
def test_a_stripped_library_keeps_its_weights(library):
    done = subprocess.run(["strip", library], capture_output=True, check=True)
    assert not done.stderr
    np.testing.assert_array_equal(sp.load_library(library).run(IDS, X)[0], X + TABLE[IDS])


def test_ld_alone_links_them(built, tmp_path, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "cc" else which(name))
    built.export(tmp_path / "net.so")
    np.testing.assert_array_equal(
        sp.load_library(tmp_path / "net.so").run(IDS, X)[0], X + TABLE[IDS]
    )


@pytest.mark.slow
def test_a_remote_device_gets_them_inside_the_library():
    with sp.LocalRPCMeasureContext() as context:
        built = sp.import_model(perceptron(64)).build(runner=context.runner, **UNTUNED)
    assert built.verified
    with open(built._library, "rb") as file:
        assert ElfFile(file).loaded[-1].stored >= 2 * 64 * 64 * 4


@pytest.mark.parametrize("lost", [1, 5000, TABLE.nbytes + 100])
def test_a_cut_library_gives_an_error(library, lost):
    os.truncate(library, library.stat().st_size - lost)
    with pytest.raises(sp.UsageError, match="cut short"):
        sp.load_library(library)

    def called():
        with pytest.raises(RuntimeError) as caught:
            tvm.runtime.load_module(str(library))["main"](*map(as_tensor, (IDS, X, X.copy())))
        return str(caught.value)

    assert "cut short" in in_child(called)


@pytest.mark.slow
def test_loads_of_a_model_with_state_share_its_weights_alone(tmp_path):
    program = Imported()
    step, total = program.input("step", (4096,)), program.input("total", (4096,))
    new = program.layer(
        "add", lambda a, b: tvm.te.compute(a.shape, lambda i: a[i] + b[i]), total, step
    )
    program.output(y := program.layer("y", scaled, new, 1), new)
    effects = Effects({total: new}, {total: np.zeros(4096, "float32")})
    steps = np.arange(4096, dtype="float32")
    program.changes = {"arguments": (total, y, new), "constants": {step: steps}, "effects": effects}
    program.build(**UNTUNED).export(path := tmp_path / "net.so")
    first, second = sp.load_library(path), sp.load_library(path)
    assert Path("/proc/self/maps").read_text().count(str(path)) == 2
    found = [each.run()[0] for each in (first, first, second)]
    np.testing.assert_array_equal(found, [steps, 2 * steps, steps])


@needs_cc
def test_a_cut_plain_library_gives_a_status(built, tmp_path):
    built.export(path := tmp_path / "libnet.so", standalone=True)

    def status():
        return ctypes.CDLL(path).net(IDS.ctypes, X.ctypes, X.copy().ctypes)

    assert in_child(status) == 0
    os.truncate(path, path.stat().st_size - 5000)
    assert in_child(status) == 6
    assert "NET_DAMAGED = 6" in path.with_name("net.h").read_text()


@pytest.mark.slow
def test_weights_past_2_gib_are_reached(tmp_path, monkeypatch):
    """The file has a hole before them, so the test writes little."""

    def far(uses):
        (span,), file = pack(uses), WeightFile(2**32 + TABLE.nbytes)
        with file.path.open("wb") as opened:
            opened.seek(2**32)
            opened.write(span.file.path.read_bytes())
        return [replace(span, file=file, offset=2**32)]

    pack = weights._packed
    monkeypatch.setattr(weights, "_packed", far)
    np.testing.assert_array_equal(lookup().run(IDS, X)[0], X + TABLE[IDS])
