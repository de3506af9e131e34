"""A check leaves large inputs in their file, and still sees a kernel change one."""

import os

import numpy as np
import pytest

from measure.checking import Parameter, load_cases, save_cases
from measure.outcome import Failure
from measure.stored_bytes import large_arrays


def test_a_large_input_is_compared_with_its_file_and_restored_from_it(tmp_path):
    data, path = np.arange((3 << 20) + 5, dtype="float32"), tmp_path / "cases.npz"
    parameters = [
        Parameter("small", (2,), "float32", False),
        Parameter("w", data.shape, "float32", False),
    ]
    save_cases(path, parameters, [[data[:2], data]])
    ((key, stored),) = large_arrays(path).items()
    (case,) = load_cases(str(path))
    os.unlink(path)
    assert key == "0.1" and np.array_equal(stored.mapped().view("float32"), data)
    with pytest.raises(Failure, match="changed its input w"), case.checked():
        case.arrays[1].flat[-1] = 0
    with case.checked():
        assert np.array_equal(case.arrays[1].flat, data)
