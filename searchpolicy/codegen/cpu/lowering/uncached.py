"""Lower `stream`: non-temporal stores, which spare memory the read that an ordinary store costs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from searchpolicy.codegen.lowering.statements import (
    Address,
    For,
    Intrinsic,
    Scope,
    Statement,
    Store,
    with_parts,
)
from searchpolicy.ir.definition.affine import Affine, element_step
from searchpolicy.ir.definition.expr import ZERO, Const, Load, Tensor, itemsize
from searchpolicy.ir.schedule.loops import VECTORIZE

# Other threads' stores are drained by the locked instruction with which they report their end.
FENCE = Intrinsic("call_extern", (Const("searchpolicy_fence", "handle"),))
_COPY = Const("searchpolicy_stream", "handle")
# TVM cannot mark a store, so these are inlined. A vector must be aligned, and an argument need
# not be: its ends go word by word, and meet their neighbours in the CPU's write buffers.
HELPERS = """
define void @searchpolicy_stream(ptr %to, ptr %from, i32 %words) {
entry:
  br label %next
next:
  %at = phi i32 [0, %entry], [%past_word, %word], [%past_vector, %vector]
  %target = getelementptr i32, ptr %to, i32 %at
  %source = getelementptr i32, ptr %from, i32 %at
  %past_word = add nsw i32 %at, 1
  %past_vector = add nsw i32 %at, 4
  %address = ptrtoint ptr %target to i64
  %offset = and i64 %address, 15
  %is_aligned = icmp eq i64 %offset, 0
  %fits = icmp sle i32 %past_vector, %words
  %is_whole = and i1 %is_aligned, %fits
  br i1 %is_whole, label %vector, label %rest
vector:
  %four = load <4 x i32>, ptr %source, align 4
  store <4 x i32> %four, ptr %target, align 16, !nontemporal !0
  br label %next
rest:
  %is_left = icmp slt i32 %at, %words
  br i1 %is_left, label %word, label %done
word:
  %one = load i32, ptr %source, align 4
  store i32 %one, ptr %target, align 4, !nontemporal !0
  br label %next
done:
  ret void
}

define void @searchpolicy_fence() {
  fence seq_cst
  ret void
}

!0 = !{i32 1}
"""


def _streaming(statement: Statement, outputs: Collection[Tensor]) -> Statement:
    is_vector = isinstance(statement, For) and statement.annotation == VECTORIZE
    if not (isinstance(statement, For) and is_vector and isinstance(statement.body, Store)):
        return with_parts(statement, lambda part: _streaming(part, outputs))
    store, (lane, *others) = statement.body, statement.pieces
    target = store.targets[0]
    if target.tensor not in outputs or others or statement.stop or element_step(target, lane) != 1:
        return statement
    held = Tensor(f"{store.name}.lanes", (lane.extent,), target.dtype, "local")
    first = Load(target.tensor, tuple(Affine.of(i).at(lane, 0).expr() for i in target.indices))
    words = Const(lane.extent * itemsize(target.dtype) // 4)
    copy = (_COPY, Address(first, writes=True), Address(Load(held, (ZERO,))), words)
    compute = replace(statement, body=replace(store, targets=(Load(held, (lane,)),)))
    return Scope((compute, Intrinsic("call_extern", copy)), (held,))


def with_streams(program: Statement, outputs: Collection[Tensor]) -> Statement:
    """The program, with the whole vectors of these outputs written past the caches."""
    return Scope((_streaming(program, outputs), FENCE)) if outputs else program
