"""The vendor backend: SciPy's BLAS does a layer's matmul, and we schedule the other stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import msgspec
from tvm import tirx

from measure.compiler import architecture_of
from searchpolicy.ir.definition.affine import Affine
from searchpolicy.ir.definition.expr import Apply, Const, Expr, Load, Tensor, Var, itemsize
from searchpolicy.ir.definition.graph import Definition, Extern, Op
from searchpolicy.ir.target import architecture
from searchpolicy.support.errors import ScheduleError
from searchpolicy.tasks.compute_dag import ComputeDAG
from searchpolicy.tasks.problem import Problem
from searchpolicy.tasks.task import Task

from .backend import Backend, Config, LayerTask
from .blas_library import Blas, find_blas
from .scheduled import as_config, as_state, best_estimated

_LETTERS = {"float32": "s", "float64": "d"}
_SPLITS = ("none", "batch", "rows", "columns")


@dataclass(frozen=True)
class Matmul:
    """`op[batch..., i, j]` is the sum over k of `left[batch..., i, k] * right[batch..., k, j]`.

    Either operand may have its last two indices the other way round, and may lack the batch.
    """

    op: Op
    left: Load
    right: Load

    @property
    def sizes(self) -> dict[str, int]:
        *batch, rows, columns = self.op.outputs[0].shape
        return {"none": 1, "batch": prod(batch), "rows": rows, "columns": columns}

    def is_transposed(self, operand: Load) -> bool:
        last = self.op.reduce_axes[0] if operand is self.left else self.op.axes[-1]
        return not _is_axis(operand.indices[-1], last)


def _is_axis(index: Expr, axis: Var) -> bool:
    return Affine.of(index) == Affine.of(axis) or (axis.extent == 1 and index == Const(0))


def _reads_matrices(load: Expr, batch: Sequence[Var], sides: Sequence[Var]) -> bool:
    orders = [[*lead, *last] for lead in (batch, ()) for last in (sides, sides[::-1])]
    return isinstance(load, Load) and any(
        load.tensor.shape == tuple(axis.extent for axis in order)
        and all(map(_is_axis, load.indices, order))
        for order in orders
    )


def _as_matmul(op: Op) -> Matmul | None:
    is_sum = op.reducer and op.reducer.kind == "add" and not (op.where or op.init or op.lengths)
    if not is_sum or len(op.reduce_axes) != 1 or len(op.axes) < 2:
        return None
    (*batch, i, j), (k,), body = op.axes, op.reduce_axes, op.body[0]
    if not (isinstance(body, Apply) and body.op == "mul" and body.dtype in _LETTERS):
        return None
    for left, right in (body.args, body.args[::-1]):
        if _reads_matrices(left, batch, (i, k)) and _reads_matrices(right, batch, (k, j)):
            assert isinstance(left, Load) and isinstance(right, Load)
            if max(t.size for t in (left.tensor, right.tensor, *op.outputs)) < 2**31:
                return Matmul(op, left, right)
    return None


def find_matmul(definition: Definition) -> Matmul | None:
    """The definition's matmul, if it has exactly one."""
    found = [matmul for op in definition.ops if (matmul := _as_matmul(op))]
    return found[0] if len(found) == 1 else None


def _gemm(
    blas: Blas,
    matmul: Matmul,
    buffers: dict[Tensor, tirx.Var],
    first: dict[str, tirx.Expr],
    count: dict[str, tirx.Expr],
) -> tirx.Stmt:
    """One call, for `count` rows and columns from the `first`. BLAS sees it all transposed."""
    op, terms = matmul.op, matmul.op.reduce_axes[0].extent
    dtype, result = op.outputs[0].dtype, op.outputs[0]

    def address(tensor: Tensor, along: dict[str, int]) -> tirx.Expr:
        along = along | {"batch": prod(tensor.shape[-2:]) if len(tensor.shape) > 2 else 0}
        offset = sum(first[name].astype("int64") * step for name, step in along.items())
        # Through `data`, as TVM would cut a temporary down to the one element that is addressed.
        return tirx.handle_add_byte_offset(buffers[tensor].data, offset * itemsize(dtype))

    left, right = matmul.left.tensor, matmul.right.tensor
    turned = [matmul.is_transposed(operand) for operand in (matmul.right, matmul.left)]
    values = {
        "uint8": [ord("T" if is_turned else "N") for is_turned in turned],
        "int32": [count["columns"], count["rows"], terms]
        + [tensor.shape[-1] for tensor in (right, left, result)],
        dtype: [1, 0],
    }
    statements, at = [], {}
    for kind, numbers in values.items():  # Fortran takes every argument by its address.
        cells = tirx.decl_buffer((len(numbers),), kind, f"gemm_{kind}", scope="local")
        statements.append(tirx.AllocBuffer(cells))
        for n, number in enumerate(numbers):
            value = tirx.const(number, kind) if isinstance(number, int) else number
            statements.append(tirx.BufferStore(cells, value, [n]))
        offsets = (n * itemsize(kind) for n in range(len(numbers)))
        at[kind] = [tirx.handle_add_byte_offset(cells.data, offset) for offset in offsets]
    (*sizes, right_stride, left_stride, result_stride), (one, zero) = at["int32"], at[dtype]
    call = tirx.call_extern(
        "int32",
        f"{blas.prefix}{_LETTERS[dtype]}gemm_",
        *at["uint8"], *sizes, one,
        address(right, {"columns": terms if turned[0] else 1}), right_stride,
        address(left, {"rows": 1 if turned[1] else terms}), left_stride, zero,
        address(result, {"rows": result.shape[-1], "columns": 1}), result_stride,
    )  # fmt: skip
    return tirx.SeqStmt([*statements, tirx.Evaluate(call)])


