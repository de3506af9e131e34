"""A program as a Relax module whose `main` calls one PrimFunc for each layer, and back."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tvm
from tvm import relax, tirx

from searchpolicy.ir.definition.dims import Extent, as_extent, dims_of, tensor_of
from searchpolicy.ir.definition.expr import Tensor
from searchpolicy.ir.definition.readers import Reader, constant_of
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError, UsageError
from searchpolicy.tasks.compute_dag import ComputeDAG

from .graph import MOST_LAYERS, Graph, Layer

LAYER_NAME = "searchpolicy.layer"
# By the number of a layer, and the position of one of its arguments.
Packs = Mapping[tuple[int, int], np.ndarray]
Nested: TypeAlias = "Tensor | tuple[Nested, ...]"  # What a Relax expression stands for.


def identifier(name: str) -> str:
    """A name with only what C allows in one."""
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def _type(tensor: Tensor) -> relax.TensorType:
    return relax.TensorType(tensor.shape, tensor.dtype)


def _callee(layer: Layer, func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A layer's function with its outputs last, as Relax passes them."""
    definition = layer.dag.definition
    is_output = [definition.is_output(tensor) for tensor in definition.arguments]
    params = [func.params[n] for n in sorted(range(len(is_output)), key=is_output.__getitem__)]
    reordered = tirx.PrimFunc(params, func.body, attrs=func.attrs)
    return reordered.without_attr("global_symbol").with_attr(LAYER_NAME, layer.name)


def _without_main(module: tvm.IRModule) -> tvm.IRModule:
    others = {name: f for name, f in module.functions_items() if name.name_hint != "main"}
    rest = tvm.IRModule(others, module.attrs, module.global_infos)
    return relax.transform.DeadCodeElimination()(rest)


def _nested_like(kind: tvm.ir.Type, results: Iterator[relax.Expr]) -> relax.Expr:
    if not hasattr(kind, "fields"):
        return next(results)
    return relax.Tuple([_nested_like(field, results) for field in kind.fields])


def to_relax(
    graph: Graph,
    callees: Sequence[tirx.PrimFunc] = (),
    packs: Packs | None = None,
    replacing: tvm.IRModule | None = None,
) -> tvm.IRModule:
    """Write a graph as a Relax module.

    `callees` take the place of the layers' naive functions, and may take `packs`.
    The result keeps the other functions of a module whose `main` it is `replacing`.
    """
    if graph.sizing:
        raise UsageError(
            "A model whose sizes vary has no Relax module, as each call chooses among its layers. "
            "Fix its sizes with shapes=, or build it."
        )
    builder = relax.BlockBuilder(None if replacing is None else _without_main(replacing))
    values = {tensor: relax.Var(identifier(tensor.name), _type(tensor)) for tensor in graph.inputs}
    params = [*values.values()]

    def shaped(tensor: Tensor, shape: tuple[int, ...]) -> relax.Expr:
        if tensor in graph.constants:
            return relax.const(np.array(graph.constants[tensor]).reshape(shape), tensor.dtype)
        is_same = tuple(map(int, values[tensor].ty.shape.values)) == shape
        return values[tensor] if is_same else builder.emit(relax.op.reshape(values[tensor], shape))

    def call(number: int, layer: Layer) -> None:
        name, definition = identifier(layer.name), layer.dag.definition
        func = callees[number] if callees else layer.dag.naive_function()
        callee = builder.add_func(_callee(layer, func), f"{name}_" if name == "main" else name)
        inputs = [
            relax.const(packs[number, n], seen.dtype)
            if packs and (number, n) in packs
            else shaped(layer.arguments[n], seen.shape)
            for n, seen in enumerate(definition.arguments)
            if not definition.is_output(seen)
        ]
        types = [*map(_type, definition.outputs)]
        result = builder.emit(relax.call_tir(callee, inputs, types if types[1:] else types[0]))
        for n, tensor in enumerate(layer.outputs):
            values[tensor] = builder.emit(result[n]) if types[1:] else result

    with builder.function("main", params):
        with builder.dataflow():
            for number, layer in enumerate(graph.layers):
                call(number, layer)
                for update in graph.updates_after.get(number, ()):
                    call(number, update.layer)
            results = [shaped(tensor, tensor.shape) for tensor in graph.outputs]
            result = relax.Tuple(results) if results[1:] else results[0]
            if replacing is not None:
                result = _nested_like(main_of(replacing).body.body.ty, iter(results))
            result = builder.emit_output(result)
        builder.emit_func_output(result)
    return builder.get()


def is_relax(what: object) -> bool:
    return isinstance(what, tvm.IRModule) and any(
        isinstance(function, relax.Function) for function in what.functions.values()
    )


def operator_name(expr: relax.Expr) -> str:
    """Such as "relax.add", or "" for what is no call of an operator."""
    return str(getattr(getattr(expr, "op", None), "name", ""))


