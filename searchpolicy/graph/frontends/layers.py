"""Read a Relax module as a graph with one layer for each operator."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import relax, tirx

from searchpolicy.graph.graph import Graph, Layer
from searchpolicy.graph.relax_form import Nested, RelaxReader, operator_name
from searchpolicy.ir.definition.dims import Dim, axis_over, dim_of, dims_of, limits
from searchpolicy.ir.definition.expr import Load, Tensor, Var, unconditional_loads
from searchpolicy.ir.definition.externs import extern_of
from searchpolicy.ir.definition.graph import Op, in_stage_order
from searchpolicy.ir.definition.readers import Reader, constant_of
from searchpolicy.ir.definition.size_parts import reachable
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError
from searchpolicy.tasks.compute_dag import ComputeDAG

from .legalising import legalised
from .ops.sizes import varying
from .ops.weights import weights_of


def _copy(source: Tensor, name: str) -> Op:
    axes = tuple(axis_over(f"i{n}", size) for n, size in enumerate(dims_of(source)))
    return Op(name, (replace(source, name=name),), axes, body=(Load(source, axes),))


def _with_copies(inputs: Sequence[Tensor], ops: list[Op], results: Sequence[Tensor]) -> ComputeDAG:
    copies = [_copy(tensor, f"result{n}") for n, tensor in enumerate(results)]
    stages = [*(Op(tensor.name, (tensor,)) for tensor in inputs), *ops, *copies]
    return ComputeDAG(in_stage_order(stages, (*inputs, *(op.outputs[0] for op in copies))))


def _has_sizes(func: tirx.PrimFunc) -> bool:
    if not all(map(tirx.is_buffer_var, func.params)):
        return True
    if any(None in map(constant_of, param.shape) for param in func.params):
        return True
    free = tirx.analysis.undefined_vars(func.body, func.params)
    return not all(map(tirx.is_buffer_var, free))


def _require_long_enough(op: Op, sizing: Sizing) -> None:
    """Refuse an axis that outruns a dimension in some call. Relax lets pass what may be equal."""
    for read in () if op.where else unconditional_loads(*op.body):
        for index, size in zip(read.indices, dims_of(read.tensor), strict=True):
            if not isinstance(index, Var) or index not in op.all_axes or index.varies:
                continue
            room = size - dim_of(index)
            if isinstance(room, Dim) and limits(room)[0] < 0:
                if reachable(sizing, [room]).min() < 0:  # The limits may be too wide.
                    raise DefinitionError(
                        f"It reads {dim_of(index)} elements of a dimension of {size}, which is "
                        "shorter in some calls. Give the two the same size."
                    )


class _ModelReader(RelaxReader):
    """Reads a legalised model. An operator that cannot be analysed, such as a sort, runs as is."""

    def dag_of(self, func: tirx.PrimFunc, inputs: int) -> ComputeDAG:
        if self.sizing and _has_sizes(func):
            return self._sized_dag(func, self.sizing)
        try:
            with warnings.catch_warnings(action="ignore"):
                return ComputeDAG(func)
        except DefinitionError:
            reader = Reader()
            reader.begin(str(func.params[-1].name))
            tensors = tuple(reader.tensor(param, str(param.name)) for param in func.params)
            code = extern_of(reader, func, tensors[:inputs])
            whole = Op("whole", tensors[inputs:], opaque=code)
            return _with_copies(tensors[:inputs], [whole], whole.outputs)

    def _sized_dag(self, func: tirx.PrimFunc, sizing: Sizing) -> ComputeDAG:
        buffers = [param for param in func.params if tirx.is_buffer_var(param)]
        try:
            written = ComputeDAG(
                tirx.PrimFunc(buffers, func.body, attrs=func.attrs), sizing
            ).written
            for op in written.ops:
                _require_long_enough(op, sizing)
        except DefinitionError as error:
            raise DefinitionError(f"An operator cannot take sizes that vary. {error}") from None
        return ComputeDAG(written, sizing)

    def value(self, expr: relax.Expr) -> Nested:
        return () if operator_name(expr) == "relax.null_value" else super().value(expr)

    def refusal(self, what: str) -> str:
        if what == "relax.call_pure_packed":
            return "The model has an operator, such as NonZero, whose shape depends on its data."
        return (
            f"The model has the operator {what}, which is not supported. Every shape must be "
            "known from the inputs' shapes, and there can be no branch or loop."
        )


def graph_of_operators(
    module: tvm.IRModule, output_names: Sequence[str] = (), sizing: Sizing | None = None
) -> Graph:
    """Legalise a module, and read its `main`. Outputs that are not named here are numbered."""
    with varying(sizing):
        inputs, results = (reader := _ModelReader(legalised(module), sizing)).read()
    weights = weights_of(module)
    inputs, given = inputs[: len(inputs) - len(weights)], inputs[len(inputs) - len(weights) :]
    used = {*results, *(tensor for layer in reader.layers.values() for tensor in layer.inputs)}
    reader.constants.update(pair for pair in zip(given, weights, strict=True) if pair[0] in used)
    if not results:
        raise DefinitionError("The model returns no tensor.")
    if len(output_names) != len(results):
        output_names = [f"output{n}" if results[1:] else "output" for n in range(len(results))]
    # A copy makes each output distinct from the rest. Most are rewritten away.
    layers, outputs = [*reader.layers.values()], []
    for name, result in zip(output_names, results, strict=True):
        outputs.append(replace(result, name=name))
        layers.append(Layer("copy", _with_copies([result], [], [result]), (result, outputs[-1])))
    return Graph(tuple(layers), (*inputs, *outputs), reader.constants, sizing=sizing)
