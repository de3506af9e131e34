"""The reference's quicker ways give what the plain ones do."""

import numpy as np
import pytest
from helpers import task_of

import searchpolicy as sp
from searchpolicy.ir.reference.evaluator import evaluate
from searchpolicy.ir.reference.gathering import gathered

ROW, TAP, COLUMN = np.ix_(np.arange(60), np.arange(5), np.arange(70))


@pytest.mark.parametrize(
    "indices",
    [
        (2 * ROW + TAP, COLUMN + 3),
        (129 - ROW - TAP, 79 - COLUMN.reshape(-1)),
        (np.clip(ROW + TAP - 2, 0, 59), COLUMN),
        (ROW * TAP % 7, COLUMN // 2),
        (np.array(4), COLUMN),
    ],
)
def test_gathering_by_strides_is_indexing(indices):
    data = np.random.default_rng(0).random((80, 130)).T
    np.testing.assert_array_equal(gathered(data, indices), data[indices], strict=True)


@pytest.mark.parametrize("largest", [3, 4099, 1e30])
def test_products_of_integers_keep_every_digit_and_special_value(largest):
    definition, rng = (
        task_of(sp.workloads.matmul(16, 16, 16)).compute_dag.definition,
        np.random.default_rng(0),
    )
    a, b = np.rint(rng.uniform(-largest, largest, (2, 16, 16))).astype("float32")
    a[1, 2], b[3, 4], b[2, 5] = np.inf, np.nan, 0
    inputs = dict(zip(definition.inputs, (a, b), strict=True))
    (reference,) = evaluate(definition, inputs, rng).values()
    with np.errstate(invalid="ignore"):
        expected = a.astype("float64") @ b.astype("float64")
    np.testing.assert_allclose(reference.data, expected.reshape(-1), rtol=1e-12)
    assert not reference.error[~np.isfinite(reference.data)].any()
