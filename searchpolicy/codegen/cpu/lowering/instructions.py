"""The TIR of the vector statements that TVM's vectoriser has no way to produce."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from searchpolicy.codegen.lowering.arithmetic import Node, reinterpreted
from searchpolicy.codegen.lowering.statements import Dot, Move, Transpose, VectorStatement
from searchpolicy.ir.definition.affine import Affine, element_step
from searchpolicy.ir.definition.expr import Apply, Expr, Load, Tensor, Var, itemsize
from searchpolicy.ir.definition.readers import BINARY_NODES
from searchpolicy.ir.schedule.intrinsics import BFLOAT16_DOTS, DOT_TERMS, flips_terms, terms_type

from .dot_packs import top_bit

_SEGMENT_BYTES = 16
_ARM_DOTS = {"int8": "llvm.aarch64.neon.sdot", "uint8": "llvm.aarch64.neon.udot"}
_BYTE_SUMS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_PAIR_SUMS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


# TVM cannot pass bfloat16s to an intrinsic, so this function takes their bits.
_BFLOAT16_DOT = """
declare {sums} @{intrinsic}({sums}, {halves}, {halves})
define linkonce_odr {sums} @{name}({sums} %total, {words} %a, {words} %b) alwaysinline {{
  %x = bitcast {words} %a to {halves}
  %y = bitcast {words} %b to {halves}
  %sum = call {sums} @{intrinsic}({sums} %total, {halves} %x, {halves} %y)
  ret {sums} %sum
}}
"""


def _bfloat16_dot(name: str, instruction: str, lanes: int) -> str:
    """LLVM's IR of a function that is one such instruction."""
    x86, arm = f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    return _BFLOAT16_DOT.format(
        name=name,
        intrinsic=arm if instruction == "bfdot" else x86,
        sums=f"<{lanes} x float>",
        words=f"<{lanes} x i32>",
        halves=f"<{2 * lanes} x bfloat>",
    )


def touched(statement: VectorStatement) -> tuple[list[Tensor], Tensor]:
    """The buffers that it reads, and the one that it writes."""
    if isinstance(statement, Move):
        register, memory = statement.register, statement.memory.tensor
        return ([register], memory) if statement.stores else ([memory], register)
    if isinstance(statement, Transpose):
        return [statement.source], statement.target
    target = statement.target.tensor
    return [target, statement.vector.tensor, statement.terms], target


def _widened(vector: Node, dtype: str, count: int) -> list[Node]:
    """The even and the odd ones of `count` bytes, each as a vector of int16."""
    word, lanes = dtype.replace("8", "16"), count // 2
    pairs = tirx.reinterpret(f"{word}x{lanes}", vector)
    eight = tirx.Broadcast(tirx.const(8, word), lanes)
    halves = (pairs << eight) >> eight, pairs >> eight
    return [tirx.reinterpret(f"int16x{lanes}", half) for half in halves]


@dataclass(frozen=True, eq=False)
class _Row:
    """A vector in a transposition, with the row and the lane that each element started in."""

    value: Node
    places: tuple[tuple[int, int], ...]


def _picked(rows: Sequence[_Row], picks: list[int]) -> tuple[Node, list[tuple[int, int]]]:
    places = [place for row in rows for place in row.places]
    return tirx.Shuffle([row.value for row in rows], picks), [places[n] for n in picks]