def _library_call(blas: Blas, matmul: Matmul, split: str, threads: int) -> Extern:
    """The matmul as calls of BLAS. Our threads share them out, so that two pools do not fight."""
    inputs = tuple(dict.fromkeys((matmul.left.tensor, matmul.right.tensor)))
    buffers = {
        t: tirx.decl_buffer(t.shape, t.dtype, f"matrix{n}", data_alignment=itemsize(t.dtype))
        for n, t in enumerate(inputs + matmul.op.outputs)
    }
    sizes, part, item = matmul.sizes, tirx.Var("part", "int32"), tirx.Var("item", "int32")
    share = -(-sizes[split] // threads)
    first = {name: tirx.const(0, "int32") for name in sizes} | {split: part * share}
    count = sizes | {split: tirx.min(share, sizes[split] - part * share)}
    body = _gemm(blas, matmul, buffers, first | {"batch": first["batch"] + item}, count)
    body = tirx.For(item, 0, count["batch"], tirx.ForKind.SERIAL, body)
    kind = tirx.ForKind.SERIAL if split == "none" else tirx.ForKind.PARALLEL
    body = tirx.For(part, 0, -(-sizes[split] // share), kind, body)
    if blas.is_openblas:
        setter, before = f"{blas.prefix}openblas_set_num_threads", tirx.Var("before", "int32")
        body = tirx.SeqStmt(
            [
                tirx.Bind(before, tirx.call_extern("int32", setter.replace("_set_", "_get_"))),
                tirx.Evaluate(tirx.call_extern("int32", setter, 1)),
                body,
                tirx.Evaluate(tirx.call_extern("int32", setter, before)),
            ]
        )
    return Extern(inputs, tirx.PrimFunc([*buffers.values()], body), f"blas {split}")


class _Config(msgspec.Struct):
    split: str
    steps: object


class BlasBackend(Backend):
    """BLAS does the matmul. A config says how threads `split` it, and has the others' `steps`."""

    name = "blas"
    is_portable = False

    @property
    def libraries(self) -> Sequence[str]:  # type: ignore[override]
        return [find_blas().path]

    def supports(self, layer: LayerTask) -> bool:
        is_here = not layer.task.gpu and architecture(layer.target) == architecture_of(None)
        return is_here and not layer.case and find_matmul(layer.definition) is not None

    def _rest(self, layer: LayerTask, split: str) -> ComputeDAG:
        """The layer, with a call in place of its matmul."""
        matmul, definition = find_matmul(layer.definition), layer.definition
        if matmul is None or split not in _SPLITS:
            raise ScheduleError(f"The layer has no matmul to split by {split!r:.40}.")
        call = _library_call(find_blas(), matmul, split, layer.task.threads)
        called = Op(matmul.op.name, matmul.op.outputs, opaque=call)
        ops = tuple(called if op is matmul.op else op for op in definition.ops)
        return ComputeDAG(replace(definition, ops=ops))

    def configs(self, layer: LayerTask) -> Sequence[Config]:
        matmul, task, steps = find_matmul(layer.definition), layer.task, []
        assert matmul
        rest = self._rest(layer, "none")
        if any(not op.is_placeholder for op in rest.definition.ops):
            others = Task.of(Problem.of(rest, task.workload_key), replace(task.device, cache="hot"))
            steps = as_config((*best_estimated(others, 1), rest.init_state)[0])
        shared = task.threads > 1 and find_blas().is_openblas
        splits = [name for name, size in matmul.sizes.items() if shared and size > 1]
        return [{"split": split, "steps": steps} for split in (*splits, "none")]

    def apply(self, layer: LayerTask, config: Config) -> tirx.PrimFunc:
        given = msgspec.convert(config, _Config)
        state = as_state(self._rest(layer, given.split), given.steps)
        return layer.task.generator_of(state).lower(state)

    def describe(self, layer: LayerTask, config: Config) -> str:
        given = msgspec.convert(config, _Config)
        by = "" if given.split == "none" else f" by {given.split}"
        return f"gemm{by} epilogue" if given.steps else f"gemm{by}"
