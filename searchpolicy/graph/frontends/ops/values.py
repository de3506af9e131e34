"""Value: a tensor of the model being imported, and the ways to add a layer that makes one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from types import FunctionType

import numpy as np
import tvm
from numpy.typing import ArrayLike
from tvm import relax, te, tirx
from tvm.relax.utils import gen_call_tir_inputs

from searchpolicy.ir.definition.dims import Dim, Extent, always_equal, fixed, limits, product
from searchpolicy.ir.definition.expr import is_float
from searchpolicy.support.errors import DefinitionError
from searchpolicy.support.units import DTYPES

from .scalars import HALVES, Formula, Scalar, constant, working_type
from .sizes import Unequal, any_varies, as_index, from_tir, require_equal, with_size_names
from .spans import Span
from .stages import (
    Index,
    broadcast_read,
    broadcast_shapes,
    compute,
    elementwise,
    joined,
    reshaped_index,
)
from .weights import as_constant, collecting, is_variable

Operator = Callable[..., relax.Call]  # One of `relax.op`.
# The elements by which an operator on constants may outgrow them, and still be computed at import.
# A large broadcast is cheaper to compute in each call than to store.
MOST_GROWTH = 1 << 16
_defined = ContextVar[dict[Hashable, relax.Call]]("defined")  # In the module being built.


def require_supported(dtype: str) -> None:
    if dtype not in DTYPES:
        name = "string" if dtype == "object" else dtype
        raise DefinitionError(f"the type {name} is not one of {', '.join(DTYPES)}")


class Value:
    """A tensor, whose methods add layers to the function that `build_module` is building.

    `data` holds its elements if they are known at import, as those of an empty tensor always are.
    """

    data: np.ndarray | None = None

    def __init__(self, source: np.ndarray | relax.Expr) -> None:
        if isinstance(source, np.ndarray | np.generic):
            self.data = np.asarray(source)
            self.shape: tuple[Extent, ...] = self.data.shape
            self.dtype: str = self.data.dtype.name
        else:
            self.expr = source
            self.shape = tuple(map(from_tir, source.ty.shape.values))
            self.dtype = str(source.ty.dtype)

    @cached_property
    def expr(self) -> relax.Expr:
        require_supported(self.dtype)
        if not self.size:
            raise DefinitionError(f"it reads an empty tensor, of the shape {list(self.shape)}")
        return as_constant(np.asarray(self.data))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def varies(self) -> bool:
        return any_varies(*self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    def axis(self, axis: int) -> int:
        """An axis as counted from the start. A negative one counts from the end."""
        if not -self.rank <= axis < self.rank:
            raise DefinitionError(f"a tensor of {self.rank} dimensions has no axis {axis}")
        return axis % self.rank

    def like(self, data: Value | Dim | ArrayLike) -> Value:
        """A constant of this type, or a size as a scalar of it."""
        if isinstance(data, Dim):
            return scalar(data, self.dtype)
        return data if isinstance(data, Value) else Value(np.asarray(data).astype(self.dtype))

    def cast(self, dtype: str) -> Value:
        """Convert it as C does. Each importer has a `cast` with its framework's special cases."""
        if dtype == self.dtype:
            return self
        if self.data is not None:
            return Value(self.data.astype(dtype))
        return emit(relax.op.astype, self, dtype)

    def widened(self) -> Value:
        """As float32 if it is a narrower float, so that a formula rounds only once."""
        return self.cast("float32") if self.dtype in HALVES else self

    def reshape(self, shape: Sequence[Extent]) -> Value:
        if not always_equal(product(shape), self.size) or any(limits(n)[0] < 0 for n in shape):
            words = f"the shape {list(self.shape)} cannot become {list(shape)}"
            raise Unequal(words, product(shape), self.size)
        if tuple(shape) == self.shape:
            return self
        if self.data is not None:
            return Value(self.data.reshape(shape)) if self.size else empty(shape, self.dtype)
        if self.varies:
            return self.viewed("reshape", shape, partial(reshaped_index, self.shape, shape), ())
        return emit(relax.op.reshape, self, relax.ShapeExpr([*shape]))

    def flat(self) -> Value:
        return self.reshape([self.size])

    def along(self, axis: int, rank: int) -> Value:
        """With its first dimension at `axis` of a tensor of `rank`, for broadcasting."""
        return self.reshape([*self.shape, *[1] * (rank - axis - self.rank)])

    def transposed(self, axes: Sequence[int]) -> Value:
        if [*axes] == [*range(self.rank)]:
            return self
        if self.data is not None:
            return Value(self.data.transpose(axes))
        return emit(relax.op.permute_dims, self, [*axes])

    def broadcast(self, shape: Sequence[Extent]) -> Value:
        if product(shape) == self.size:
            return self.reshape(shape)
        if not product(shape):
            return empty(shape, self.dtype)
        if any_varies(*shape):
            if broadcast_shapes(shape, self.shape) != tuple(shape):
                raise DefinitionError(f"the shape {list(self.shape)} cannot become {list(shape)}")
            if self.data is not None and self.size == 1:
                return Filled(shape, self.reshape([]))
            return stage(
                "broadcast_to", shape, lambda at, x: broadcast_read(x, at).expr, self, key=()
            )
        return emit(relax.op.broadcast_to, self, relax.ShapeExpr([*shape]))

    def viewed(
        self,
        name: str,
        shape: Sequence[Extent],
        source: Callable[[Index], Index],
        key: Hashable = None,
    ) -> Value:
        """A tensor of `shape` whose element at each index is this one's at `source(index)`."""
        return stage(name, shape, lambda at, x: x(*source(at)), self, key=key)

    def sliced(self, ranges: Mapping[int, range | Span]) -> Value:
        """The elements at these positions of some axes, and all those of the others."""
        whole = [Span(0, size) for size in self.shape]
        kept = [Span.of(ranges.get(axis, positions)) for axis, positions in enumerate(whole)]
        shape = [part.count for part in kept]
        if not all(shape):
            return empty(shape, self.dtype)
        if shape == [*self.shape] and all(part.step > 0 or part.count == 1 for part in kept):
            return self
        if self.data is not None and not any_varies(*shape, *(part.start for part in kept)):
            return Value(self.data[tuple(part.as_slice() for part in kept)])

        def source(at: Index) -> Index:
            return [i * part.step + as_index(part.start) for i, part in zip(at, kept, strict=True)]

        return self.viewed("strided_slice", shape, source, tuple(kept))

    def take(self, indices: Value, axis: int) -> Value:
        """As `np.take`. An index out of range ends the model's call with an error."""
        return emit(relax.op.take, self, indices, axis)

    def gather(self, indices: Value, axis: int) -> Value:
        """As `np.take_along_axis`."""
        return emit(relax.op.gather_elements, self, indices, axis)

    def reduced(self, operator: Operator, axes: Sequence[int]) -> Value:
        """Reduce some axes, which stay with a size of 1."""
        return emit(operator, self, [*axes], keepdims=True) if axes else self

    def __add__(self, other: Value | Dim | float) -> Value:
        return emit(relax.op.add, self, self.like(other))

    def __sub__(self, other: Value | Dim | float) -> Value:
        return emit(relax.op.subtract, self, self.like(other))

    def __mul__(self, other: Value | Dim | float) -> Value:
        return emit(relax.op.multiply, self, self.like(other))

    def __truediv__(self, other: Value | Dim | float) -> Value:
        return emit(relax.op.divide, self, self.like(other))

    def __matmul__(self, other: Value) -> Value:
        """The matrix product, which is float32 for narrower floats."""
        dtype = working_type(self.dtype)
        if not self.shape[-1]:  # A sum of no terms.
            batch = broadcast_shapes(self.shape[:-2], other.shape[:-2])
            shape = [*batch, *self.shape[-2:-1], *other.shape[1:][-1:]]
            return Value(np.zeros((), dtype)).broadcast(shape)
        if self.varies or other.varies:  # Relax lets pass what may be equal.
            words = f"the shapes {list(self.shape)} and {list(other.shape)} have no matrix product"
            require_equal(self.shape[-1], other.shape[-min(other.rank, 2)], words)
            broadcast_shapes(self.shape[:-2], other.shape[:-2])
        return emit(relax.op.matmul, self, other, dtype)


