"""Whether a model's outputs are those that were wanted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from searchpolicy.graph.frontends.roundings import Rounding
from searchpolicy.ir.definition.expr import is_float
from searchpolicy.ir.reference.arithmetic import limits

_AT_ONCE = 1 << 21  # Elements. Large outputs are compared in parts, to spare memory.


def _parts(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    flat = [data.reshape(-1) for data in arrays]
    for start in range(0, max(flat[0].size, 1), _AT_ONCE):
        yield [data[start : start + _AT_ONCE].astype(np.float64) for data in flat]


def _typical_size(data: np.ndarray) -> float:
    """The mean size, unless a few huge elements make that."""
    if data.size > _AT_ONCE:
        data = data.reshape(-1)[np.random.default_rng(0).integers(data.size, size=_AT_ONCE)]
    sizes = np.abs(data[np.isfinite(data)].astype(np.float64))
    return float(min(sizes.mean(), 100 * np.median(sizes[sizes > 0]))) if sizes.any() else 0.0


def agreeing(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    """Which elements agree.

    Floats may differ by `tolerance` times the sum of their size and the typical size.
    What is not finite agrees with whatever else is not, as the order of a sum can decide which.
    """
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return np.zeros(got.shape, bool)
    if not is_float(got.dtype.name):
        return np.asarray(got == wanted)
    typical, found = _typical_size(wanted), []
    for ours, theirs in _parts(got, wanted):
        with np.errstate(invalid="ignore", over="ignore"):
            is_near = np.abs(ours - theirs) <= tolerance * (np.abs(theirs) + typical)
        found.append(np.where(np.isfinite(theirs), is_near, ~np.isfinite(ours)))
    return np.concatenate(found).reshape(got.shape)


def largest_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """The largest difference where both are finite, over the largest size that is wanted there."""
    gap = size = 0.0
    for ours, theirs in _parts(got, wanted):
        known = np.isfinite(ours) & np.isfinite(theirs)
        gap = max(gap, np.abs(ours[known] - theirs[known]).max(initial=0))
        size = max(size, np.abs(theirs[known]).max(initial=0))
    return float(gap / (size or 1))


def within_reach(got: np.ndarray, wanted: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """By element, whether `got` is about as near to `wanted` as `moved` is."""
    largest = float(limits(got.dtype.name).max) if is_float(got.dtype.name) else np.inf
    got, wanted, moved = (data.astype(np.float64) for data in (got, wanted, moved))
    with np.errstate(invalid="ignore", over="ignore"):
        reach = np.abs(moved - wanted)
        is_near = np.isfinite(reach) & (np.abs(got - wanted) <= 4 * reach)
    is_at_an_edge = np.isfinite(moved) != np.isfinite(wanted)
    # A framework's own formula, as for sinh, may overflow a little before its result does.
    is_at_an_edge |= (wanted == np.copysign(np.inf, got)) & (np.abs(got) > largest / 4)
    return np.asarray(is_near | is_at_an_edge)


def rounds_alike(
    got: np.ndarray, wanted: np.ndarray, rounding: Rounding, share: float, steps: float
) -> np.ndarray:
    """Which integers are equal, or are up to `steps` apart at a tie.

    It is a tie if the source gets that far when one of its real operands moves by this `share`.
    """
    fine = agreeing(got, wanted, 0)
    if fine.all() or (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return fine
    operands, reached = rounding.operands, [wanted]
    for n, x in enumerate(operands):
        if is_float(x.dtype.name):
            size = np.abs(np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0))
            # Data carry the error of the sums that made them. The other operands are scales.
            reach = share * (size + _typical_size(size) if n == 0 else size)
            for moved in (np.asarray(x + by).astype(x.dtype) for by in (reach, -reach)):
                reached.append(rounding.run([*operands[:n], moved, *operands[n + 1 :]]))
    is_reached = (np.min(reached, axis=0) <= got) & (got <= np.max(reached, axis=0))
    return np.asarray(is_reached & (np.abs(got.astype(np.int64) - wanted) <= steps))


def overflowed(data: np.ndarray) -> np.ndarray:
    """Which elements are the integer that a CPU makes of a float that does not fit."""
    if data.dtype.name not in ("int32", "int64"):
        return np.zeros(data.shape, bool)
    return np.isin(data, [np.iinfo(data.dtype).min, np.iinfo(data.dtype).max])


def difference(got: np.ndarray, wanted: np.ndarray, agrees: np.ndarray) -> str:
    """The first disagreement, in words. Empty if there is none."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    if agrees.all():
        return ""
    ours, theirs = (float(data.flat[agrees.argmin()]) for data in (got, wanted))
    return f"{ours:.7g} for {theirs:.7g}"
