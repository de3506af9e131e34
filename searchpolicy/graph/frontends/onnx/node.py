"""Node: one operator of the graph, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from tvm import relax

from searchpolicy.graph.frontends import converters
from searchpolicy.graph.frontends.ops.size_values import SizeValue
from searchpolicy.graph.frontends.ops.sizes import Unequal, is_sized
from searchpolicy.graph.frontends.ops.values import Value, sources
from searchpolicy.ir.definition.dims import Extent
from searchpolicy.support.errors import DefinitionError

MICROSOFT = "com.microsoft."
# An operand or a result: a tensor, a sequence of tensors, or one that is left out.
Operand = Value | list[Value] | None
# A tuple holds several outputs. Each is then rounded to the type that the schema gives it.
Outputs = Operand | tuple[Operand, ...]
Converters = converters.Converters[Outputs]


class NotConstant(DefinitionError):
    """A node could be converted if the elements of its `operand` were known."""

    def __init__(self, message: str, operand: Value) -> None:
        super().__init__(message)
        self.operand = operand


@dataclass(frozen=True)
class Node:
    """An operator with its inputs, which `node[n]` gives.

    `attributes` include the schema's defaults. `opset` is that of the standard operators.
    `makers` has the node that made each tensor of indices.
    """

    proto: onnx.NodeProto
    operands: Sequence[Operand]
    attributes: dict[str, Any]
    opset: int
    makers: Mapping[Value, Node] = field(default_factory=dict)

    @property
    def op(self) -> str:
        return str(self.proto.op_type)

    @property
    def tensors(self) -> list[Value]:
        return [self[n] for n in range(len(self.operands))]

    @property
    def varies(self) -> bool:
        """Whether an operand has a size that varies, or holds one."""
        tensors = (x for x in self.operands if isinstance(x, Value))
        return any(x.varies or isinstance(x, SizeValue) for x in tensors)

    def __getitem__(self, position: int) -> Value:
        if (found := self.optional(position)) is None:
            raise DefinitionError(f"its input {position} is missing")
        return found

    def optional(self, position: int) -> Value | None:
        found = self.operands[position] if position < len(self.operands) else None
        if isinstance(found, list):
            raise DefinitionError(f"its input {position} is a sequence, and must be a tensor")
        return found

    def sequence(self, position: int) -> list[Value]:
        if not isinstance(found := self.operands[position], list):
            raise DefinitionError(f"its input {position} must be a sequence")
        return found

    def constant(self, position: int) -> np.ndarray:
        """The elements of an input that decides a shape or an axis, and so must be known."""
        if (data := self[position].data) is None:
            raise self.unknown(position, "must be a constant or follow from shapes")
        return data

    def unknown(self, position: int, why: str) -> NotConstant:
        """The error for an input whose elements are needed at import."""
        name, origins = self.proto.input[position], sources([self[position]])
        words = f"its input {name!r:.80} depends on the model's data, and {why}"
        if not any(isinstance(origin, relax.Var) for origin in origins) and is_sized():
            why = why.replace("a constant or follow from shapes", "the same for all of them")
            words = f"its input {name!r:.80} changes with the sizes that vary, and {why}"
        return NotConstant(words, self[position])

    def numbers(self, position: int, attribute: str = "") -> list[Any]:
        """A constant input, which older opsets give as an attribute. Empty if there is neither.

        Those that follow from sizes that vary are Dims.
        """
        if self.optional(position) is None:
            return [*self.attributes.get(attribute, ())]
        if isinstance(x := self[position], SizeValue) and x.divisor == 1:
            return [*x.formulas.flat]
        return [*self.constant(position).reshape(-1).tolist()]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def axis(self, default: int | None = None) -> int:
        """The first input's axis that the attribute `axis` names."""
        return self[0].axis(self.get("axis", default))

    def require_shape(self, position: int, *shapes: Sequence[Extent]) -> None:
        """Refuse an input that is given, and has none of these shapes."""
        if (x := self.optional(position)) and x.shape not in map(tuple, shapes):
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            name = self.proto.input[position]
            words = f"its input {name!r:.80} is {list(x.shape)}, not {wanted}"
            raise unlike(words, x.shape, shapes[-1])

    def wants(self, output: int) -> bool:
        return output < len(self.proto.output) and bool(self.proto.output[output])

    def widened(self) -> Node:
        wide = [x.widened() if isinstance(x, Value) else x for x in self.operands]
        return replace(self, operands=wide)


def unlike(words: str, given: Sequence[Extent], wanted: Sequence[Extent]) -> DefinitionError:
    """The error for two shapes that must be the same."""
    pairs = zip(given, wanted, strict=False) if len(given) == len(wanted) else ()
    return next((Unequal(words, a, b) for a, b in pairs if a != b), DefinitionError(words))


def widening(converter: Callable[[Node], Outputs]) -> Callable[[Node], Outputs]:
    """The same converter, given float32 in place of narrower floats."""
    return lambda node: converter(node.widened())


def typed_as_first(converter: Callable[[Node], tuple[Operand, ...]]) -> Callable[[Node], Outputs]:
    """The same converter with results of its first input's type, where no schema tells that."""
    return lambda node: tuple(
        x.cast(node[0].dtype) if isinstance(x, Value) else x for x in converter(node)
    )


def dtype_of(element_type: int | str) -> str:
    """Our name for one of ONNX's types, which the first opsets name and later ones number."""
    if isinstance(element_type, str):
        element_type = onnx.TensorProto.DataType.Value(element_type)
    return str(onnx.helper.tensor_dtype_to_np_dtype(element_type).name)
