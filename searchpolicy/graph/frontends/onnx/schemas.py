"""What the `onnx` package knows of a node: its defaults, its results' types, its meaning."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from searchpolicy.graph.frontends.ops.values import MOST_GROWTH, Value, empty
from searchpolicy.ir.definition.dims import Dim, Extent, product
from searchpolicy.support.errors import DefinitionError, last_line

from .node import Node, Operand, dtype_of
from .structure import all_nodes

STANDARD_DOMAINS = ("", "ai.onnx")
LONGEST_SHAPE = 64  # Inference is shown only the constants that might be shapes or axes.
# Shapes are computed with these. Any other operator on constants is folded later, as a stage.
_FOLDED = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Compress Concat ConstantOfShape Div Equal Exp Expand
    Floor Gather Greater GreaterOrEqual Less LessOrEqual Log Max Min Mod Mul Neg NonZero Not Or Pow
    Range Reciprocal Round Sign Sqrt Sub Tile Transpose Unique Where Xor""".split()  # noqa: SIM905
)
# These converters keep a constant one.
_SHAPING = ("Flatten", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze")


@lru_cache(maxsize=1024)
def schema_of(domain: str, op: str, opset: int) -> defs.OpSchema | None:
    """The schema of a standard operator, or None for any other."""
    is_known = domain in STANDARD_DOMAINS and defs.has(op, opset)
    return defs.get_schema(op, opset) if is_known else None


def attributes_of(proto: onnx.NodeProto, schema: defs.OpSchema | None) -> dict[str, object]:
    """A node's attributes as Python values, with the schema's defaults."""
    values = {name: helper.get_attribute_value(a) for name, a in _given(proto, schema).items()}
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def _given(proto: onnx.NodeProto, schema: defs.OpSchema | None) -> dict[str, onnx.AttributeProto]:
    defaults = {name: a.default_value for name, a in schema.attributes.items()} if schema else {}
    given = {a.name: a for a in proto.attribute}
    return {name: a for name, a in defaults.items() if a.type} | given


def _type_of(x: Operand) -> onnx.TypeProto:
    if not isinstance(x, Value):
        return onnx.TypeProto()
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
    return helper.make_tensor_type_proto(
        element_type, [str(n) if isinstance(n, Dim) else n for n in x.shape]
    )


class Result:
    """What inference says of one output. Its `dtype` is empty, or its `shape` None, if unknown."""

    def __init__(self, inferred: onnx.TypeProto | None, dims: Mapping[str, Extent]) -> None:
        """`dims` are the operands' sizes that vary, by the text that inference was shown."""
        kind = (inferred or onnx.TypeProto()).tensor_type
        self.dtype = dtype_of(kind.elem_type) if kind.elem_type else ""
        given = kind.shape.dim
        sizes = [d.dim_value if d.HasField("dim_value") else dims.get(d.dim_param) for d in given]
        known = [size for size in sizes if size is not None]
        self.shape = known if kind.HasField("shape") and len(known) == len(sizes) else None

    def typed(self, x: Operand) -> Operand:
        """What a converter gave, rounded to this type."""
        return x.cast(self.dtype) if isinstance(x, Value) and self.dtype else x


def inferred(node: Node, schema: defs.OpSchema | None) -> list[Result]:
    """Infer each output's type and shape. Raises DefinitionError if the node breaks its schema."""
    named = {name: x for name, x in zip(node.proto.input, node.operands, strict=True) if name}
    tensors = {name: x for name, x in named.items() if isinstance(x, Value)}
    if node.op == "Range":  # Exporters give it vectors of one element, which ONNX Runtime can take.
        tensors = {name: x.reshape([]) if x.size == 1 else x for name, x in tensors.items()}
    found = {}
    if schema and len(tensors) == len(named) and node.op not in ("Constant", "If"):
        data = {
            name: numpy_helper.from_array(x.data)
            for name, x in tensors.items()
            if x.data is not None and x.size <= LONGEST_SHAPE and not x.varies
            if (node.op, x.dtype) != ("Pad", "int32")  # It misreads these axes.
        }
        types = {name: _type_of(x) for name, x in tensors.items()}
        opsets = [helper.make_opsetid("", node.opset)]
        try:
            found = shape_inference.infer_node_outputs(schema, node.proto, types, data, {}, opsets)
        except (onnx.checker.ValidationError, shape_inference.InferenceError) as error:
            raise DefinitionError(f"it is not valid ONNX: {last_line(error)}") from None
    dims = {str(n): n for x in tensors.values() for n in x.shape if isinstance(n, Dim)}
    return [Result(found.get(name), dims) for name in node.proto.output]


def folded(node: Node, results: Sequence[Result]) -> tuple[Value, ...] | None:
    """The outputs, if they are empty or are worth computing now."""
    if all(result.shape and 0 in result.shape for result in results):
        return tuple(empty(result.shape or (), result.dtype) for result in results)
    tensors = [x for x in node.operands if isinstance(x, Value)]
    if not results[0].dtype or not tensors or any(x.data is None or x.varies for x in tensors):
        return None
    is_exact = not any(x.is_float and x.size for x in tensors) and node.op not in _SHAPING
    growth = max(product(r.shape or ()) for r in results) - max(x.size for x in tensors)
    is_foldable = (is_exact or node.op in _FOLDED) and node.op not in ("Shape", "Size")
    # ONNX's evaluator gives this window the newest opset's coefficients in every opset.
    if node.op == "HammingWindow" or not is_foldable or growth > MOST_GROWTH:
        return None
    from onnx.reference import ReferenceEvaluator

    named = zip(node.proto.input, node.operands, strict=True)
    feeds = {name: x.data for name, x in named if isinstance(x, Value)}
    outputs = ReferenceEvaluator(node.proto, opsets={"": node.opset}).run(None, feeds)
    return tuple(Value(np.asarray(output)) for output in outputs)


def has_definition(schema: defs.OpSchema | None) -> bool:
    """Whether the standard defines the operator in simpler ones."""
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def definition_of(node: Node, schema: defs.OpSchema) -> onnx.FunctionProto:
    """The standard's own account of the operator in simpler ones, with its attributes filled in."""

    def latest(versions: Sequence[int]) -> int:
        return max(version for version in versions if version <= node.opset)

    if schema.has_context_dependent_function:
        version = latest(schema.context_dependent_function_opset_versions)
        types = [_type_of(x).SerializeToString() for x in node.operands]
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(latest(schema.function_opset_versions))
    return with_attributes(onnx.FunctionProto.FromString(body), _given(node.proto, schema).values())


def with_attributes(
    function: onnx.FunctionProto, attributes: Iterable[onnx.AttributeProto]
) -> onnx.FunctionProto:
    """A copy of a function that has its caller's attributes, or its defaults, filled in."""
    function = copy.deepcopy(function)
    given = {each.name: each for each in (*function.attribute_proto, *attributes)}
    for inner in [*all_nodes(function.node)]:
        for attribute in [a for a in inner.attribute if a.ref_attr_name]:
            name, source = attribute.name, given.get(attribute.ref_attr_name)
            inner.attribute.remove(attribute)
            if source is not None:
                inner.attribute.append(source)
                inner.attribute[-1].name = name
    return function
