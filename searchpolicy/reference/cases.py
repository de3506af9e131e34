"""Choose test inputs on which a wrong kernel cannot hide."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from measure.arrays import numpy_type
from measure.checking import Case, Expectation, Parameter

from ..definition.expr import BRANCHES, Apply, Tensor, is_float, walk
from ..definition.graph import Definition, Interface
from ..errors import DefinitionError
from .arithmetic import Array, limits
from .evaluator import Reference, UnsuitableInputs
from .ranges import index_limits, offset_tensors, require_reads_in_range

Inputs = Mapping[Tensor, Array]
Oracle = Callable[[Inputs], dict[Tensor, Reference]]

SAFETY = 2.0  # Times the error bound, which is only of first order.
# Small integers make sums exact, so that one missing term shows. No zeros: they would hide it.
_INTEGERS = ((-2, -1, 1, 2), (1, 2, 3))
# Distinct reals show what ties would hide, and are what is timed. The later ranges keep
# logarithms and roots real, and chains of sums well conditioned and finite.
_REALS = ((-1.0, 1.0), (0.1, 1.0), (1.0, 2.0), (0.001, 0.01))


@dataclass(frozen=True)
class TestCase:
    __test__ = False  # Not for pytest.

    inputs: Inputs
    outputs: dict[Tensor, Reference]

    @property
    def is_sampled(self) -> bool:
        return any(reference.sample is not None for reference in self.outputs.values())

    def share(self, telling: bool) -> float:
        """The share of elements that are finite or, if `telling`, known to within a few percent."""
        shares = []
        for reference in self.outputs.values():
            sizes = np.abs(reference.data.astype(np.float64))
            good = np.isfinite(sizes) & np.isfinite(reference.error)
            if telling and good.any():
                good &= reference.error <= 0.02 * np.maximum(sizes, sizes[good].mean())
            shares.append(float(good.mean()))
        return min(shares)


def parameters(definition: Interface) -> list[Parameter]:
    return [
        Parameter(t.name, t.shape, t.dtype, definition.is_output(t)) for t in definition.arguments
    ]


def as_stored(definition: Interface, inputs: Inputs, outputs: Mapping[Tensor, Reference]) -> Case:
    return [
        expectation(outputs[tensor], tensor.dtype) if tensor in outputs else inputs.get(tensor)
        for tensor in definition.arguments
    ]


def expectation(reference: Reference, dtype: str) -> Expectation:
    data, margin = reference.data, SAFETY * reference.error
    if not is_float(dtype):
        wide = np.dtype(np.uint64 if dtype == "uint64" else np.int64)
        info, exact = np.iinfo(wide), data.astype(wide)
        low, high = (np.where(margin == 0, exact, wide.type(end)) for end in (info.min, info.max))
        return Expectation(low, high, reference.sample)
    kind, free = np.float64 if dtype == "float64" else np.float32, ~np.isfinite(margin)
    with np.errstate(all="ignore"):
        low, high = (data - margin).astype(kind), (data + margin).astype(kind)
    low[free], high[free] = -np.inf, np.inf
    return Expectation(low, high, reference.sample)


def from_naive(definition: Definition, tensor: Tensor, data: Array) -> Reference:
    """The naive build's output, with room for sums in another order."""
    flat = data.reshape(-1)
    if not is_float(tensor.dtype):
        return Reference(flat, np.zeros(flat.shape))
    flat = flat.astype(np.float64)
    reordered = (op for op in definition.ops if op.reducer and op.reducer.kind in ("add", "mul"))
    units = 16 + sum(4 * prod(axis.extent for axis in op.reduce_axes) ** 0.5 for op in reordered)
    sizes = np.where(np.isfinite(flat), np.abs(flat), 0)
    share = units * float(limits(tensor.dtype).eps)
    # A compiler may or may not round a result of a narrower type before it widens it again.
    narrow = {
        node.dtype
        for node in walk(*(expr for op in definition.ops for expr in op.body))
        if isinstance(node, Apply) and is_float(node.dtype) and node.op not in BRANCHES
    }
    share = max(share, *(4 * float(limits(dtype).eps) for dtype in (tensor.dtype, *narrow)))
    return Reference(flat, share * (sizes + sizes.mean()))