def _zips(lanes: int, unit: int, window: int) -> list[list[int]]:
    """Shuffles that alternate two vectors' units: from the halves of each window in turn."""
    return [
        [
            vector + start + half + offset + n
            for start in range(0, lanes, window)
            for offset in range(0, window // 2, unit)
            for vector in (0, lanes)
            for n in range(unit)
        ]
        for half in (0, window // 2)
    ]


class VectorWriter:
    """Writes masked moves, transposes and dot products as TIR."""

    def __init__(
        self,
        buffers: Mapping[Tensor, tirx.Buffer],
        index: Callable[[Expr], Node],
        indices: Callable[[Load], list[Node]],
    ) -> None:
        self._buffers, self._index, self._indices = buffers, index, indices

    def statement(self, statement: VectorStatement) -> tirx.Stmt:
        if isinstance(statement, Move):
            return self._move(statement)
        if isinstance(statement, Transpose):
            return self._transpose(statement)
        return self._dot(statement)

    def _number(self, value: int) -> Node:
        return self._index(Affine((), value).expr())

    def _ramp(self, start: Node, lanes: int, step: int = 1) -> Node:
        if lanes == 1:
            return start
        return tirx.Ramp(start, self._number(step), lanes) if step else tirx.Broadcast(start, lanes)

    def _span(self, first: Load, lanes: int, offset: int = 0) -> list[Node]:
        """The indices of the `lanes` elements that lie from `offset` past `first` in memory."""
        *outer, last = self._indices(first)
        return [*outer, self._ramp(last + self._number(offset), lanes)]

    def _row(self, tensor: Tensor, *outer: int) -> list[Node]:
        return [*map(self._number, outer), self._ramp(self._number(0), tensor.shape[-1])]

    def _mask(self, test: Expr, lane: Var, spread: int) -> Node:
        """A test as a vector. With a `spread` of 2, each lane's answer comes twice."""
        assert isinstance(test, Apply)
        if test.op == "not":
            return tirx.Not(self._mask(test.args[0], lane, spread))
        if test.op in ("and", "or"):
            return BINARY_NODES[test.op](*(self._mask(part, lane, spread) for part in test.args))
        gap, count = Affine.of(test.args[0]) - Affine.of(test.args[1]), lane.extent * spread
        steps = [self._number(n // spread * gap.factor(lane)) for n in range(count)]
        moving = (
            self._ramp(self._number(0), count, gap.factor(lane))
            if spread == 1
            else tirx.Shuffle(steps, list(range(count)))
        )
        fixed = self._index((gap.at(lane, 0) * -1).expr())
        return BINARY_NODES[test.op](moving, self._ramp(fixed, count, 0))

    def _move(self, move: Move) -> tirx.Stmt:
        lane, lanes, tensor = move.lane, move.lane.extent, move.memory.tensor
        first = Load(tensor, tuple(Affine.of(i).at(lane, 0).expr() for i in move.memory.indices))
        memory, register = self._buffers[tensor], self._buffers[move.register]
        step, whole = element_step(move.memory, lane) or 1, self._row(move.register)
        if move.mask is None:  # Every other element: the second load stops at the last of them.
            halves = [tirx.BufferLoad(memory, self._span(first, lanes, n)) for n in (0, lanes - 1)]
            picks = [2 * n + (2 * n >= lanes) for n in range(lanes)]
            return tirx.BufferStore(register, tirx.Shuffle(halves, picks), whole)
        mask, span = self._mask(move.mask, lane, step), self._span(first, lanes * step)
        if move.stores:
            value = tirx.BufferLoad(register, whole)
            return tirx.Evaluate(tirx.op.masked_store(memory, value, *span, mask))
        if step == 2:
            even = tirx.Shuffle(
                [self._number(n % 2) for n in range(2 * lanes)], list(range(2 * lanes))
            )
            mask = tirx.And(mask, tirx.EQ(even, self._ramp(self._number(0), 2 * lanes, 0)))
        # No select may enclose this: TVM would take its condition as reason to drop the mask.
        value = tirx.op.masked_load(f"{tensor.dtype}x{lanes * step}", memory, *span, mask)
        if step == 2:
            value = tirx.Shuffle([value], list(range(0, 2 * lanes, 2)))
        return tirx.BufferStore(register, value, whole)

    def _transpose(self, transpose: Transpose) -> tirx.Stmt:
        """Turn the blocks inside each 128 bits, and then those blocks as wholes.

        On AVX2 each shuffle is then one instruction, and few of them cross the register's halves.
        """
        source, target = transpose.source, transpose.target
        lanes, count = target.shape
        body: list[tirx.Stmt] = []

        def named(value: Node, places: Sequence[tuple[int, int]]) -> _Row:
            var = tirx.Var(f"row{len(body)}", f"{source.dtype}x{lanes}")
            body.append(tirx.Bind(var, value))
            return _Row(var, tuple(places))

        def zipped(rows: list[_Row], unit: int, window: int) -> list[_Row]:
            """Interleave the first half of the rows with the second, log2(rows) times."""
            for _ in range(len(rows).bit_length() - 1):
                pairs = zip(rows[: len(rows) // 2], rows[len(rows) // 2 :], strict=True)
                rows = [
                    named(*_picked(pair, picks))
                    for pair in pairs
                    for picks in _zips(lanes, unit, window)
                ]
            return rows

        rows = []
        for n in range(count):
            at = self._row(source, min(n, source.shape[0] - 1))
            places = [(n, lane) for lane in range(lanes)]
            rows.append(named(tirx.BufferLoad(self._buffers[source], at), places))
        side = min(_SEGMENT_BYTES // itemsize(source.dtype), lanes)
        blocks = [zipped(rows[n : n + side], 1, side) for n in range(0, count, side)]
        rows = [
            row
            for n in range(0, len(blocks), lanes // side)
            for alike in zip(*blocks[n : n + lanes // side], strict=True)
            for row in zipped([*alike], side, lanes)
        ]
        holder = {place: row for row in rows for place in row.places}
        for lane in range(lanes):
            holders = [*dict.fromkeys(holder[n, lane] for n in range(count))]
            places = [place for row in holders for place in row.places]
            turned, _ = _picked(holders, [places.index((n, lane)) for n in range(count)])
            body.append(tirx.BufferStore(self._buffers[target], turned, self._row(target, lane)))
        return tirx.SeqStmt(body)

    def _dot(self, dot: Dot) -> tirx.Stmt:
        lanes, count = dot.lanes, dot.lanes * DOT_TERMS[dot.instruction]
        tile, span = self._buffers[dot.target.tensor], self._span(dot.target, lanes)
        vector = tirx.BufferLoad(self._buffers[dot.vector.tensor], self._span(dot.vector, count))
        word = tirx.BufferLoad(self._buffers[dot.terms], self._row(dot.terms))
        bits = 8 * dot.terms.size * itemsize(dot.terms.dtype)
        words = tirx.Broadcast(reinterpreted(word, f"int{bits}"), lanes)
        total = tirx.BufferLoad(tile, span)
        if dot.instruction in BFLOAT16_DOTS:
            name, pairs = f"{dot.instruction}_{lanes}", reinterpreted(vector, f"int32x{lanes}")
            total = tirx.call_pure_extern(f"float32x{lanes}", name, total, pairs, words)
            code = tvm.ir.StringImm(_bfloat16_dot(name, dot.instruction, lanes))
            store = tirx.BufferStore(tile, total, span)
            return tirx.AttrStmt(tirx.const(0), "pragma_import_llvm", code, store)
        terms = tirx.reinterpret(f"{dot.terms.dtype}x{count}", words)
        if flips_terms(dot.instruction, dot.vector.dtype, dot.terms.dtype):  # No pack has done it.
            top = top_bit(terms_type(dot.instruction, dot.vector.dtype, dot.terms.dtype))
            terms = tirx.reinterpret(f"{top.dtype}x{count}", words)
            terms ^= tirx.Broadcast(tirx.const(top.value, top.dtype), count)
        if dot.instruction == "vpmaddwd2":
            factors = [tirx.Cast(f"int16x{count}", each) for each in (vector, terms)]
            name = f"llvm.x86.{_PAIR_SUMS[lanes]}"
            total += tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, *factors)
            return tirx.BufferStore(tile, total, span)
        if dot.instruction == "vpmaddwd":  # Unlike vpmaddubsw, it cannot saturate.
            halves = (
                _widened(vector, dot.vector.dtype, count),
                _widened(terms, dot.terms.dtype, count),
            )
            for pair in zip(*halves, strict=True):
                name = f"llvm.x86.{_PAIR_SUMS[lanes]}"
                total += tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, *pair)
            return tirx.BufferStore(tile, total, span)
        if dot.instruction == "vpmaddubsw":
            short, ones = f"int16x{2 * lanes}", tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes)
            pairs = tirx.call_llvm_pure_intrin(
                short, f"llvm.x86.{_BYTE_SUMS[lanes]}", terms, vector
            )
            name = f"llvm.x86.{_PAIR_SUMS[lanes]}"
            total += tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, pairs, ones)
            return tirx.BufferStore(tile, total, span)
        name, factors = _ARM_DOTS[dot.vector.dtype], [vector, terms]
        if dot.instruction == "vpdpbusd":  # Its first factor is the unsigned one.
            name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
            factors = factors if dot.vector.dtype == "uint8" else factors[::-1]
        total = tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, total, *factors)
        return tirx.BufferStore(tile, total, span)
