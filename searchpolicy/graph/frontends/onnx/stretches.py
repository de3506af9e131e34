"""Run a quantised ONNX model in the stretches between its roundings.

One tie that falls the other way changes all that follows. So each rounding is taken out of the
graph: its result becomes an input, its operands become outputs, and it is run by itself.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import onnx
import tvm
from onnx import TensorProto, helper

from searchpolicy.graph.frontends.roundings import Rounding
from searchpolicy.graph.frontends.source import Arrays

from .file import OnnxSource, session_of
from .structure import all_nodes, graphs_in, nodes_on_data, weight_names

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# Where an integer product has its first factor, that one's zero point, and the same for its second.
_FACTORS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (0, 2, 1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (0, 2, 3, 5)),
    "MatMulIntegerToFloat": (0, 4, 1, 5),
    "QAttention": (0, 6, 1, 7),
}
_OTHERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits")
_NEW = "/searchpolicy."  # In the names that we add.


def _rounds(node: onnx.NodeProto) -> bool:
    has_output_scale = node.op_type == "QGemm" and any(node.input[7:8])
    return has_output_scale or node.op_type.startswith(("QLinear", "QuantizeLinear"))


def is_quantised(model: onnx.ModelProto) -> bool:
    nodes = all_nodes(model.graph.node)
    return any(_rounds(node) or node.op_type in (*_FACTORS, *_OTHERS) for node in nodes)


def _with_nodes(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> onnx.ModelProto:
    new = copy.deepcopy(model)
    del new.graph.node[:]
    new.graph.node.extend(nodes)
    return new


def _unfused(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The node as it is or, if it rounds out of sight, the two that ONNX Runtime fused into it."""
    if node.op_type != "DynamicQuantizeMatMul" or len(node.input) < 3 or not node.output:
        return [node]
    x, weight, weight_scale, *others = node.input
    made = [f"{node.output[0]}{_NEW}{part}" for part in ("codes", "scale", "zero")]
    product = copy.deepcopy(node)
    product.op_type = "MatMulIntegerToFloat"
    product.input[:] = [made[0], weight, made[1], weight_scale, made[2], *others]
    return [helper.make_node("DynamicQuantizeLinear", [x], made, made[0]), product]


def _roundings(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.NodeProto]]:
    """Each tensor that is rounded from data, with a node whose last result it is."""
    for node in nodes_on_data(graph, {value.name for value in graph.input} - weight_names(graph)):
        if node.op_type == "DynamicQuantizeLinear" and node.input and len(node.output) == 3:
            codes, scale, zero = node.output
            yield zero, node
            operands = [node.input[0], scale, zero]
            yield codes, helper.make_node("QuantizeLinear", operands, [codes], node.name)
        elif _rounds(node) and node.output:
            yield node.output[-1], node


