"""The packs of a dot product, which hold its operands just as its instruction takes them."""

from __future__ import annotations

from searchpolicy.codegen.lowering.digits import split_index
from searchpolicy.codegen.lowering.guards import guarded_loop, guarded_nest
from searchpolicy.codegen.lowering.packing import Pack, source_stride
from searchpolicy.codegen.lowering.statements import For, Scope, Statement, Store
from searchpolicy.codegen.lowering.storage import Storage
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import ZERO, Apply, Const, Expr, Load, Var, cast, substitute
from searchpolicy.ir.schedule.bounds import StageBounds
from searchpolicy.ir.schedule.intrinsics import DOT_TERMS, fills_words, flips_terms
from searchpolicy.ir.schedule.loops import Stage

_TOP_BITS = {"uint8": 128, "int8": -128}


def top_bit(dtype: str) -> Const:
    return Const(_TOP_BITS[dtype], dtype)


def converted(value: Expr, dtype: str) -> Expr:
    """A value in a wider type, or a byte with the other sign, which shifts it by 128."""
    if dtype == value.dtype or dtype not in _TOP_BITS:
        return cast(value, dtype)
    return Apply("bitxor", (cast(value, dtype), top_bit(dtype)), dtype)


def terms_of(stage: Stage) -> int:
    return DOT_TERMS[stage.dot_instruction]


def term_axes(stage: Stage) -> set[Var]:
    return stage.axes_of(stage.iters[-1].uid)


def may_end_inside_a_word(stage: Stage) -> bool:
    return not all(fills_words(axis, stage.dot_instruction) for axis in term_axes(stage))


def needs_zero_terms(stage: Stage) -> bool:
    """Whether terms past the end are read: in the last word, or by the sums of a shift."""
    if not stage.dot_instruction:
        return False
    types = (read.dtype for read in stage.compute.reads)
    return may_end_inside_a_word(stage) or flips_terms(stage.dot_instruction, *types)


def in_source_order(pieces: tuple[Var, ...], source: Expr) -> tuple[Var, ...]:
    """The dimensions for a pack of terms. Left in their rows, they are copied as whole vectors."""
    if not pieces or source_stride(source, pieces[-1]) != 1:
        return pieces
    return (*sorted(pieces[:-1], key=lambda piece: -source_stride(source, piece)), pieces[-1])


def copy_of_words(pack: Pack, bounds: StageBounds, storage: Storage) -> Statement | None:
    """One plain loop for a pack's last two dimensions, if they are a run of words and their terms.

    LLVM vectorises it. It stops at the end of the sum, and zeros complete the last word.
    """
    if len(pack.pieces) < 2 or pack.pieces[-1:] != tuple(bounds.loops[-1].pieces):
        return None
    words, term = pack.pieces[-2:]
    axis, index = next((a, at) for a, at in bounds.values.items() if Affine.of(at).factor(term))
    if Affine.of(index).factor(words) != term.extent:
        return None
    run, name = Var(term.name, words.extent * term.extent), pack.element.tensor.name
    merged: dict[Var, Expr] = {words: ZERO, term: run}
    source = substitute(pack.value, bounds.clamped | {axis: substitute(index, merged)})

    def store(place: Affine, value: Expr) -> Store:
        digits = split_index(place, (words, term)).values()
        return Store(name, (Load(pack.element.tensor, (*pack.pieces[:-2], *digits)),), (value,))

    ends = (guard.slack.expr() for guard in bounds.guards if guard.slack.factor(term))
    slacks = [Affine.of(substitute(end, merged)) for end in ends]
    copy = guarded_loop(
        For((run,), store(Affine.of(run), storage.place_all(source))), slacks, set()
    )
    if not (isinstance(copy, For) and copy.stop):
        return copy
    past = Affine.of(copy.stop) + Affine.of(term)
    inside = [past, Affine((), run.extent - 1) - past]
    zeros = store(past, Const(0, source.dtype))
    return Scope((copy, guarded_nest([For((term,))], inside, zeros)))
