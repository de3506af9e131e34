"""The sizes that vary in the model being imported, as our formulas and as TVM's expressions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial

from tvm import tirx

from searchpolicy.ir.definition.dims import ON_EXTENTS, Dim, Extent, always_equal, as_extent, folded
from searchpolicy.ir.definition.expr import Var
from searchpolicy.ir.definition.readers import BINARY_NODES, Reader, nodes_of
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError

_sizing = ContextVar[Sizing | None]("sizing", default=None)
_OPERATORS = {BINARY_NODES[name]: operator for name, operator in ON_EXTENTS.items()}


class Unequal(DefinitionError):
    """Two sizes must be equal, and are not all over the ranges."""

    def __init__(self, message: str, first: Extent, second: Extent) -> None:
        super().__init__(message)
        self.difference = first - second


def require_equal(first: Extent, second: Extent, message: str) -> None:
    if not always_equal(first, second):
        raise Unequal(message, first, second)


def any_varies(*extents: object) -> bool:
    return any(isinstance(extent, Dim) for extent in extents)


@contextmanager
def varying(sizing: Sizing | None) -> Iterator[None]:
    """Inside it, a variable of TVM's that has the name of one of these sizes stands for that."""
    token = _sizing.set(sizing)
    try:
        yield
    finally:
        _sizing.reset(token)


def is_sized() -> bool:
    """Whether the model that is being imported has sizes that vary."""
    return (sizing := _sizing.get()) is not None and bool(sizing.sizes)


@cache
def _variable(name: str) -> tirx.Var:
    """Relax can tell that two shapes are equal only if they have the very same variables."""
    return tirx.Var(name, "int64")


def as_tir(extent: Extent, axes: Mapping[Var, tirx.Expr] | None = None) -> tirx.Expr:
    """An extent as an int64 of TVM's. If it is an index, `axes` stand for those that it has."""
    return folded(
        extent,
        partial(tirx.IntImm, "int64"),
        lambda var: axes[var] if axes and var in axes else _variable(var.name),
        lambda op, a, b: BINARY_NODES[op](a, b),
    )


def as_index(extent: Extent) -> tirx.Expr | int:
    """An extent to compute an index with. A number stays one, for TVM to fold."""
    return as_tir(extent) if isinstance(extent, Dim) else extent


def from_tir(size: tirx.Expr | int) -> Extent:
    if isinstance(size, int | tirx.IntImm):
        return int(size)
    sizing = _sizing.get()
    if sizing and isinstance(size, tirx.Var) and str(size.name) in sizing.dims:
        return sizing.dims[str(size.name)]
    if sizing and (operator := _OPERATORS.get(type(size))):  # Far quicker than a Reader.
        return operator(from_tir(size.a), from_tir(size.b))
    reader = Reader(sizing)
    return as_extent(bound) if (bound := reader.bound(size)) else reader.constant(size)


def with_size_names(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A layer finds its sizes by name, but Relax merges functions that differ only in names."""
    sizes = (n for x in func.params for n in (x.shape if tirx.is_buffer_var(x) else [x]))
    varying = (size for size in sizes if not isinstance(size, tirx.IntImm))
    names = [str(var.name) for size in varying for var in nodes_of(size, tirx.Var)]
    return func.with_attr("searchpolicy.sizes", repr(names)) if names else func
