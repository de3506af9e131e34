"""Kernels with planted faults, for a task of `workloads.matmul`."""

from dataclasses import replace

import searchpolicy as sp
from searchpolicy.codegen.cpu.lowering.tir import CpuWriter
from searchpolicy.codegen.lowering.statements import For, If, Scope, Store
from searchpolicy.ir.definition.expr import Apply, Const, Load, Var, all_of, compare
from searchpolicy.trials.builder import as_program


def faulty_function(task, fault):
    a, b, c = arguments = task.compute_dag.definition.arguments
    i, j, k = Var("i", c.shape[0]), Var("j", c.shape[1]), Var("k", a.shape[1])
    element, zero = Load(c, (i, j)), Const(0.0, "float32")
    term = Apply("mul", (Load(a, (i, k)), Load(b, (k, j))), "float32")
    update = Store(
        "update", (element,), (Apply("add", (element, term), "float32"),), frozenset([k])
    )

    def unless_at(statement, variables):
        return If(
            Apply("not", (all_of([compare("eq", v, Const(3)) for v in variables]),), "bool"),
            statement,
        )

    def write(tensor, row, value=zero):
        return Store("fault", (Load(tensor, (Const(row), Const(0))),), (value,))

    def call(name, argument):
        status = Apply("tirx.call_extern", (Const(name, "handle"), Const(argument)))
        return write(c, 0, Apply("cast", (status,), "float32"))

    point = Scope((Store("clear", (element,), (zero,)), For((k,), update)))
    if fault.endswith("missing term"):
        point = replace(point, body=(point.body[0], For((k,), unless_at(update, (i, j, k)))))
    if fault == "unwritten":
        point = unless_at(point, (i, j))
    extra = {
        "past the end": write(c, c.shape[0]),
        "changed input": write(a, 0),
        "segfault": call("raise", 11),
        "hang": call("sleep", 1000),
        "out of memory": call("raise", 9),  # As Linux ends a process that exhausts it.
    }
    body = [For((i,), For((j,), point)), *([extra[fault]] if fault in extra else [])]
    if fault.startswith("slow"):
        body.insert(0, call("usleep", 25_000))
    return CpuWriter().prim_func(Scope(tuple(body)), arguments)


class FaultyBuilder(sp.LocalBuilder):
    """Swaps its first programs for ones with `faults`. None leaves a program as it is."""

    def __init__(self, *faults):
        super().__init__()
        self.faults = list(faults)

    def program(self, measured):
        fault = self.faults.pop(0) if self.faults else None
        if fault is None:
            return super().program(measured)
        return as_program(faulty_function(measured.task, fault), measured.task.target)
