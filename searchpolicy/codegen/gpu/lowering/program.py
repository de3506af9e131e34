"""Write out the kernels of a State.

A barrier must be reached by every thread, so no test of bounds may enclose an attached stage.
Tests are therefore made only inside the last loop that holds something. TVM adds the barriers.
"""

from __future__ import annotations

from itertools import dropwhile

from searchpolicy.codegen.lowering.guards import guarded, guarded_nest, possible
from searchpolicy.codegen.lowering.program import Program, StageWriter, pieces_of
from searchpolicy.codegen.lowering.statements import For, If, Scope, Statement, Store
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import (
    ZERO,
    Expr,
    Load,
    Tensor,
    Var,
    all_of,
    compare,
    itemsize,
    loads,
)
from searchpolicy.ir.schedule.intrinsics import can_accumulate
from searchpolicy.ir.schedule.loops import (
    BINDINGS,
    BLOCK_X,
    PLAIN,
    TENSORIZE,
    THREAD_X,
    THREADS,
    UNROLL,
    VECTORIZE,
    Kind,
)
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.errors import ScheduleError

from .launch import GpuStorage, launched, launches_of, marked
from .reductions import all_reduce
from .shared_packs import SharedPacks
from .tensor_cores import Fragments
from .virtual_threads import with_safe_virtual_threads

_LONGEST_UNROLLED = 64


class GpuProgram(Program):
    """A program of kernels, one for each root stage."""

    def __init__(self, state: StateObject) -> None:
        super().__init__(state)
        self.launches = launches_of(state, self.bounds)
        self.storage = GpuStorage(state, self.bounds)
        self.packs = SharedPacks(state, self.bounds, self.storage, self.launches)

    def body(self) -> Scope:
        kernels = self.at(None)
        return Scope(tuple(map(with_safe_virtual_threads, kernels.body)), kernels.buffers)

    def _stage(self, stage_id: int) -> Statement:
        body = _GpuStageWriter(self, stage_id).write()
        return launched(self.launches[stage_id], body) if stage_id in self.launches else body

    def _in_one_thread(self, statement: Statement) -> Statement:
        return launched({THREAD_X: Var("threadIdx.x", 1), BLOCK_X: Var("blockIdx.x", 1)}, statement)


