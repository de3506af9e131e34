"""ComputeDAG: a definition, with the operations that turn its states into programs."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from enum import IntEnum
from functools import cached_property
from math import prod
from typing import NoReturn

import tvm
from tvm import te, tirx
from tvm_ffi import convert

from searchpolicy.codegen.build import Schedule, lower_state
from searchpolicy.ir.definition.expr import CHECKED_INDEX, Apply, walk
from searchpolicy.ir.definition.flops import count_flops
from searchpolicy.ir.definition.graph import Definition, Scan
from searchpolicy.ir.definition.normalising import ROUNDING, normalised, with_wide_sums
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.ir.definition.te_reader import read_tensors
from searchpolicy.ir.definition.text import definition_hash, format_definition
from searchpolicy.ir.definition.tir_reader import read_prim_func
from searchpolicy.ir.schedule.bounds import with_ranges
from searchpolicy.ir.schedule.drawing import draw_state
from searchpolicy.ir.schedule.python_code import python_code
from searchpolicy.ir.schedule.replay import initial_state, replay, with_packs_ahead
from searchpolicy.ir.schedule.state import State
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.support.dot import Checkpoints
from searchpolicy.support.errors import DefinitionError, UsageError, suggestion

from .registry import workload_key_to_tensors


class LayoutRewriteOption(IntEnum):
    """Who packs constant operands: with 0 and 1 the program itself, and with 2 its caller."""

    NO_REWRITE = 0
    INSERT_TRANSFORM_STAGE = 1
    REWRITE_FOR_PRE_TRANSFORMED = 2

    @staticmethod
    def get_target_default(
        target: tvm.target.Target, in_relay_integration: bool = False
    ) -> LayoutRewriteOption:
        if target.kind.name != "llvm" and "mali" not in target.keys:
            return LayoutRewriteOption.NO_REWRITE
        return LayoutRewriteOption(2 if in_relay_integration else 1)


def get_shape_from_rewritten_layout(rewritten_layout: str, axis_names: Sequence[str]) -> list[int]:
    """The shape before Ansor's rewrite: `("4j512k8j", ["k", "j"])` gives `[512, 32]`."""
    pieces = re.findall(r"([0-9]{1,18})([^0-9]+)", rewritten_layout)
    if missing := set(axis_names) - {name for _, name in pieces}:
        raise UsageError(f"The layout {rewritten_layout!r:.80} has no axis {min(missing)!r}.")
    return [prod(int(size) for size, name in pieces if name == axis) for axis in axis_names]


def check_layout_option(option: int) -> LayoutRewriteOption:
    if option not in list(LayoutRewriteOption):
        raise UsageError(f"The layout rewrite option is 0, 1 or 2, not {option!r:.80}.")
    return LayoutRewriteOption(option)


