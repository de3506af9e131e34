"""Formulas of sizes that vary agree with the numbers that they stand for."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import searchpolicy as sp
from searchpolicy.ir.definition import dims
from searchpolicy.ir.definition.sizing import Sizing

SIZING = Sizing.of({"P": (0, 6), "T": (1, 5), "B": (2, 3), "P + T": (1, 8)}, may_be_empty=True)
P, T, B = SIZING.dims.values()
GRID = (dict(zip("PTB", values, strict=True)) for values in itertools.product(range(9), repeat=3))
POINTS = [*filter(SIZING.admits, GRID)]
ON_NUMBERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max}
ON_NUMBERS |= {"floordiv": operator.floordiv, "floormod": operator.mod}
TREES = st.recursive(
    st.sampled_from(["P", "T", "B", -3, 1, 2, 4]),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["floordiv", "floormod"]), inner, st.sampled_from([2, 6, "T"]))
    ),
    max_leaves=6,
)


def evaluate(tree, sizes, operators):
    if isinstance(tree, tuple):
        return operators[tree[0]](*(evaluate(part, sizes, operators) for part in tree[1:]))
    return sizes.get(tree, tree)


@given(TREES)
@settings(max_examples=60, derandomize=True, deadline=None)
def test_a_formula_has_the_value_of_its_numbers_and_stays_within_its_limits(tree):
    formula = evaluate(tree, SIZING.dims, dims.ON_EXTENTS)
    low, high = dims.limits(formula)
    read_back = dims.as_extent(dims.as_expr(formula))
    for point in POINTS[::3]:
        wanted = evaluate(tree, point, ON_NUMBERS)
        assert dims.value_at(formula, point) == dims.value_at(read_back, point) == wanted
        assert low <= wanted <= high


def test_sizes_cancel():
    assert (B * (P + T) * 12) // (B * 4) == 3 * P + 3 * T
    assert P + T - T == P
    assert T * 8 % 4 == 0


def test_a_cap_bounds_a_sum():
    assert dims.limits(P + T) == (1, 8)
    assert dims.least(P + T, 8) == P + T


@pytest.mark.parametrize("needs_a_number", [int, range, lambda size: size > 2])
def test_a_size_is_never_taken_for_a_number(needs_a_number):
    with pytest.raises(sp.DefinitionError, match="T"):
        needs_a_number(T)
