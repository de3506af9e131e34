"""Convert an ONNX graph, node by node, into a Relax module."""

from __future__ import annotations

import warnings
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import tvm
from tvm import relax

from searchpolicy.graph.frontends.ops.sizes import any_varies, as_tir
from searchpolicy.graph.frontends.ops.values import Value, build_module, empty, require_supported
from searchpolicy.ir.definition.dims import Extent, NotFixed
from searchpolicy.support.errors import DefinitionError, UsageError, last_line
from searchpolicy.support.units import DTYPES

from . import branches
from .converters import CONVERTERS
from .fused_options import unsupported_options
from .movement import OF_UNKNOWN_SIZE, UNKNOWN_SIZE, dense
from .node import Node, Operand, Outputs, dtype_of
from .recurrent import StepCount
from .refusals import Refusals
from .schemas import (
    LONGEST_SHAPE,
    STANDARD_DOMAINS,
    Result,
    attributes_of,
    definition_of,
    folded,
    has_definition,
    inferred,
    schema_of,
    with_attributes,
)
from .shape_arithmetic import worked_out
from .structure import FunctionKey, callee, functions_of, graphs_in, nodes_on_data
from .weights import array_of

# What follows from a refused operator is missing from it.
Scope = MutableMapping[str, Operand]
# These run as TVM wrote them, or from tables that are made at import.
_ONLY_FIXED = ("TopK", "CumProd", "MaxUnpool", "RoiAlign", "MaxRoiPool", "GridSample", "AffineGrid")


def _operator(proto: onnx.NodeProto) -> str:
    is_standard = proto.domain in STANDARD_DOMAINS
    return str(proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}")


def _opset(imports: Iterable[onnx.OperatorSetIdProto], default: int = 1) -> int:
    return next((each.version for each in imports if each.domain in STANDARD_DOMAINS), default)


def _weights(graph: onnx.GraphProto) -> dict[str, Operand]:
    found: dict[str, Operand] = {each.name: Value(array_of(each)) for each in graph.initializer}
    return found | {each.values.name: Value(dense(each)) for each in graph.sparse_initializer}


def _variable(name: str, shape: Sequence[Extent], dtype: str) -> relax.Var:
    return relax.Var(name, relax.TensorType([*map(as_tir, shape)], dtype))


def _converted(node: Node) -> Outputs:
    """What the node's converter gives. One that needs a fixed size fails on a Dim."""
    try:
        if node.op in _ONLY_FIXED and node.varies:
            raise TypeError
        return CONVERTERS[_operator(node.proto)](node)
    except TypeError as error:
        if not node.varies:
            raise
        shapes = " and ".join(str([*x.shape]) for x in node.operands if isinstance(x, Value))
        raise NotFixed(f"it cannot take sizes that vary, and its inputs are {shapes}") from error


def _stand_ins(node: Node, results: Sequence[Result]) -> Scope:
    """Tensors like a refused node's results, so that the nodes after it can be tried too."""
    if all(x.data is not None for x in node.operands if isinstance(x, Value)):
        return {}
    return {
        name: Value(_variable(name, result.shape, result.dtype))
        for name, result in zip(node.proto.output, results, strict=False)
        if result.shape is not None and all(result.shape) and result.dtype in DTYPES
    }