def _exact_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes, in forms for which ONNX Runtime takes no shortcut.

    With no VNNI it saturates its products of uint8 and int8, but not those of two uint8.
    """
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in map(copy.deepcopy, graph.node):
        if node.op_type == "DynamicQuantizeLinear":
            types |= dict.fromkeys(node.output[::2], TensorProto.UINT8)
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0
        if places := _FACTORS.get(node.op_type):
            node.input.extend([""] * (places[-1] + 1 - len(node.input)))
            found = [types.get(node.input[n]) for n in places]
            if TensorProto.UINT8 in found[:2] and TensorProto.INT8 in found[2:]:
                for n in places[2:]:
                    old, node.input[n] = node.input[n], f"{node.output[0]}{_NEW}{n}"
                    yield from _made_unsigned(old, node.input[n])
        yield node


def _made_unsigned(old: str, new: str) -> Iterator[onnx.NodeProto]:
    """Nodes that add 128 to a tensor of int8. One that is left out is 0."""
    shift, wide, total = (f"{new}.{part}" for part in ("shift", "wide", "total"))
    value = helper.make_tensor(shift, TensorProto.INT32, [], [128])
    yield helper.make_node("Constant", [], [shift], value=value)
    if old:
        yield helper.make_node("Cast", [old], [wide], to=TensorProto.INT32)
        yield helper.make_node("Add", [wide, shift], [total])
    yield helper.make_node("Cast", [total if old else shift], [new], to=TensorProto.UINT8)


def _exact_session(model: onnx.ModelProto) -> InferenceSession:
    return session_of(_with_nodes(model, _exact_nodes(model.graph)))


def _declared(names: Iterable[str], arrays: Arrays) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(names, arrays, strict=True)
    ]


class QuantisedSource(OnnxSource):
    """A quantised ONNX model, as a RoundingSource.

    `to_relax` finds its `roundings`, by the name of each one's result, and makes those further
    outputs.
    """

    roundings: dict[str, onnx.NodeProto]

    def to_relax(self) -> tvm.IRModule:
        self._take_cached_branches()
        self._model = copy.deepcopy(self._model)
        graph = self._model.graph
        opened = [new for node in graph.node for new in self._opened(node)]
        nodes = [copy.deepcopy(new) for node in opened for new in _unfused(node)]
        del graph.node[:]
        graph.node.extend(nodes)
        outputs, found = self._model.graph.output, dict(_roundings(self._model.graph))
        shown = len(outputs)
        outputs.extend(map(helper.make_empty_tensor_value_info, found))
        module = super().to_relax()
        self.roundings = {t.name: found[t.name] for t in self._outputs[shown:] if t.size}
        del outputs[shown:], self._outputs[shown:]
        return module

    def _opened(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """The node or, for an If that a sample decides, the nodes of its branch.

        A merged decoder has all its roundings in one. The branch's weights move to the model.
        """
        graph, name = self._model.graph, "".join(node.input[:1])
        is_sample = name in self._samples and any(value.name == name for value in graph.input)
        if node.op_type != "If" or not is_sample or not node.output:
            return [node]
        self._fix({name: self._samples[name]})
        taken = "then_branch" if self._fixed[name].all() else "else_branch"
        branch = next((each.g for each in node.attribute if each.name == taken), None)
        if branch is None or len(branch.output) != len(node.output) or branch.sparse_initializer:
            return [node]
        made = weight_names(branch).union(*(each.output for each in branch.node))
        names = {old: f"{node.output[0]}{_NEW}{old}" for old in made if old}
        for each in all_nodes(branch.node):
            each.input[:] = [names.get(old, old) for old in each.input]
            each.output[:] = [names.get(old, old) for old in each.output]
        nested = (inner for each in all_nodes(branch.node) for inner in graphs_in(each))
        for each in (*branch.initializer, *(v for g in (branch, *nested) for v in g.output)):
            each.name = names.get(each.name, each.name)
        graph.initializer.extend(branch.initializer)
        pairs = zip(branch.output, node.output, strict=True)
        return [*branch.node, *(helper.make_node("Identity", [a.name], [b]) for a, b in pairs)]

    @property
    def output_names(self) -> list[str]:
        return [*super().output_names, *(f"rounded{n}" for n in range(len(self.roundings)))]

    def _session(self) -> InferenceSession:
        return _exact_session(self._model)

    def _without_roundings(self, rounded: Arrays, wanted: Iterable[str]) -> onnx.ModelProto:
        kept = (n for n in self._model.graph.node if not self.roundings.keys() >= {*n.output})
        model = _with_nodes(self._model, kept)
        for node in model.graph.node:  # DynamicQuantizeLinear stays, for its scale.
            node.output[:] = [f"{n}{_NEW}" if n in self.roundings else n for n in node.output]
        model.graph.input.extend(_declared(self.roundings, rounded))
        del model.graph.output[:]
        for name in wanted:
            model.graph.output.add(name=name)
        return model

    def _run_alone(self, node: onnx.NodeProto, operands: Arrays) -> np.ndarray:
        node = copy.deepcopy(node)
        node.input[:] = [f"x{n}" if name else "" for n, name in enumerate(node.input)]
        node.output[:] = [f"y{n}" for n in range(len(node.output))]
        feeds = dict(zip(filter(None, node.input), operands, strict=True))
        graph = helper.make_graph([node], "alone", _declared(feeds, operands), [])
        graph.output.add(name=node.output[-1])
        versions = {"opset_imports": self._model.opset_import, "ir_version": self._model.ir_version}
        return np.asarray(_exact_session(helper.make_model(graph, **versions)).run(None, feeds)[0])

    def run_from(self, rounded: Arrays, inputs: Arrays) -> tuple[Arrays, list[Rounding]]:
        outputs = super().output_names
        operands = (name for node in self.roundings.values() for name in node.input if name)
        wanted = [*dict.fromkeys([*outputs, *operands])]
        feeds = self._feeds(inputs) | dict(zip(self.roundings, rounded, strict=True))
        results = _exact_session(self._without_roundings(rounded, wanted)).run(None, feeds)
        found = dict(zip(wanted, results, strict=True))
        roundings = [
            Rounding(
                f"{node.op_type} (at {node.name or result!r:.80})",
                [found[name] for name in node.input if name],
                partial(self._run_alone, node),
            )
            for result, node in self.roundings.items()
        ]
        return [found[name] for name in outputs], roundings
