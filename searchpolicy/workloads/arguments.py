"""A workload's arguments, from a shape and a type as people write them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping

from tvm import te

from searchpolicy.support.errors import UsageError, suggestion
from searchpolicy.support.units import dtype_name, parse_shape

from .catalogue import BUILT_IN, DEFAULT_SHAPES


def _keywords(
    name: str, signature: inspect.Signature, named: Mapping[str, object]
) -> dict[str, object]:
    """Match words to parameters in any case, unless the case is all that tells two apart."""
    known = list(signature.parameters)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
    keywords = {}
    for word, value in named.items():
        alike = [word] if word in known else [k for k in known if k.lower() == word.lower()]
        if len(alike) != 1 and not takes_any:
            raise UsageError(f"{name} has no parameter {word!r}. {suggestion(word, known)}")
        key = alike[0] if len(alike) == 1 else word
        if key in keywords:
            raise UsageError(f"The --shape gives {key} twice.")
        keywords[key] = dtype_name(str(value)) if key == "dtype" else value
    return keywords


def bound_arguments(
    name: str,
    function: Callable[..., object],
    text: str | None,
    dtype: str | None,
    *varying: str,
) -> inspect.BoundArguments:
    """Bind `--shape` text and `--dtype` to a workload. Each `varying` size becomes a te.var."""
    signature = inspect.signature(function)
    shape, named = (list(DEFAULT_SHAPES.get(name, ())), {}) if text is None else parse_shape(text)
    keywords = _keywords(name, signature, named) | ({} if dtype is None else {"dtype": dtype})
    if dtype is not None and "dtype" not in signature.parameters:
        raise UsageError(f"{name} has no parameter called dtype, so --dtype does not apply.")
    keywords = {n: None for n in [*signature.parameters][len(shape) :] if n in varying} | keywords
    sizes = [p for p in signature.parameters.values() if p.name != "dtype" or name not in BUILT_IN]
    try:
        signature.replace(parameters=sizes).bind_partial(*shape)
        bound = signature.bind(*shape, **keywords)
    except TypeError as error:
        names = ",".join(p.name if p.default is p.empty else f"[{p.name}]" for p in sizes)
        fault = f"it is {error}" if "missing" in str(error) else str(error)
        fault = fault if named else f"{len(shape)} values were given"
        raise UsageError(f"The --shape of {name} is {names or 'empty'}, but {fault}.") from None
    bound.apply_defaults()
    bound.arguments.update({size: te.var(size) for size in varying if size in bound.arguments})
    return bound