def emit(operator: Operator, *args: object, **attributes: object) -> Value:
    """Add a layer that applies one of Relax's operators."""
    call = operator(*(arg.expr if isinstance(arg, Value) else arg for arg in args), **attributes)
    result = relax.BlockBuilder.current().emit(call)
    if getattr(result.ty, "shape", ()) is None:
        broadcast_shapes(*(arg.shape for arg in args if isinstance(arg, Value)))
        raise DefinitionError("the shape of its result cannot be told from those of its inputs")
    return Value(result)


def with_operands(call: relax.Call, tensors: Sequence[relax.Expr]) -> relax.Call:
    """A call of the same PrimFunc, on other tensors."""
    sizes = [*call.args[1].fields][len(tensors) :]
    arguments = [call.args[0], relax.Tuple([*tensors, *sizes])]
    return relax.Call(call.op, arguments, call.attrs, call.ty_args)


def layer(
    name: str, define: Callable[..., te.Tensor], *operands: Value, key: Hashable = None
) -> Value:
    """Add a layer whose stages `define` makes from a te tensor for each operand.

    Layers with the same name, types and `key`, if there is one, are defined only once.
    """
    builder, tensors = relax.BlockBuilder.current(), [x.expr for x in operands]
    known = {} if key is None else _defined.get({})
    if (key := (name, key, *((x.shape, x.dtype) for x in operands))) in known:
        return Value(builder.emit(with_operands(known[key], tensors)))
    func, arguments, types = gen_call_tir_inputs(define, *tensors)
    known[key] = relax.call_tir(builder.add_func(with_size_names(func), name), arguments, types)
    return Value(builder.emit(known[key]))


