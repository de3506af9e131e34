"""Plain C libraries of models whose sizes vary, and of decoders."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import TESTS
from sized_programs import decoded, decoder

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
