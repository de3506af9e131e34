"""Definitions as text: Ansor's printed form, and the canonical form that identifies one."""

from __future__ import annotations

import hashlib

from .affine import Affine, is_index
from .expr import Apply, Const, Expr, Hole, Load, SevenBits, Size, Var
from .graph import Definition, Extern, Op, Scan

_INFIX = {
    "add": " + ", "sub": " - ", "mul": "*", "div": "/", "mod": " % ", "eq": " == ", "ne": " != ",
    "lt": " < ", "le": " <= ", "gt": " > ", "ge": " >= ", "and": " && ", "or": " || ",
}  # fmt: skip
_LONGEST_LINE = 256
Names = dict[object, str]  # Of tensors and variables, in the canonical form.


def format_expr(expr: Expr) -> str:
    if isinstance(expr, Var):
        return expr.name
    if isinstance(expr, Hole):
        return "None"
    if isinstance(expr, Const):
        suffix = {"float32": "f", "float16": "h"}.get(expr.dtype, "")
        return f"{expr.value:g}{suffix}" if isinstance(expr.value, float) else str(expr.value)
    if isinstance(expr, Load):
        return f"{expr.tensor.name}[{', '.join(map(format_expr, expr.indices))}]"
    args = [format_expr(arg) for arg in expr.args]
    if expr.op in _INFIX:
        return f"({_INFIX[expr.op].join(args)})"
    if expr.op == "not":
        return f"!{args[0]}"
    name = {"cast": expr.dtype, "if_then_else": "tir.if_then_else"}.get(expr.op, expr.op)
    return f"{name.replace('tirx.', 'tir.')}({', '.join(args)})"


def format_definition(definition: Definition) -> str:
    """One line for each op, as Ansor prints it: `C(i, j) += (A[i, k]*B[k, j])`."""
    lines = []
    for op in definition.ops:
        for line in _op_lines(op):
            half = _LONGEST_LINE // 2
            too_long = len(line) > _LONGEST_LINE
            lines.append(f"{line[:half]} ..(OMITTED).. {line[-half:]}" if too_long else line)
    return "".join(line + "\n" for line in lines)


def _op_lines(op: Op) -> list[str]:
    if op.opaque:
        kind, names = type(op.opaque).__name__.upper(), (t.name for t in op.input_tensors)
        return [f"{op.name} = {kind}({', '.join(names)}) {list(op.outputs[0].shape)}"]
    if op.is_placeholder:
        return [f"{op.name} = PLACEHOLDER {list(op.outputs[0].shape)}"]
    sign = "="
    if op.reducer:
        sign = "+=" if op.reducer.kind == "add" else f"{op.reducer.kind or 'reduce'}="
    head = f"{op.name}({', '.join(axis.name for axis in op.axes)})"
    tail = f" where {format_expr(op.where)}" if op.where else ""
    tail += "".join(f" for {a.name} < {format_expr(n)}" for a, n in op.length_of.items())
    return [
        f"{head}{f'.v{n}' if len(op.body) > 1 else ''} {sign} {format_expr(body)}{tail}"
        + (f" from {format_expr(op.init[n])}" if op.init else "")
        for n, body in enumerate(op.body)
    ]


def definition_hash(definition: Definition) -> str:
    """32 hex digits that change with the maths, shapes and types, but not with names.

    Logs store this hash, so the canonical text must never change for an existing definition.
    """
    return _hash(definition, {})


def sized_hash(definition: Definition) -> str:
    """The definition's hash and, if sizes vary, also which of them stands where."""
    plain = _hash(definition, {size: f" {size.name!r}" for size in definition.sizes})
    if not definition.sizes:
        return plain
    bounds = [bound for tensor in definition.arguments for bound in tensor.bounds]
    bounds += [axis.bound for op in definition.ops for axis in op.all_axes]
    text = f"{plain} {[bound and format_expr(bound) for bound in bounds]}"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _hash(definition: Definition, sizes: Names) -> str:
    ids = sizes | {tensor: f"t{n}" for n, tensor in enumerate(definition.producer)}
    lines = [
        " ".join(f"{ids.get(t, 'unused')}:{t.dtype}{list(t.shape)}" for t in definition.arguments)
    ]
    lines += [_canonical_op(op, ids) for op in definition.ops]
    if small := [n for n, t in enumerate(definition.arguments) if isinstance(t, SevenBits)]:
        lines.append(f"seven bits {small}")
    axes = (axis for op in definition.ops for axis in op.all_axes)
    if bounded := [n for n, axis in enumerate(axes) if axis.bound]:
        lines.append(f"sized {bounded}")
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]


def _canonical_op(op: Op, ids: Names) -> str:
    variables = op.all_axes
    parts: list[tuple[Expr, ...]] = [op.body, (op.where,) if op.where else (), op.init]
    if op.reducer:
        variables += op.reducer.totals + op.reducer.terms
        parts += [op.reducer.results, op.reducer.identity]
    if op.lengths:
        parts.append(op.lengths)
    names = ids | {var: f"v{n}" for n, var in enumerate(variables)}
    text = (
        f"{[(t.dtype, t.shape) for t in op.outputs]} "
        f"{[0 if a.varies else a.extent for a in op.reduce_axes]} "
        f"{[[_canonical(expr, names) for expr in part] for part in parts]}"
    )
    if isinstance(op.opaque, Extern):
        return f"{text} {[ids[t] for t in op.opaque.inputs]} {op.opaque.digest}"
    if isinstance(scan := op.opaque, Scan):
        inner = (tensor for member in scan.cell for tensor in member.outputs)
        ids = ids | {tensor: f"c{n}" for n, tensor in enumerate(inner)}
        cell = [_canonical_op(member, ids) for member in scan.cell]
        return f"{text} {[ids[t] for t in scan.firsts + scan.updates]} {cell}"
    return text


def _canonical(expr: Expr, names: Names, as_atom: bool = False) -> str:
    indexes = is_index(expr)
    if indexes and not as_atom:
        index = Affine.of(expr)
        terms = sorted(
            f"{factor}*{_canonical(atom, names, as_atom=True)}"
            for atom, factor in index.terms
            if not (isinstance(atom, Var) and atom.extent == 1)
        )
        return f"({'+'.join([*terms, str(index.const)])})"
    if isinstance(expr, Const):
        return f"{expr.dtype}:{expr.value!r}"
    if isinstance(expr, Load):
        return f"{names[expr.tensor]}[{','.join(_canonical(i, names) for i in expr.indices)}]"
    if isinstance(expr, Size):
        return f"size:{expr.start}+{expr.extent}{names.get(expr, '')}"
    if not isinstance(expr, Apply):
        return names[expr]
    op, args = expr.op, [_canonical(arg, names) for arg in expr.args]
    if op in ("gt", "ge"):
        op, args = op.replace("g", "l"), args[::-1]
    return f"{op.rpartition('.')[2]}:{'index' if indexes else expr.dtype}({','.join(args)})"