def trusting_only_exact_sums(definition: Definition, chosen: list[TestCase]) -> list[TestCase]:
    """Nothing bounds what an unknown stage makes of a sum's rounding, so there the naive build's
    values are compared only in the case of integers. The reals are still scanned for poison."""
    sums = [op for op in definition.ops if op.reducer and op.reducer.kind in ("add", "mul")]
    rounded = {tensor for op in sums for tensor in op.outputs if is_float(tensor.dtype)}
    if len(chosen) < 2 or not any(rounded.intersection(op.input_tensors) for op in definition.ops):
        return chosen
    integers, reals = chosen
    free = {t: replace(r, error=np.full(r.data.shape, np.inf)) for t, r in reals.outputs.items()}
    return [integers, TestCase(reals.inputs, free)]


def _draw(
    tensor: Tensor, spread: tuple[float, ...], limit: int | None, rng: np.random.Generator
) -> Array:
    dtype, shape = numpy_type(tensor.dtype), tensor.shape
    data: Array
    if tensor.dtype == "bool":
        data = rng.integers(2, size=shape)
    elif limit is not None and not is_float(tensor.dtype):
        data = rng.integers(min(limit, np.iinfo(dtype).max), size=shape)
    elif spread in _INTEGERS:
        choices = np.array(spread, np.int8)
        data = (np.abs(choices) if dtype.kind == "u" else choices)[
            rng.integers(len(spread), size=shape, dtype=np.uint8)
        ]
    elif is_float(tensor.dtype):
        low, high = spread
        kind = np.float64 if tensor.dtype == "float64" else np.float32
        data = rng.random(shape, kind) * (high - low) + low
    else:
        data = rng.integers(1, 256 if dtype.kind == "u" else 128, size=shape, dtype=np.int16)
        if spread[0] < 0 and dtype.kind == "i":
            data = data * (2 * rng.integers(2, size=shape, dtype=np.int16) - 1)
    return np.asarray(data).astype(dtype, copy=False)


def choose_cases(definition: Definition, given: Inputs, oracle: Oracle) -> list[TestCase]:
    """One case of small integers, if it tells anything, and one of reals. `given` data is kept."""
    require_reads_in_range(definition)
    rng, bounds = np.random.default_rng(0), index_limits(definition)
    free = [tensor for tensor in definition.inputs if tensor not in given]
    refusals: list[str] = []

    def best_of(
        spreads: tuple[tuple[float, ...], ...], telling: bool
    ) -> tuple[float, list[TestCase]]:
        best: tuple[float, list[TestCase]] = (-1.0, [])
        for spread in spreads if free else spreads[:1]:
            inputs = {**given, **{t: _draw(t, spread, bounds.get(t), rng) for t in free}}
            inputs |= {t: np.sort(inputs[t]) for t in offset_tensors(definition) if t in free}
            try:
                case = TestCase(inputs, oracle(inputs))
            except UnsuitableInputs as refusal:
                refusals.append(str(refusal))
                continue
            if (share := case.share(telling)) > best[0]:
                best = (share, [case])
            if share >= 0.99:
                break
        return best

    integer_share, integer_case = best_of(_INTEGERS, True) if free else (0.0, [])
    _, real_case = best_of(_REALS, integer_share < 0.99)
    cases = (integer_case if integer_share >= 0.5 or not real_case else []) + real_case
    if not cases:
        data = "random data" if not given else "the given data" + " and random data" * bool(free)
        remedy = "Give valid data for its inputs, through task_inputs= or inputs=."
        raise DefinitionError(f"{refusals[-1]} with {data}. {remedy}")
    return cases