def stage(
    name: str,
    shape: Sequence[Extent],
    element: Callable[..., tirx.Expr],
    *operands: Value,
    key: Hashable = None,
) -> Value:
    """Add a layer of one stage, whose elements are `element(index, *operands as te tensors)`."""

    def define(*tensors: te.Tensor) -> te.Tensor:
        return compute(name, shape, lambda at: element(at, *tensors))

    return layer(name, define, *operands, key=None if key is None else (key, *shape))


def mapped(name: str, formula: Formula, *operands: Value) -> Value:
    """Add a layer that applies a formula to the elements of operands that broadcast together."""
    key = None
    if isinstance(formula, FunctionType) and not (formula.__closure__ or formula.__defaults__):
        key = formula.__module__, formula.__code__
    return layer(name, partial(elementwise, name, formula), *operands, key=key)


class Empty(Value):
    """A tensor with no elements, some of whose other sizes vary. `data` has 1 for those."""

    def __init__(self, shape: Sequence[Extent], dtype: str) -> None:
        super().__init__(np.empty([1 if isinstance(n, Dim) else n for n in shape], dtype))
        self.shape = tuple(shape)

    def cast(self, dtype: str) -> Value:
        return Empty(self.shape, dtype)

    def transposed(self, axes: Sequence[int]) -> Value:
        return Empty([self.shape[axis] for axis in axes], self.dtype)


class Filled(Value):
    """A tensor whose size varies, and whose elements are all one `number`.

    It may be empty in some calls, as no layer's result can be, so a concatenation reads the number.
    """

    def __init__(self, shape: Sequence[Extent], number: Value) -> None:
        self.shape, self.dtype, self.number = tuple(shape), number.dtype, number

    @cached_property
    def expr(self) -> relax.Expr:
        return self.number.viewed("broadcast_to", self.shape, lambda at: (), ()).expr

    def cast(self, dtype: str) -> Value:
        return self if dtype == self.dtype else Filled(self.shape, self.number.cast(dtype))

    def viewed(
        self,
        name: str,
        shape: Sequence[Extent],
        source: Callable[[Index], Index],
        key: Hashable = None,
    ) -> Value:
        return self.number.broadcast(shape)