class ComputeDAG:
    """A definition to schedule, from te tensors (inputs and outputs), a PrimFunc or a workload key.

    `source` is what it was read from. `written` is the definition as it was given, which names it
    in logs. `definition` is what it means, and what is scheduled.
    """

    def __init__(self, compute_or_sche: object, sizing: Sizing | None = None) -> None:
        source, self.sizing = compute_or_sche, sizing
        if isinstance(source, str):
            source = workload_key_to_tensors(source)
        if isinstance(source, tvm.IRModule) and len(source.functions) == 1:
            (source,) = source.functions.values()
        sources: list[te.Operation | None] = []
        if isinstance(source, tirx.PrimFunc):
            self.written, self.tensors = read_prim_func(source, sizing), list(source.params)
        elif isinstance(source, Definition):
            self.written, self.tensors = source, list(source.arguments)
        elif isinstance(source, Sequence) and all(isinstance(t, te.Tensor) for t in source):
            source = self.tensors = list(source)
            self.written, sources = read_tensors(source, sizing)
        else:
            raise DefinitionError(
                "A definition is a list of te tensors (the inputs and the outputs), a PrimFunc "
                f"or a workload key, not {type(source).__name__}."
            )
        self.source, self.definition = source, normalised(self.written)
        if sources:
            remaining = iter(sources)
            sources = [
                None if op.tag == ROUNDING else next(remaining) for op in self.definition.ops
            ]
        self.init_state = initial_state(self.definition, sources)
        self.ops = [stage.op for stage in self.init_state.stages]
        self.flop_ct = count_flops(self.written)

    def __reduce__(self) -> tuple[object, ...]:
        # One TVM array keeps the tensors' links to each other; a list would not.
        source = self.source if isinstance(self.source, Definition) else convert(self.source)
        return ComputeDAG, (source, self.sizing)

    def __str__(self) -> str:
        return format_definition(self.written)

    __repr__ = __str__

    @cached_property
    def definition_hash(self) -> str:
        return definition_hash(self.written)

    def input_positions(self, names: Sequence[str]) -> frozenset[int]:
        """Where the inputs with these names are among the arguments."""
        if not isinstance(names, list | tuple | set | frozenset):
            raise UsageError(f"Give a list of the inputs' names, not {names!r:.80}.")
        known = [tensor.name for tensor in self.definition.inputs]
        for name in names:
            if known.count(name) != 1:
                why = "Several have that name." if name in known else suggestion(str(name), known)
                raise UsageError(f"{name!r:.80} does not name one input. {why}")
        return self._positions(names)

    def _positions(self, names: Collection[str]) -> frozenset[int]:
        arguments, inputs = self.definition.arguments, self.definition.inputs
        return frozenset(n for n, t in enumerate(arguments) if t in inputs and t.name in names)

    @property
    def layout_free_inputs(self) -> frozenset[int]:
        """The inputs that an op lists in its attribute `layout_free_placeholders`."""
        attrs = (op.attrs.get("layout_free_placeholders", ()) for op in self.definition.ops)
        return self._positions([name for names in attrs for name in names])

    def workload_key(self) -> str:
        return json.dumps([self.definition_hash, *(t.shape for t in self.definition.arguments)])

    def get_init_state(self) -> State:
        return State(self.init_state, self)

    def replay(self, state: State | StateObject) -> StateObject:
        """The steps of `state`, applied to this DAG."""
        given = state.state_object
        if given.definition and self.definition in (given.definition, given.definition.original):
            return given
        return replay(self.init_state, given.transform_steps)

    def infer_bound_from_state(self, state: State | StateObject) -> State:
        """The state, with the range of every loop."""
        return State(with_ranges(self.replay(state)), self)

    def apply_steps_from_state(
        self, state: State | StateObject, layout_rewrite: int = LayoutRewriteOption.NO_REWRITE
    ) -> tuple[tvm.s_tir.Schedule, list[te.Tensor]]:
        """The state's TVM schedule, and the arguments that its function takes."""
        check_layout_option(layout_rewrite)
        takes_packs = layout_rewrite == LayoutRewriteOption.REWRITE_FOR_PRE_TRANSFORMED
        replayed = self.replay(state)
        if takes_packs:
            replayed = with_packs_ahead(replayed, self.layout_free_inputs)
        schedule = Schedule(replayed, self.tensors, takes_packs)
        getattr(state, "checkpoints", Checkpoints()).write_final(lambda: draw_state(replayed))
        return schedule, list(schedule.arguments)

    def rewrite_layout_from_state(self, state: State | StateObject) -> NoReturn:
        raise UsageError(
            "rewrite_layout_from_state served Relay. apply_steps_from_state(state, 2) gives the "
            "schedule and its packed arguments, and Kernel.pack packs the data."
        )

    def print_python_code_from_state(self, state: State | StateObject) -> str:
        """Python source that defines `schedule(dag)`, which repeats the state's steps."""
        return python_code(self.init_state, state.transform_steps)

    def naive_function(self) -> tirx.PrimFunc:
        """The unscheduled program for others to schedule: TVM's own, wherever TVM can make it."""
        ops = self.definition.ops
        nodes = (n for n in walk(*(e for op in ops for e in op.body)) if isinstance(n, Apply))
        is_ours = any(
            node.op in (CHECKED_INDEX, "tirx.expm1") or (node.is_call and node.dtype == "float16")
            for node in nodes
        )
        is_ours |= with_wide_sums(self.written) is not self.written
        if self.sizing or is_ours or isinstance(self.source, Definition):
            return lower_state(self.init_state)
        if isinstance(self.source, tirx.PrimFunc):
            return self.source
        # create_prim_func drops `where`, `init` and any unused argument, and takes no scan.
        used = all(tensor in self.definition.producer for tensor in self.definition.arguments)
        unusual = (op.where or op.init or op.lengths or isinstance(op.opaque, Scan) for op in ops)
        if not used or any(unusual):
            return lower_state(self.init_state)
        return te.create_prim_func(self.tensors)
