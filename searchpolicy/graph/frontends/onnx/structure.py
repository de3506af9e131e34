"""How a model's nodes, nested graphs and functions hang together, whatever the shapes."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx

from searchpolicy.graph.graph import MOST_LAYERS, require_few_operators
from searchpolicy.support.errors import DefinitionError, UsageError

FunctionKey = tuple[str, str, str]
_MOST_CALLED_NODES = 20 * MOST_LAYERS  # Most nodes of an exported model only compute shapes.
_DEEPEST_CALL = 32


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def callee(proto: onnx.NodeProto) -> FunctionKey:
    return proto.domain, proto.op_type, proto.overload


def graphs_in(proto: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in proto.attribute if each.HasField("g")]


def all_nodes(protos: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of the graphs that are nested in them."""
    for proto in protos:
        yield proto
        for graph in graphs_in(proto):
            yield from all_nodes(graph.node)


def weight_names(graph: onnx.GraphProto) -> set[str]:
    sparse = (each.values for each in graph.sparse_initializer)
    return {each.name for each in (*graph.initializer, *sparse)}


def nodes_on_data(graph: onnx.GraphProto, inputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that depend on the elements of the inputs, and not just on their shapes."""
    data, found = set(inputs), []
    for proto in graph.node:
        readers = (each for each in all_nodes([proto]) if each.op_type not in ("Shape", "Size"))
        if any(data.intersection(each.input) for each in readers):
            data.update(filter(None, proto.output))
            found.append(proto)
    return found


def branches_that_read(graph: onnx.GraphProto, names: set[str]) -> dict[str, bool]:
    """The condition of each If of which just one branch reads any of `names`, and its value."""
    found = {}
    for proto in (each for each in graph.node if each.op_type == "If" and each.input):
        readers = [
            each.name
            for each in proto.attribute
            if any(names.intersection(inner.input) for inner in all_nodes(each.g.node))
        ]
        if len(readers) == 1:
            found[proto.input[0]] = readers == ["then_branch"]
    return found


def _require_in_order(
    protos: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Mapping[str, None], label: str
) -> None:
    known = ChainMap({"": None}, given)  # type: ignore[arg-type]
    for proto in protos:
        if lost := [name for name in proto.input if name not in known]:
            why = f"nothing makes {min(lost)!r:.80} before it is read"
            raise UsageError(f"{label} is damaged: {why}.")
        for graph in graphs_in(proto):
            _require_whole(graph, known, label)
        known.update(dict.fromkeys(proto.output))
    if lost := [name for name in outputs if name not in known]:
        raise UsageError(f"{label} is damaged: nothing makes its output {min(lost)!r:.80}.")


def _require_whole(graph: onnx.GraphProto, outer: Mapping[str, None], label: str) -> None:
    given = dict.fromkeys([*weight_names(graph), *(value.name for value in graph.input)])
    outputs = [value.name for value in graph.output]
    _require_in_order(graph.node, outputs, ChainMap(given, outer), label)  # type: ignore[arg-type]


def _require_few_calls(model: onnx.ModelProto, label: str) -> None:
    functions = functions_of(model)
    bodies = {key: [*map(callee, all_nodes(each.node))] for key, each in functions.items()}
    sizes, depths = dict[FunctionKey, int](), dict[FunctionKey, int]()
    try:
        for key in filter(bodies.get, graphlib.TopologicalSorter(bodies).static_order()):
            sizes[key] = 1 + sum(sizes.get(inner, 1) for inner in bodies[key])
            depths[key] = 1 + max(depths.get(inner, 0) for inner in bodies[key])
            if depths[key] > _DEEPEST_CALL:
                raise DefinitionError(f"{label} nests its functions over {_DEEPEST_CALL} deep.")
    except graphlib.CycleError as error:
        name = error.args[1][0][1]
        raise UsageError(f"{label} is damaged: its function {name!r:.80} calls itself.") from None
    count = sum(sizes.get(callee(proto), 0) for proto in all_nodes(model.graph.node))
    if count > _MOST_CALLED_NODES:
        raise DefinitionError(
            f"{label} calls functions of {count} nodes, and the limit is {_MOST_CALLED_NODES}."
        )


def require_sound(model: onnx.ModelProto, inputs: Iterable[str], label: str) -> None:
    """Refuse a model that is damaged or too large, before any operator is converted."""
    _require_whole(model.graph, {}, label)
    for function in model.functions:
        _require_in_order(function.node, function.output, dict.fromkeys(function.input), label)
    _require_few_calls(model, label)
    on_data = nodes_on_data(model.graph, inputs)
    require_few_operators(sum(p.op_type not in ("Identity", "Dropout") for p in on_data), label)
