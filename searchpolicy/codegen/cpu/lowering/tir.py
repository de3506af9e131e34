"""Write a CPU's loop program as TIR."""

from __future__ import annotations

import tvm
from tvm import tirx

from searchpolicy.codegen.lowering.statements import Refusal, Statement, VectorStatement
from searchpolicy.codegen.lowering.tir import TirWriter

from .dialect import Llvm
from .instructions import VectorWriter, touched
from .uncached import FENCE, HELPERS


class CpuWriter(TirWriter):
    """Adds the vector statements, and the errors of index checks."""

    def __init__(self, wide: bool = False, spelt_out: bool = False, math_bytes: int = 0) -> None:
        super().__init__(Llvm(math_bytes), wide, spelt_out)

    def statement(self, stmt: Statement) -> tirx.Stmt:
        if isinstance(stmt, Refusal):
            return tirx.IfThenElse(self.expr(stmt.condition), _index_error(stmt.message), None)
        if isinstance(stmt, VectorStatement):
            reads, written = touched(stmt)
            body = VectorWriter(self.buffers, self.index, self.indices).statement(stmt)
            return self.opaque_block(f"{written.name}_vector", body, reads, [written])
        if stmt is FENCE:
            helpers = tvm.ir.StringImm(HELPERS)
            return tirx.AttrStmt(0, "pragma_import_llvm", helpers, super().statement(stmt))
        return super().statement(stmt)


def _index_error(message: str) -> tirx.Stmt:
    """Raise an IndexError. An assertion would be dropped with those on the arguments."""
    note = tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", "IndexError", message)
    return tirx.SeqStmt([tirx.Evaluate(note), tirx.Evaluate(tirx.tvm_throw_last_error())])