class _GpuStageWriter(StageWriter):
    """Adds bound loops, reductions across threads, and tensor cores."""

    device, annotations = "GPU", {PLAIN, UNROLL, VECTORIZE, TENSORIZE, *BINDINGS}

    def __init__(self, program: GpuProgram, stage_id: int) -> None:
        super().__init__(program, stage_id)
        state, name = program.state, self.stage.name
        self.launch = program.launches[state.root_of(stage_id)]
        self.across = [
            o for o in marked(self.loops, BINDINGS) if o.iterator.iter_kind != Kind.SPATIAL
        ]
        self.tensor_cores = bool(marked(self.loops, [TENSORIZE]))
        self.tile = self.stage.tile_start
        if self.mixed:
            raise ScheduleError(f"On a GPU, {name} cannot fuse spatial and reduction loops.")
        if self.across:
            self.tile = self.first_reduction
            self.reducing = frozenset()  # Or TVM would add its own exchange.
            only_x = all(c == THREAD_X or c not in THREADS for c in self.launch)
            along_x = [loop.iterator.annotation for loop in self.across] == [THREAD_X]
            is_innermost = all(
                not o.pieces or o.iterator.iter_kind != Kind.SPATIAL
                for o in self.loops[self.tile :]
            )
            if not (is_innermost and only_x and along_x) or not can_accumulate(self.op):
                raise ScheduleError(
                    f"{name} can reduce across threads only with a plain reducer, along "
                    "threadIdx.x alone, and inside all its spatial loops."
                )
        if self.tensor_cores and (self.tile is None or self.tile > self.first_reduction):
            raise ScheduleError(f"To use tensor cores, {name} must accumulate over all its terms.")
        past_hosts = max(self.hosts, default=-1) + 1
        self.tested_from = max(past_hosts, self.tile or 0)
        if any(self.stage.varies(o.iterator.uid) for o in self.loops[:past_hosts]):
            raise ScheduleError(f"On a GPU, nothing can be attached in a varying loop of {name}.")

        # Threads that the stage does not spread over would all write the same elements.
        in_threads = marked(self.bounds.chain, THREADS)
        spread = {o.iterator.annotation for o in in_threads if o not in self.across}
        idle = [var for code, var in self.launch.items() if code in THREADS and code not in spread]
        scope, updates = (
            self.targets[0].tensor.scope,
            bool(self.op.reducer) and not self.tensor_cores,
        )
        racy = scope == "global" or (scope == "shared" and updates)
        self.writers = [Affine.of(var) * -1 for var in idle if racy and var.extent > 1]
        self.spatial = self._slacks(spatial=True) + self.writers

    def write(self) -> Statement:
        return self._from(0, self.slacks + self.writers, None)

    def _from(
        self, position: int, slacks: list[Affine], total: Load | Fragments | None
    ) -> Statement:
        """The loops from `position` inwards. They update `total`, or else the stage's buffer."""
        if total is None and position == self.tile:
            return self._totalled(position)
        rest = self.loops[position:]
        if isinstance(total, Fragments) and position >= self.tested_from:
            if all(o.iterator.iter_kind == Kind.SPATIAL for o in rest[:-1]):
                return total.multiply()
        if position == len(self.loops):
            assert not isinstance(total, Fragments)
            values = self._tile_values() if total else self.bounds.values
            nest = self._statement((total,) if total else self.targets, values)
        else:
            body = self._from(position + 1, slacks, total)
            tested = slacks if position >= self.tested_from else []
            nest = self._around(position, body, tested, total is None)
        if position == self.tested_from:
            nest = guarded(possible(slacks, pieces_of(rest)), nest)
        if self.op.reducer and self.tile is None and position == self.first_reduction:
            start = self._first_values(self.bounds.values)
            first = Store(f"{self.op.name}_init", self.targets, start)
            nest = Scope((self._tested(self._spatial_loops(position), first), nest))
        return nest

    def _tested(self, loops: list[For], store: Store) -> Statement:
        inner = {piece for loop in loops for piece in loop.pieces}
        return guarded(possible(self.spatial, inner), guarded_nest(loops, self.spatial, store))

    def _totalled(self, position: int) -> Statement:
        """The reduction from `position` inwards, in registers."""
        op, target = self.op, self.targets[0]
        assert op.reducer
        if self.tensor_cores:
            tile = dropwhile(lambda o: o.iterator.iter_kind != Kind.SPATIAL, self.loops[position:])
            fragments = Fragments(op, tuple(tile), target)
            return fragments.around(self._from(position, [], fragments))
        loops = self._spatial_loops(position)
        pieces = tuple(piece for loop in loops for piece in loop.pieces)
        shape = tuple(piece.extent for piece in pieces)
        total = Load(Tensor(f"{op.name}.tile", shape, target.dtype, "local"), pieces)
        steps = [
            guarded_nest(loops, [], Store(f"{op.name}_init", (total,), op.reducer.identity)),
            self._from(position, self._slacks(spatial=False), total),
        ]
        if self.across:
            steps.append(all_reduce(op.name, op.reducer, total, self.launch[THREAD_X]))

        def store(start: tuple[Expr, ...]) -> Statement:
            assert op.reducer
            values = op.reducer.combine(start, (total,)) if start else (total,)
            return self._tested(loops, Store(f"{op.name}_store", (target,), values))

        finish = store(self._evaluate(op.init, self.bounds.values))
        if earlier := self._reducing_outside(position):
            finish = If(all_of([compare("eq", p, ZERO) for p in earlier]), finish, store((target,)))
        return Scope((*steps, finish), (total.tensor,))

    def _annotation(self, position: int) -> int:
        """The loop's annotation. CUDA has no vector arithmetic, so only copies are vectors."""
        loop, body = self.loops[position], self.op.body[0]
        if loop.iterator.annotation == PLAIN and self.spatial and position >= self.tested_from:
            # A loop that may end early indexes registers at run time, which spills them.
            touched = loads(*self.targets, *self._evaluate(self.op.body, self.bounds.values))
            spatial = loop.iterator.iter_kind == Kind.SPATIAL and loop.extent <= _LONGEST_UNROLLED
            is_local = any(load.tensor.scope == "local" for load in touched)
            return UNROLL if spatial and is_local else PLAIN
        if loop.iterator.annotation != VECTORIZE:
            return loop.iterator.annotation
        plain = isinstance(body, Load) and not self.op.reducer and itemsize(body.dtype) in (2, 4)
        whole = bool(self.bounds.region) and self.bounds.region[-1].extent % loop.extent == 0
        fits = plain and whole and loop.extent in (2, 4) and len(loop.pieces) == 1
        return super()._annotation(position) if fits else UNROLL