@dataclass(frozen=True)
class _Walk:
    """Goes through the nodes of one graph or function, and on past those that it must refuse.

    `within` names the node that the graph belongs to. It is not `sure` to run if it is a branch
    whose condition is unknown. `on_data` has the names of tensors that depend on the inputs.
    """

    refusals: Refusals
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    on_data: set[str]
    surveyed: set[tuple[FunctionKey, bool]]
    steps: StepCount
    opset: int
    within: str = ""
    sure: bool = True
    makers: dict[Value, Node] = field(default_factory=dict)

    @classmethod
    def of(cls, model: onnx.ModelProto, inputs: Iterable[str], refusals: Refusals) -> _Walk:
        on_data = {name for proto in nodes_on_data(model.graph, inputs) for name in proto.output}
        opset = _opset(model.opset_import)
        return cls(refusals, functions_of(model), on_data, set(), StepCount(), opset)

    def _place(self, proto: onnx.NodeProto) -> str:
        return f"(at {proto.name or ''.join(proto.output[:1])!r:.80}{self.within})"

    def _inside(self, proto: onnx.NodeProto, function: onnx.FunctionProto | None = None) -> _Walk:
        within = self.within or f", in {_operator(proto):.80} {self._place(proto)[1:-1]}"
        opset = _opset(function.opset_import, self.opset) if function else self.opset
        return replace(self, opset=opset, within=within)

    def _refuse(self, proto: onnx.NodeProto, cause: Exception | str) -> None:
        self.refusals.add(f"operator {_operator(proto)}", self._place(proto), cause, self.sure)

    def _admits(self, proto: onnx.NodeProto) -> bool:
        """Whether the node may be converted, by what can be told without its operands."""
        if callee(proto) in self.functions:
            return True
        is_known = _operator(proto) in CONVERTERS or _operator(proto) == "If"
        if not is_known and not has_definition(schema_of(proto.domain, proto.op_type, self.opset)):
            self.refusals.add_operator(_operator(proto), self._place(proto), self.sure)
            return False
        for why in (options := unsupported_options(_operator(proto), proto)):
            self._refuse(proto, why)
        return not options

    def survey(self, protos: Iterable[onnx.NodeProto]) -> None:
        """Note what is unsupported in nodes whose operands are unknown."""
        for proto in protos:
            self._admits(proto)
            if proto.op_type in OF_UNKNOWN_SIZE and self.on_data.intersection(proto.output):
                self._refuse(proto, UNKNOWN_SIZE)
            for graph in graphs_in(proto):
                replace(self._inside(proto), sure=False).survey(graph.node)
            function = self.functions.get(callee(proto))
            if function and (callee(proto), self.sure) not in self.surveyed:
                self.surveyed.add((callee(proto), self.sure))
                self._inside(proto, function).survey(function.node)

    def convert(self, protos: Iterable[onnx.NodeProto], scope: Scope) -> None:
        """Add the nodes' results to the scope."""
        for proto in protos:
            if not all(name in scope for name in proto.input if name):
                self.survey([proto])
                continue
            operands = [scope[name] if name else None for name in proto.input]
            node = Node(proto, operands, {}, self.opset, self.makers)
            schema, results = schema_of(proto.domain, proto.op_type, self.opset), []
            is_admitted = self._admits(proto)
            try:
                node = replace(node, attributes=attributes_of(proto, schema))
                results = inferred(node, schema)
                if is_admitted:
                    scope.update(self._results(node, results, scope))
                    continue
            except Exception as error:
                if is_admitted:
                    self._refuse(proto, error)
            if not is_admitted:
                self.survey([proto])
            scope.update(_stand_ins(node, results))

    def _results(self, node: Node, results: Sequence[Result], scope: Scope) -> Scope:
        proto = node.proto
        if function := self.functions.get(callee(proto)):
            return self._called(node, with_attributes(function, proto.attribute), results)
        if _operator(proto) == "If":
            return self._branched(node, scope)
        made: Outputs = folded(node, results) or worked_out(node)
        if made is None and _operator(proto) not in CONVERTERS:
            definition = definition_of(node, schema_of(proto.domain, proto.op_type, self.opset))
            return self._called(node, definition, results)
        if made is None:
            self.steps.add(node)
            made = _converted(node)
            if isinstance(made, Value) and made.dtype in ("int32", "int64"):
                if all(made is not x for x in node.operands):
                    self.makers[made] = node
        outputs = [*made] if isinstance(made, tuple) else [made]
        if any(proto.output[len(outputs) :]):
            raise DefinitionError(f"it has no output {len(outputs)}")
        return dict(zip(proto.output, map(Result.typed, results, outputs), strict=False))

    def _called(self, node: Node, function: onnx.FunctionProto, results: Sequence[Result]) -> Scope:
        if any(node.proto.output[len(function.output) :]):
            raise DefinitionError(f"it has no output {len(function.output)}")
        scope: Scope = dict.fromkeys(function.input)
        scope.update(zip(function.input, node.operands, strict=False))
        self._inside(node.proto, function).convert(function.node, scope)
        named = zip(node.proto.output, function.output, results, strict=False)
        return {name: kind.typed(scope[inner]) for name, inner, kind in named if inner in scope}

    def _branch(self, node: Node, name: str, outer: Scope) -> list[Operand] | None:
        graph = node.get(name)
        scope = ChainMap(_weights(graph), outer)
        self._inside(node.proto).convert(graph.node, scope)
        names = [value.name for value in graph.output]
        if len(names) != len(node.proto.output):
            raise DefinitionError(f"its {name} has {len(names)} outputs")
        return [scope[name] for name in names] if all(name in scope for name in names) else None

    def _branched(self, node: Node, outer: Scope) -> Scope:
        made: Sequence[Operand] | None
        if node[0].data is not None:
            made = self._branch(node, "then_branch" if node[0].data.all() else "else_branch", outer)
        else:
            then, otherwise = (self._branch(node, n, outer) for n in ("then_branch", "else_branch"))
            if then is None or otherwise is None:
                raise node.unknown(0, "a branch cannot be imported")
            made = branches.selected(node, then, otherwise, outer.values())
        return dict(zip(node.proto.output, made or (), strict=False))


