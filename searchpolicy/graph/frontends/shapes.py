"""Fix the sizes that a model leaves open."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from math import prod

from searchpolicy.ir.definition.readers import MOST_ELEMENTS
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError, UsageError, suggestion
from searchpolicy.support.units import parse_shape

Shape = tuple[int, ...]
# A word stands for an open size, and "?" for one with no name. None is an unknown rank.
Declared = Sequence[int | str] | None


def as_shape(name: str, given: object, sizing: Sizing | None = None) -> Shape:
    """Check the shape that a user gave for an input, as numbers or as text such as 1x3x8x8."""
    try:
        values, named = parse_shape(given) if isinstance(given, str) else (given, {})
        shape = tuple(map(operator.index, values)) if isinstance(values, Iterable) else (-1,)
    except TypeError:
        shape, named = (-1,), {}
    if named or min(shape, default=1) < 0 or prod(filter(None, shape)) > MOST_ELEMENTS:
        raise UsageError(
            f"The shape of {name!r:.80} must be whole numbers from 0 up, such as 1x3x224x224, "
            f"with a product of at most {MOST_ELEMENTS}, not {given!r:.80}."
        )
    return shape


def _text(shape: Sequence[int | str] | None) -> str:
    return "x".join(map(str, shape or ())) or "a scalar"


def fixed_shapes(
    inputs: Mapping[str, Declared], given: Mapping[str, Shape], may_be_empty: bool = False
) -> dict[str, list[int]]:
    """Every input's shape. A named size that one `given` shape fixes is fixed in all of them."""
    sizes: dict[str, int] = {}
    for name, shape in given.items():
        if name not in inputs:
            raise UsageError(f"The model has no input {name!r:.80}. {suggestion(name, inputs)}")
        if 0 in shape and not may_be_empty:
            raise UsageError(f"The sizes of {name!r} must be from 1 up, not {_text(shape)}.")
        declared = shape if inputs[name] is None else inputs[name]
        assert declared is not None
        pairs = [*zip(declared, shape, strict=False)]
        # Some exporters write 0 for an open size.
        differs = any(isinstance(a, int) and a not in (0, b) for a, b in pairs)
        if len(declared) != len(shape) or differs:
            raise UsageError(f"The input {name!r} is {_text(declared)}, not {_text(shape)}.")
        for word, size in pairs:
            if isinstance(word, str) and word != "?" and sizes.setdefault(word, size) != size:
                raise UsageError(f"The size {word!r:.80} is given as {sizes[word]} and as {size}.")
    found = {}
    for name, declared in inputs.items():
        known = given.get(name, [sizes.get(str(n), n) for n in declared or ()])
        found[name] = [size for size in known if isinstance(size, int)]
        is_unknown = declared is None and name not in given
        if is_unknown or len(found[name]) < len(known):
            example = _text([n if isinstance(n, int) else 1 for n in known] or [1, 8])
            what = "no shape" if is_unknown else f"the open shape {_text(known):.200}"
            raise DefinitionError(
                f"The input {name!r} has {what}. Fix it, as with --input {name}={example}, "
                "with shapes=, or with sample inputs."
            )
    return found
