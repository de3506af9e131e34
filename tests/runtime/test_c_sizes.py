"""Plain C libraries of models whose sizes vary, and of decoders."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import TESTS
from sized_models import relax_module
from sized_programs import decoded, decoder
from tvm import relax

import searchpolicy as sp
from searchpolicy.runtime.elf import ElfFile

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def lines_of(source, folder, library):
    flags = ["-Wall", "-Werror", "-pthread", "-I.", "-L.", f"-l{library}", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(["cc", source, *flags], cwd=folder, check=True)
    done = subprocess.run(folder / "a.out", env={}, capture_output=True, text=True, timeout=120)
    *lines, last = done.stdout.splitlines()
    assert last == "all right"
    return [line.split() for line in lines]


def test_two_sequences_share_a_decoder(tmp_path):
    header = decoder().export(tmp_path / "libdecoder.so", standalone=True).read_text()
    assert "output0: output, float32[b, t, 2, 4]" in header and "p + t: at most 48" in header
    lines, pasts = lines_of(TESTS / "c" / "call_decoder.c", tmp_path, "decoder"), {}
    assert len(lines) == 43
    for line in lines:
        seed, b, t = map(int, line[:3])
        keys, values = pasts.get(seed) or (np.empty((b, 2, 0, 4)), np.empty((b, 0, 2, 4)))
        ids = (seed + np.arange(b)[:, None] + 3 * (keys.shape[2] + np.arange(t))) % 10
        y, keys, _, values = decoded(ids, keys, values)
        pasts[seed] = keys, values
        np.testing.assert_allclose(np.array(line[3:], float), y.ravel(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_an_encoder_and_a_kernel_are_called_at_several_sizes(tmp_path):
    weight = np.random.default_rng(0).normal(size=(32, 48)).astype("float32")

    def body(x):
        return relax.op.nn.relu(relax.op.matmul(x, relax.const(weight)))

    module, sizes = relax_module({"x": ["B", "T", 32]}, body), {"B": (1, 4), "T": (1, 70)}
    built = sp.import_model(module, sizes=sizes, verbose=0).build(on_miss="default", verbose=0)
    sums = sp.tune(
        lambda rows, columns: sp.workloads.row_reduce(rows, columns),
        sizes={"rows": (1, 9), "columns": (2, 40), "rows + columns": (3, 45)},
        trials=1,
        verbose=0,
    )
    sp.export(tmp_path / "libencoder.so", {"encode": built, "row_sums": sums})
    lines = lines_of(TESTS / "c" / "call_encoder.c", tmp_path, "encoder")
    assert len(lines) == 4
    for b, t, *found in lines:
        x = (np.arange(int(b) * int(t) * 32) % 7 - 3).reshape(-1, 32)
        wanted = np.maximum(x @ weight, 0).ravel()
        np.testing.assert_allclose(np.array(found, float), wanted, atol=1e-4)

    with open(tmp_path / "libencoder.so", "rb") as file:
        assert len(built.layers) > 1 and ElfFile(file).loaded[-1].size < 2 * weight.nbytes