def _require_tensor(value: onnx.ValueInfoProto) -> None:
    if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
        what = kind.removesuffix("_type").replace("_", " ")
        raise DefinitionError(f"it is declared as {what!r}. Inputs and outputs must be tensors")
    if declared := value.type.tensor_type.elem_type:
        require_supported(dtype_of(declared))


def _require_as_declared(value: onnx.ValueInfoProto, x: Operand) -> Value:
    if not isinstance(x, Value):
        raise DefinitionError("it is not a tensor")
    if (declared := value.type.tensor_type.elem_type) and dtype_of(declared) != x.dtype:
        raise DefinitionError(f"it is {x.dtype}, but is declared as {dtype_of(declared)}")
    require_supported(x.dtype)
    return x


def _check_arguments(graph: onnx.GraphProto, inputs: Iterable[str], refusals: Refusals) -> set[str]:
    """Note the inputs and outputs that no call could pass, and return their names."""
    names, refused = set(inputs), set()
    given = [value for value in graph.input if value.name in names]
    for what, values in (("input", given), ("output", graph.output)):
        for value in values:
            try:
                _require_tensor(value)
                if what == "input" and not value.type.tensor_type.elem_type:
                    raise DefinitionError("it has no type")
            except (DefinitionError, KeyError) as error:
                refusals.add(what, f"{value.name!r:.80}", error)
                refused.add(value.name)
    return refused


def require_known_operators(model: onnx.ModelProto, inputs: Iterable[str], label: str) -> None:
    """Make the refusals that need neither shapes nor weights."""
    walk = _Walk.of(model, inputs, Refusals())
    _check_arguments(model.graph, inputs, walk.refusals)
    walk.survey(model.graph.node)
    walk.refusals.require_none(label)


def to_relax(
    model: onnx.ModelProto,
    shapes: Mapping[str, Sequence[Extent]],
    fixed: Mapping[str, np.ndarray],
    label: str,
    nodes: int | None = None,
) -> tuple[tvm.IRModule, list[Value]]:
    """Convert a model, given the values of its `fixed` inputs and the shapes of the others.

    Also returns every output. The module leaves out empty inputs and outputs.
    Errors call the model `label`. With `nodes`, it converts only so many of the first.
    """
    fixable = [
        name
        for name, shape in shapes.items()
        if not shape[1:] and not any_varies(*shape) and sum(shape) <= LONGEST_SHAPE
    ]
    graph, walk, outputs = model.graph, _Walk.of(model, shapes, Refusals(fixable)), list[Value]()
    refused = _check_arguments(graph, [*shapes, *fixed], walk.refusals)

    def body() -> list[relax.Expr]:
        scope = _weights(graph) | {name: Value(x) for name, x in {**params, **fixed}.items()}
        scope |= {n: empty(shapes[n], dtype) for n, dtype in dtypes.items() if n not in params}
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            walk.convert(graph.node[:nodes], scope)
        for value in (v for v in graph.output if v.name in scope and v.name not in refused):
            try:
                outputs.append(_require_as_declared(value, scope[value.name]))
            except DefinitionError as error:
                walk.refusals.add("output", f"{value.name!r:.80}", error)
        walk.refusals.require_none(label)
        if not any(x.size for x in outputs):
            raise DefinitionError(
                f"{label} cannot be imported: all its outputs are empty tensors. If a 0 in an "
                "input's shape means an open size, give that shape."
            )
        return [x.expr for x in outputs if x.size]

    try:
        dtypes = {
            v.name: dtype_of(v.type.tensor_type.elem_type)
            for v in graph.input
            if v.name in shapes and v.name not in refused
        }
        params = {n: _variable(n, shapes[n], t) for n, t in dtypes.items() if 0 not in shapes[n]}
        return build_module([*params.values()], body), outputs
    except DefinitionError:
        raise
    except (ValueError, TypeError, KeyError, IndexError, MemoryError) as error:
        why = last_line(error)
        raise UsageError(f"{label} has damaged weights or types: {why:.300}") from error
