"""Walk a trace, and build the Relax function that computes the same."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import TypeAlias

import torch
import tvm
from torch import fx
from torch.fx.node import Argument
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from searchpolicy.graph.frontends.ops.sizes import any_varies, as_tir, varying
from searchpolicy.graph.frontends.ops.values import MOST_GROWTH, Value, build_module, emit, empty
from searchpolicy.ir.definition.dims import Dim, Extent, NotFixed, limits, product
from searchpolicy.support.errors import DefinitionError, last_line
from searchpolicy.support.units import DTYPES

from .arrays import type_name
from .call import Call, Changed, Constant, Number, SizeNumber, cast
from .converters import CONVERTERS, NEED_FIXED_SHAPES
from .deferred import Deferred
from .elementwise import TAKE_NUMBERS
from .indexing import provided
from .narrow import Unpacked, as_formula, unpacks
from .running import Args, Kwargs
from .symbols import Symbols
from .tracing import Trace

# What tracing saw in a node's place.
Example: TypeAlias = "torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool"
aten = torch.ops.aten
_ASSERTIONS = ("_assert_async", "_assert_scalar")
_ABOUT_MEMORY = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
# What Python computes with the result of `item`, under ATen's names.
_OF_NUMBERS = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and_": "bitwise_and",
    "or_": "bitwise_or", "sym_float": "_to_copy", "sym_not": "logical_not", "sym_max": "maximum",
    "sym_min": "minimum", "_sym_sqrt": "sqrt",
}  # fmt: skip
_NUMBERS = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


def _name(node: fx.Node) -> str:
    target = node.target
    name = getattr(target, "overloadpacket", target).__name__
    namespace = getattr(target, "namespace", "aten")
    return str(_OF_NUMBERS.get(name, name) if namespace == "aten" else f"{namespace}_{name}")


def described(node: fx.Node) -> str:
    """A node's operator and name, for a message."""
    maker = node.args[0] if node.target is operator.getitem else node
    target = maker.target if hasattr(maker.target, "namespace") else maker.target.__name__
    return f"{target} (at {maker.name!r})"


def _leaves(tree: Argument) -> list[object]:
    found: list[object] = []
    fx.node.map_aggregate(tree, found.append)
    return found


def is_empty(example: torch.Tensor) -> bool:
    return any(isinstance(size, int) and not size for size in example.shape)


def _type(example: Example, symbols: Symbols) -> tuple[tuple[Extent, ...], str]:
    if type(example) in _NUMBERS:
        return (), _NUMBERS[type(example)]
    shape = tuple(map(symbols.extent, example.shape))
    if negative := [size for size in shape if limits(size)[0] < 0]:
        raise NotFixed(f"its result has the size {negative[0]}, which may be negative")
    if (dtype := type_name(example.dtype)) not in DTYPES:
        raise ValueError(f"the type {dtype} is not supported")
    return shape, dtype


