"""Refuse Python's `if T == 1` on a size that varies: TVM would answer False, whatever T is."""

from __future__ import annotations

import numbers
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import te, tirx

from searchpolicy.support.errors import DefinitionError

_ANSWERS = {type(test): type(test).__bool__ for test in (te.var() == 0, te.var() != 0)}
_patching = threading.RLock()


def _depends_on(size: tirx.Var, test: tirx.Expr) -> bool:
    is_number = isinstance(test.b, numbers.Real | tirx.IntImm)
    return is_number and any(map(size.same_as, tirx.analysis.undefined_vars(test.a)))


@contextmanager
def refusing_tests_of(*sizes: tirx.Var) -> Iterator[None]:
    """Inside it, a Python test of one of `sizes` for equality raises DefinitionError.

    TVM's own operators may test them: what they write for an unknown size is right for any.
    """

    def answer(test: tirx.Expr) -> bool:
        caller = sys._getframe(1)
        is_tvms = caller.f_globals.get("__name__", "").startswith("tvm")
        tested = [size for size in sizes if not is_tvms and _depends_on(size, test)]
        if tested:
            raise DefinitionError(
                f"{caller.f_code.co_filename}, line {caller.f_lineno}: Python cannot test "
                f"{tested[0].name}, as it is known only at run time. Use tirx.if_then_else."
            )
        return bool(_ANSWERS[type(test)](test))

    with _patching:
        try:
            for kind in _ANSWERS:
                kind.__bool__ = answer
            yield
        finally:
            for kind, original in _ANSWERS.items():
                kind.__bool__ = original