def empty(shape: Sequence[Extent], dtype: str) -> Value:
    return (
        Empty(shape, dtype) if any_varies(*shape) else Value(np.empty([*map(fixed, shape)], dtype))
    )


def zeros(shape: Sequence[Extent], dtype: str) -> Value:
    if any_varies(*shape):
        return scalar(0, dtype).broadcast(shape)
    return Value(np.zeros([*map(fixed, shape)], dtype))


def scalar(number: Extent | float, dtype: str) -> Value:
    """A number as a tensor of no dimensions. A size is worked out in each call."""
    if isinstance(number, Dim):
        return stage("size", [], lambda at: constant(number, dtype).expr, key=(number, dtype))
    return Value(np.asarray(number).astype(dtype))


def arange(span: Span, dtype: str = "int64") -> Value:
    """The positions of a span, as a tensor."""
    if not any_varies(span.start, span.count):
        return Value((np.arange(fixed(span.count)) * span.step + fixed(span.start)).astype(dtype))

    def element(at: Index) -> tirx.Expr:
        return Scalar(at[0] * span.step + as_index(span.start)).to(dtype).expr

    return stage("arange", [span.count], element, key=(span, dtype))


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    """Join tensors along an axis, leaving out those that are empty."""
    filled = [part for part in parts if part.size] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    if any(part.varies for part in filled):
        axis, first = filled[0].axis(axis), filled[0]
        words = f"the shapes {[[*x.shape] for x in filled]} cannot be joined along axis {axis}"
        for part in filled[1:]:
            if (part.rank, part.dtype) != (first.rank, first.dtype):
                raise DefinitionError(words)
            for n in (n for n in range(first.rank) if n != axis):
                require_equal(first.shape[n], part.shape[n], words)
        shapes = tuple(part.shape for part in filled)
        read = (part.number if isinstance(part, Filled) else part for part in filled)
        return layer("concatenate", partial(joined, axis, shapes), *read, key=(axis, shapes))
    return emit(relax.op.concat, [part.expr for part in filled], axis)


def sources(results: Iterable[Value], given: Iterable[Value] = ()) -> Iterator[relax.Expr]:
    """The calls and the model's inputs that results are computed from, back to those `given`."""
    seen = {x.expr for x in given if x.data is None}
    waiting = [x.expr for x in results if x.data is None]
    while waiting:
        expr = waiting.pop()
        if is_variable(expr) and expr not in seen:
            seen.add(expr)
            if (made := relax.BlockBuilder.current().lookup_binding(expr)) is None:
                yield expr
            waiting.append(made)
        elif isinstance(expr, relax.Call):
            yield expr
            waiting.extend(expr.args)
        elif isinstance(expr, relax.Tuple):
            waiting.extend(expr.fields)
        elif isinstance(expr, relax.TupleGetItem):
            waiting.append(expr.tuple_value)


def build_module(
    params: Sequence[relax.Var], body: Callable[[], Sequence[relax.Expr]]
) -> tvm.IRModule:
    """The module whose `main` has the layers that `body` adds, and returns its results.

    Its large constants are further parameters, which `graph_of_operators` knows as such.
    """
    builder, output = relax.BlockBuilder(), relax.Tuple([])
    token = _defined.set({})
    with collecting() as weights, builder.function("main", [*params]):
        try:
            with builder.dataflow():
                output = builder.emit_output(relax.Tuple([*body()]))
        finally:  # TVM prints a warning for a function that is left open.
            _defined.reset(token)
            builder.emit_func_output(output)
    return weights.added_to(builder.get())