class _Translator:
    """Converts a trace's nodes, each to a Value, a Python value, or a sequence of results."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._symbols = trace, trace.symbols
        self._values: dict[fx.Node, Argument] = {}
        self._conditions: list[Value] = []

    def results(self, inputs: Sequence[Value], results: Sequence[fx.Node]) -> list[Value]:
        trace, values = self._trace, self._values
        values |= {
            node: Constant(slot.tensor) for slot, node in trace.placeholders.items() if slot.is_held
        }
        values |= {trace.placeholders[s]: x for s, x in zip(trace.inputs, inputs, strict=True)}
        nodes = _needed(trace, results)
        last_use = {source: node for node in nodes for source in _sources(trace, node)}
        kept = {*results}
        for node in nodes:
            try:
                values[node] = self._value(node)
            except Exception as error:
                raise DefinitionError(
                    f"The operator {described(node)} cannot be imported: {last_line(error):.300}."
                ) from error
            for source in _sources(trace, node):
                if last_use[source] is node and source not in kept:
                    del values[source]
        found = [values[node] for node in results]
        if empty := [n for n, value in enumerate(found) if not value.size]:
            raise DefinitionError(f"The model's output {empty[0]} is an empty tensor.")
        return [reduce(provided, self._conditions, found[0]), *found[1:]] if found else []

    def _value(self, node: fx.Node) -> Argument:
        if node.op == "get_attr":
            return Constant(getattr(self._trace.constants, str(node.target)))
        name, example = _name(node), node.meta.get("val")
        if self._symbols.is_known(example):
            return self._symbols.extent(example)
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self._argument)
        if node.target is operator.getitem:
            result = args[0][args[1]]
            if not callable(result):
                return result
            return self._empty(example) or self._like(result(), example)
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise ValueError("it draws random numbers. For dropout, export after module.eval()")
        leaves = _leaves((args, kwargs))
        operands = [leaf for leaf in leaves if isinstance(leaf, Value)]
        if not any_varies(*leaves) and _folds(name, operands, example):
            return self._constant(node, args, kwargs, operands)
        if name in _ASSERTIONS:
            return self._conditions.append(args[0])
        if nothing := self._empty(example):
            return nothing
        if any(isinstance(operand, Number) for operand in operands) and name not in TAKE_NUMBERS:
            raise ValueError("one of its sizes or settings depends on data")
        if name in NEED_FIXED_SHAPES or name not in CONVERTERS:
            sizes = (size for leaf in leaves for size in getattr(leaf, "shape", [leaf]))
            if varied := next((size for size in sizes if isinstance(size, Dim)), None):
                known = "needs fixed sizes" if name in CONVERTERS else "is not supported"
                raise NotFixed(f"it {known}, and {varied} varies")
        if name in TAKE_NUMBERS:
            args = tuple(map(_as_operand, args))
            kwargs = {key: _as_operand(value) for key, value in kwargs.items()}
        return self._converted(node, args, kwargs)

    def _argument(self, leaf: Argument) -> Argument:
        if isinstance(leaf, torch.SymInt):
            return self._symbols.extent(leaf)
        return self._values[leaf] if isinstance(leaf, fx.Node) else leaf

    def _constant(
        self, node: fx.Node, args: Args, kwargs: Kwargs, operands: Sequence[Value]
    ) -> Argument:
        """The result of an operator on constants."""
        if unpacks(_name(node), operands) and not is_empty(node.meta["val"]):
            with suppress(ValueError, TypeError, DefinitionError):  # torch can compute any.
                formula = self._converted(node, *fx.node.map_aggregate((args, kwargs), as_formula))
                if isinstance(formula, Deferred):
                    return Unpacked(formula, partial(_folded, node, args, kwargs))
        return _folded(node, args, kwargs)

    def _empty(self, example: Example) -> Value | None:
        if not isinstance(example, torch.Tensor) or product(
            shape := _type(example, self._symbols)[0]
        ):
            return None
        if any_varies(*shape):
            return empty(shape, type_name(example.dtype))
        return Constant(torch.empty(shape, dtype=example.dtype))

    def _like(self, value: Value, example: Example) -> Value:
        """A converter's result, in the type and the shape of torch's."""
        shape, dtype = _type(example, self._symbols)
        value, is_number = cast(value, dtype).reshape(shape), type(example) in _NUMBERS
        if isinstance(value, Number) == is_number:
            return value
        if is_number:
            return Number(value.expr)
        return (
            value.viewed("copy", [], lambda at: at)
            if isinstance(value, Deferred)
            else Value(value.expr)
        )

    def _converted(self, node: fx.Node, args: Args, kwargs: Kwargs) -> Argument:
        example = node.meta["val"]
        first = example[0] if isinstance(example, tuple | list) else example
        shape, dtype = _type(first, self._symbols)
        if not (converter := CONVERTERS.get(_name(node))):
            return self._like(self._by_relax(node), example)
        examples = fx.node.map_arg(node.args, lambda source: source.meta.get("val"))
        settings = {key: value for key, value in kwargs.items() if key not in _ABOUT_MEMORY}
        key = node.target, repr(fx.node.map_aggregate((args, settings), _without_tensor))
        call = Call(_name(node).strip("_"), shape, dtype, examples, key)
        result = converter(call, *args, **settings)
        return self._like(result, example) if isinstance(result, Value) else result

    def _by_relax(self, node: fx.Node) -> Value:
        """Convert one of the few that only TVM's importer knows, such as `roi_align`."""
        importer = ExportedProgramImporter()
        if not (convert := importer.convert_map.get(getattr(node.target, "__name__", ""))):
            raise ValueError("it is not supported")
        importer.block_builder = relax.BlockBuilder.current()
        importer.env = {source: self._values[source].expr for source in node.all_input_nodes}
        return emit(convert, node)


def _folds(name: str, operands: Sequence[Value], example: Example) -> bool:
    """Whether torch computes it now, from weights alone. Its result is then exactly torch's."""
    if name.startswith("empty") or not all(isinstance(x, Constant) for x in operands):
        return False
    if name not in CONVERTERS or name == "arange" or not isinstance(example, torch.Tensor):
        return True
    if any(not x.size for x in operands) or not isinstance(size := example.numel(), int):
        return True
    return size <= sum(x.size for x in operands) + MOST_GROWTH


def _without_tensor(argument: Argument) -> Argument:
    return ... if isinstance(argument, Value) else argument


def _as_operand(argument: Argument) -> Argument:
    return SizeNumber(argument) if isinstance(argument, Dim) else argument


def _sources(trace: Trace, node: fx.Node) -> list[fx.Node]:
    """The nodes that it is computed from. A size is known without them."""
    return [] if trace.symbols.is_known(node.meta.get("val")) else node.all_input_nodes


def _needed(trace: Trace, results: Sequence[fx.Node]) -> list[fx.Node]:
    needed, nodes = {*results}, []
    for node in reversed(trace.graph.nodes):
        asserts = node.op == "call_function" and _name(node) in _ASSERTIONS
        if node.op != "placeholder" and (node in needed or asserts):
            nodes.append(node)
            needed.update(_sources(trace, node))
    return nodes[::-1]


def _folded(node: fx.Node, args: Args, kwargs: Kwargs) -> Argument:
    args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: getattr(x, "tensor", x))
    if node.target is aten.clone.default and args[0].stride() == node.meta["val"].stride():
        return Constant(args[0])
    result = node.target(*args, **kwargs)
    if isinstance(result, tuple | list):
        return [*map(Constant, result)]
    return Constant(result) if isinstance(result, torch.Tensor) else result


def to_relax(trace: Trace, results: Sequence[fx.Node]) -> tvm.IRModule:
    """The module whose `main` takes the trace's inputs, and returns these nodes' values."""
    params = []
    for slot in trace.inputs:
        if (dtype := type_name(slot.fake.dtype)) not in DTYPES:
            raise DefinitionError(f"{slot.name} has the type {dtype}, which is not supported.")
        params.append(relax.Var(slot.name, relax.TensorType([*map(as_tir, slot.shape)], dtype)))

    def body() -> list[relax.Expr]:
        kinds = (Changed if slot in trace.updates else Value for slot in trace.inputs)
        inputs = [kind(param) for kind, param in zip(kinds, params, strict=True)]
        return [x.expr for x in _Translator(trace).results(inputs, results)]

    with torch.autocast("cpu", enabled=False), varying(trace.symbols.sizing):
        return build_module(params, body)
