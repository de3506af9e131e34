"""Show that a trace, which was made at one point, holds all over the ranges of its sizes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from searchpolicy.ir.definition.dims import shape_at
from searchpolicy.ir.definition.sizing import Point, Sizing
from searchpolicy.support.errors import UsageError, last_line

from .arguments import Arguments, Samples, Slot
from .arrays import as_array
from .captured import Captured, Named
from .sizes import Shapes
from .symbols import described_point, small_points
from .tracing import Trace, trace

# Of the largest value. Two ways through a module may round apart, but a branch shows as more.
_TOLERANCE, _TOLERANCE_OF_HALVES = 1e-3, 1e-1


def _data(slot: Slot, samples: Samples, point: Point) -> np.ndarray:
    """A slot's values at other sizes: its sample's over and over, or else some that are valid."""
    if slot.tensor is not None:
        return as_array(slot.tensor)
    shape = shape_at(slot.shape, point)
    if (sample := samples.get(slot.name)) is None or not sample.size:
        is_real = slot.fake.is_floating_point()
        return np.random.default_rng(0).uniform(-1, 1, shape) if is_real else np.ones(shape, int)
    places = (np.arange(n) % old for n, old in zip(shape, sample.shape, strict=True))
    return np.asarray(sample[np.ix_(*places)])


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not a.is_floating_point() or not a.numel():
        return a.dtype == b.dtype and torch.equal(a, b)
    share = _TOLERANCE_OF_HALVES if a.element_size() < 4 else _TOLERANCE
    allowed = share * float(a.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a.double(), b.double(), 0, allowed, equal_nan=True)


def _require_like_original(
    arguments: Arguments, graph: Trace, samples: Samples, point: Point
) -> None:
    def results(call: Callable[[Named], list[torch.Tensor]]) -> list[torch.Tensor]:
        tensors = graph.filled([_data(slot, samples, point) for slot in graph.inputs], point)
        with torch.random.fork_rng([]):
            return call(arguments.values([*tensors.values()], point))

    assert arguments.program.original
    try:
        wanted, found = results(arguments.program.original), results(arguments.program.call)
        if len(wanted) == len(found) and all(map(_agree, wanted, found)):
            return
        why = "does something else than at larger sizes"
    except Exception as error:
        why = f"fails ({last_line(error):.200})"
    raise UsageError(
        f"At {described_point(point)} the module {why}. torch exports as if no size were 0 or 1, "
        "so start the ranges higher, and import those sizes as a model of their own."
    )


def _guarded(arguments: Arguments) -> Arguments:
    arguments.require_guards()
    arguments.symbols.blame("The exported program")
    # With no module to compare it with, a program holds only where its guards say so.
    if arguments.sizing and not arguments.program.original:
        arguments.symbols.prove()
        for point in small_points(arguments.sizing):
            arguments.require_guards(point)
    return arguments


def admitted_arguments(
    program: Captured, shapes: Shapes, samples: Samples, sizing: Sizing | None
) -> Arguments:
    """Arguments that meet the program's guards. Its own ranges start at 1 if those allow it."""
    arguments = Arguments(program, shapes, samples, sizing, 1)
    try:
        return _guarded(arguments)
    except UsageError:
        return _guarded(Arguments(program, shapes, samples, sizing, 2))


def proved_trace(arguments: Arguments, samples: Samples) -> Trace:
    """The program's trace. Raises unless what torch assumed holds wherever the sizes may be."""
    graph = trace(arguments)
    excused = arguments.symbols.prove(graph.varying_sizes)
    if arguments.sizing and arguments.program.original:
        points = [*small_points(arguments.sizing), *excused]
        for point in {described_point(point): point for point in points}.values():
            _require_like_original(arguments, graph, samples, point)
    return graph
