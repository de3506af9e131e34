"""Give the sizes that a model leaves open their values, or the formulas by which they vary."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from math import prod

from searchpolicy.ir.definition.dims import Dim, Extent, largest, limits
from searchpolicy.ir.definition.readers import MOST_ELEMENTS
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError, UsageError, suggestion
from searchpolicy.support.units import parse_shape

from .size_text import read_shape, read_size

Shape = tuple[Extent, ...]
# A word stands for an open size, and "?" for one with no name. None is an unknown rank.
Declared = Sequence[int | str] | None
Shapes = dict[str, list[Extent]]


def _extents(given: object, names: Mapping[str, Extent]) -> Sequence[Extent | None] | None:
    if isinstance(given, str):
        text = given.strip()
        inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        if names and (found := read_shape(text, names) or read_shape(inner, names)):
            return found
        given, named = parse_shape(given)
        if named:
            return None
    try:
        if isinstance(given, Iterable):
            return [
                read_size(n, names) if names and isinstance(n, str) else operator.index(n)
                for n in given
            ]
    except TypeError:
        pass
    return None


def as_shape(name: str, given: object, sizing: Sizing | None = None) -> Shape:
    """Check a user's shape for an input: numbers and formulas of sizes, or text such as 1x3xHxW."""
    names = sizing.dims if sizing else {}
    found = _extents(given, names)
    shape = tuple(size for size in found or () if size is not None and limits(size)[0] >= 0)
    is_whole = found is not None and len(shape) == len(found)
    if not is_whole or prod(filter(None, map(largest, shape))) > MOST_ELEMENTS:
        others = f" or formulas of {', '.join(names):.200}" if names else ""
        hint = "" if names else " A size with a name needs a range, in sizes= or --size."
        raise UsageError(
            f"The shape of {name!r:.80} must be whole numbers from 0 up{others}, such as "
            f"1x3x224x224, with a product of at most {MOST_ELEMENTS}, not {given!r:.80}.{hint}"
        )
    return shape


def _text(shape: Sequence[Extent | str] | None) -> str:
    return "x".join(map(str, shape or ())) or "a scalar"


def _pairs(name: str, declared: Declared, shape: Shape) -> list[tuple[str, Extent]]:
    """The named sizes of an input, each with what a shape gives it."""
    pairs = [*zip(shape if declared is None else declared, shape, strict=False)]
    # Some exporters write 0 for an open size.
    differs = any(isinstance(a, int) and a not in (0, b) for a, b in pairs)
    if declared is not None and (len(declared) != len(shape) or differs):
        raise UsageError(f"The input {name!r} is {_text(declared)}, not {_text(shape)}.")
    return [(word, size) for word, size in pairs if isinstance(word, str) and word != "?"]


def named_sizes(
    inputs: Mapping[str, Declared], given: Mapping[str, Shape], known: Mapping[str, Extent]
) -> dict[str, Extent]:
    """The `known` sizes, and those to which the `given` shapes give a value."""
    sizes = dict(known)
    for name, shape in given.items():
        if name not in inputs:
            raise UsageError(f"The model has no input {name!r:.80}. {suggestion(name, inputs)}")
        for word, size in _pairs(name, inputs[name], shape):
            if sizes.setdefault(word, size) != size:
                raise UsageError(f"The size {word!r:.80} is given as {sizes[word]} and as {size}.")
    return sizes


def open_words(inputs: Mapping[str, Declared]) -> list[str]:
    """The names of the inputs' open sizes."""
    words = (n for declared in inputs.values() for n in declared or () if isinstance(n, str))
    return [word for word in dict.fromkeys(words) if word != "?"]


def _left_open(name: str, shape: Sequence[Extent | str] | None) -> DefinitionError:
    """The error for an input, of whose shape some words or, if None, all is unknown."""
    example = _text([1 if isinstance(n, str) else n for n in shape or ()] or [1, 8])
    what = "no shape" if shape is None else f"the open shape {_text(shape):.200}"
    words = [n for n in shape or () if isinstance(n, str)]
    if words and "?" not in words and not any("+" in word for word in words):
        flags = " ".join(f"--size {word:.80}=1:512" for word in dict.fromkeys(words))
        ranges = ", ".join(f"{word!r:.80}: (1, 512)" for word in dict.fromkeys(words))
        varying = f"give each open size a range, as with {flags} or sizes={{{ranges}}}"
    else:
        named = _text(["N" if isinstance(n, str) else n for n in shape or (1, "N")])
        varying = (
            f"name its sizes and give their ranges, as with --input {name}={named} --size N=1:512, "
            "or with shapes= and sizes="
        )
    return DefinitionError(
        f"The input {name!r} has {what}. Fix it, as with --input {name}={example}, "
        f"with shapes=, or with sample inputs. To let it vary, {varying}."
    )


def _value(size: int | str, sizes: Mapping[str, Extent]) -> Extent | str:
    return sizes.get(size, size) if isinstance(size, str) else size


def _require_used(sizing: Sizing, words: Sequence[str], extents: Iterable[Extent]) -> None:
    """Refuse a size that is in none of the inputs' `extents`. `words` are the names they have."""
    used = {var.name for size in extents if isinstance(size, Dim) for var in size.variables}
    for name in (name for name in sizing.sizes if name not in used):
        advice = [suggestion(name, words)] if words else []
        advice.append("shapes= or --input can give an open dimension that name.")
        raise UsageError(f"No input has the size {name!r:.80}. {' '.join(advice)}")


def fixed_shapes(
    inputs: Mapping[str, Declared],
    given: Mapping[str, Shape],
    may_be_empty: bool = False,
    sizing: Sizing | None = None,
    samples: Mapping[str, Shape] | None = None,
    known: Mapping[str, Extent] | None = None,
) -> Shapes:
    """Every input's shape. A named size that one `given` shape fixes is fixed in all of them.

    The sizes of `sizing` vary, as do formulas of them, and those `known` have these values. The
    shapes of `samples` fix whatever is still open.
    """
    for name in (name for name, shape in given.items() if 0 in shape and not may_be_empty):
        raise UsageError(f"The sizes of {name!r} must be from 1 up, not {_text(given[name])}.")
    sizes = named_sizes(inputs, given, {**(sizing.dims if sizing else {}), **(known or {})})
    samples = {name: shape for name, shape in (samples or {}).items() if name in inputs}
    sampled = [pair for name in samples for pair in _pairs(name, inputs[name], samples[name])]
    words = open_words(inputs) if sizing else []
    for word, size in sampled:
        if word.isidentifier():
            sizes.setdefault(word, size)
    for word in (word for word in words if word not in sizes):
        if (formula := read_size(word, sizes)) is not None:
            sizes[word] = formula
    sizes = dict(sampled) | sizes
    if sizing:
        stated = (size for shape in given.values() for size in shape)
        _require_used(sizing, words, [*stated, *(sizes[word] for word in words if word in sizes)])
    found: Shapes = {}
    for name, declared in inputs.items():
        sample = samples.get(name)
        shape: Sequence[Extent | str] | None = given.get(name, sample)
        if name not in given and declared is not None:
            pairs = zip(declared, sample or declared, strict=True)
            shape = [other if n in ("?", 0) else _value(n, sizes) for n, other in pairs]
        found[name] = [size for size in shape or () if not isinstance(size, str)]
        if shape is None or len(found[name]) < len(shape):
            raise _left_open(name, shape)
    return found