class RelaxReader:
    """Reads each `call_tir` in a module's `main` as a layer."""

    def __init__(self, module: tvm.IRModule, sizing: Sizing | None = None) -> None:
        self._module, self.sizing, self.layers = module, sizing, dict[str, Layer]()
        self.values: dict[relax.Expr, Nested] = {}
        self.constants: dict[Tensor, np.ndarray] = {}
        self._dags: dict[str, ComputeDAG] = {}

    def read(self) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        """Find the layers. Returns the inputs and the outputs."""
        main = main_of(self._module)
        inputs = tuple(_parameter(var, self.sizing) for var in main.params)
        self.values.update(zip(main.params, inputs, strict=True))
        for binding in bindings_of(self._module):
            self.values[binding.var] = self.value(binding.value)
        return inputs, _flat(self.value(main.body.body))

    def dag_of(self, func: tirx.PrimFunc, inputs: int) -> ComputeDAG:
        return ComputeDAG(func)

    def refusal(self, what: str) -> str:
        return (
            f"The module's main has a {what}, and a program may only call PrimFuncs on tensors. "
            "Apply LegalizeOps first, or use import_model."
        )

    def value(self, expr: relax.Expr) -> Nested:
        if isinstance(expr, relax.Var):
            return self.values[expr]
        if isinstance(expr, relax.Tuple):
            return tuple(map(self.value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            fields = self.value(expr.tuple_value)
            assert isinstance(fields, tuple)
            return fields[expr.index]
        if isinstance(expr, tvm.ir.GenericConst):
            if expr not in self.values:
                data = expr.value.numpy()
                tensor = Tensor("constant", data.shape, str(expr.value.dtype))
                self.values[expr], self.constants[tensor] = tensor, data
            return self.values[expr]
        what = operator_name(expr) or type(expr).__name__
        if what != "relax.call_tir" or (len(expr.args) > 2 and not self.sizing):
            raise DefinitionError(self.refusal(what))
        tensors = expr.args[1]
        if self.sizing and isinstance(tensors, relax.Tuple):  # A callee finds sizes by name.
            tensors = relax.Tuple([x for x in tensors.fields if isinstance(x.ty, relax.TensorType)])
        return self._call(expr.args[0], _flat(self.value(tensors)))

    def _call(self, callee: relax.GlobalVar, inputs: Sequence[Tensor]) -> Nested:
        if len(self.layers) >= MOST_LAYERS:
            raise DefinitionError(f"A program may have at most {MOST_LAYERS} layers.")
        func, symbol = self._module[callee], str(callee.name_hint)
        dag = self._dags[symbol] = self._dags.get(symbol) or self.dag_of(func, len(inputs))
        stem = str(func.attrs.get(LAYER_NAME, symbol))
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in self.layers)
        if dag.definition.outputs != list(dag.definition.arguments[len(inputs) :]):
            raise DefinitionError(f"{symbol} must write its last arguments, and no others.")
        outputs = results_of(name, dag)
        self.layers[name] = Layer(name, dag, (*inputs, *outputs))
        return outputs if outputs[1:] else outputs[0]


def results_of(name: str, dag: ComputeDAG) -> tuple[Tensor, ...]:
    """New tensors for the outputs of the layer called `name`."""
    outputs = dag.definition.outputs
    return tuple(
        tensor_of(f"{name}.{n}" if outputs[1:] else name, dims_of(tensor), tensor.dtype)
        for n, tensor in enumerate(outputs)
    )


def _parameter(var: relax.Var, sizing: Sizing | None) -> Tensor:
    given = var.ty.shape if isinstance(var.ty, relax.TensorType) else None
    reader, shape = Reader(sizing), list[Extent | None]()
    for size in given.values if isinstance(given, relax.ShapeExpr) else ():
        shape.append(as_extent(bound) if (bound := reader.bound(size)) else constant_of(size))
    known = [extent for extent in shape if extent is not None]
    if known != shape or not isinstance(given, relax.ShapeExpr):
        raise DefinitionError(f"The parameter {var.name} must be a tensor of a fixed shape.")
    return tensor_of(str(var.name), known, str(var.ty.dtype))


def _flat(value: Nested) -> list[Tensor]:
    return [t for part in value for t in _flat(part)] if isinstance(value, tuple) else [value]


def main_of(module: tvm.IRModule) -> relax.Function:
    functions = {str(name.name_hint): f for name, f in module.functions.items()}
    if not isinstance(main := functions.get("main"), relax.Function):
        raise DefinitionError("The module has no Relax function called main.")
    return main


def bindings_of(module: tvm.IRModule) -> list[relax.Binding]:
    return [binding for block in main_of(module).body.blocks for binding in block.bindings]


def from_relax(module: tvm.IRModule) -> Graph:
    """Read a module whose `main` only calls PrimFuncs."""
    inputs, outputs = (reader := RelaxReader(module)).read()
    given = {*inputs, *reader.constants}
    if not outputs or len({*given, *outputs}) < len(given) + len(outputs):
        raise DefinitionError("main must return results of its calls, each only once.")
    return Graph(tuple(reader.layers.values()), (*inputs, *outputs), reader.constants)
