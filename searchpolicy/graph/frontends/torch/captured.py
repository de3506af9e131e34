"""Captured: a PyTorch program as the importer takes it, whichever way it was captured."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.utils import _pytree as pytree

from searchpolicy.graph.graph import require_few_operators
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError, UsageError, last_line

from .running import OnCpu

aten = torch.ops.aten
Named = Mapping[str, object]
_RETURNED = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)


def formula_of(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


@dataclass(frozen=True)
class Declared:
    """A tensor that the caller passes. Views of it may rely on the `order` of its memory."""

    shape: Sequence[sympy.Expr]
    dtype: torch.dtype
    order: Sequence[int]

    @staticmethod
    def like(example: torch.Tensor) -> Declared:
        strides = [s if isinstance(s, int) else s.node.hint for s in example.stride()]
        order = [*range(example.dim())]
        if None not in strides and 0 not in strides:
            order.sort(key=lambda dimension: -strides[dimension])
        return Declared([*map(formula_of, example.shape)], example.dtype, order)


@dataclass(frozen=True, eq=False)
class Captured:
    """`call` takes the caller's arguments and the `held` tensors by name, and may change some.

    `passed` has a Declared for each of the caller's tensors, and an example of each other argument.
    `ranges` are those that the program allows its sizes, and `names` what the user calls them.
    `guards` takes the caller's arguments, and raises unless the program holds for them.
    `sizing` takes the place of the user's.

    `original` is the module that was exported, called as `call` is. The two are compared where a
    size is 0 or 1, which torch does not trace.
    """

    call: Callable[[Named], list[torch.Tensor]]
    passed: Named
    held: Mapping[str, torch.Tensor]
    ranges: Mapping[sympy.Expr, tuple[int, int | None]] = field(default_factory=dict)
    names: Mapping[sympy.Symbol, str] = field(default_factory=dict)
    guards: Callable[[Sequence[object]], None] | None = None
    sizing: Sizing | None = None
    original: Callable[[Named], list[torch.Tensor]] | None = None
    output_names: Sequence[str] = ()


def as_output(result: object) -> torch.Tensor:
    """A copy, as later changes must not show in it. A number becomes a tensor of rank 0."""
    if isinstance(result, torch.Tensor):
        return result.clone()
    kinds = {
        torch.bool: bool | torch.SymBool,
        torch.int64: int | torch.SymInt,
        torch.float64: float | torch.SymFloat,
    }
    for dtype, kind in kinds.items():
        if isinstance(result, kind):
            return torch.scalar_tensor(result, dtype=dtype)
    raise DefinitionError(f"The program returns {result!r:.80}, which is no tensor and no number.")


def as_outputs(results: object) -> list[torch.Tensor]:
    return [as_output(result) for result in pytree.tree_leaves(results) if result is not None]


def with_tensors(module: torch.nn.Module, tensors: Mapping[int, object]) -> torch.nn.Module:
    """A copy of a module to call, which has these tensors in the place of its own, by their ids."""

    copies = dict(tensors)

    def swapped(value: object) -> object:
        if isinstance(value, torch.nn.Module) and id(value) not in copies:
            copy = copies[id(value)] = object.__new__(type(value))
            vars(copy).update({name: swapped(each) for name, each in vars(value).items()})
            for table in ("_parameters", "_buffers", "_modules"):
                vars(copy)[table] = {name: swapped(x) for name, x in vars(value)[table].items()}
        return copies.get(id(value), value)

    return swapped(module)


def _declared(example: object) -> object:
    return Declared.like(example) if isinstance(example, torch.Tensor) else example


def captured_graph(
    module: fx.GraphModule, examples: Sequence[object], held: Mapping[int, torch.Tensor]
) -> Captured:
    """A graph of any of torch's calls, with an example for each placeholder, as Dynamo gives it.

    `held` has the weights, by position. Each size is named after its symbol.
    """
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    pairs = enumerate(zip(names, examples, strict=True))
    return Captured(
        lambda values: as_outputs(OnCpu(module).run(*(values[name] for name in names))),
        {name: _declared(example) for n, (name, example) in pairs if n not in held},
        {names[n]: tensor for n, tensor in held.items()},
    )


def _computes(node: fx.Node) -> bool:
    """Whether it is more than a view or a copy, which may come to nothing."""
    is_copy = node.target in (aten.clone.default, aten.dropout.default)
    return bool(node.users) and not (is_copy or getattr(node.target, "is_view", True))


def _changed_by(program: ExportedProgram, output: OutputSpec) -> str:
    if output.kind is OutputKind.USER_INPUT_MUTATION:
        return str(output.target)
    specs = program.graph_signature.input_specs
    return str(next(spec.arg.name for spec in specs if spec.target == output.target))


def _call(program: ExportedProgram, values: Named) -> list[torch.Tensor]:
    signature = program.graph_signature
    results = OnCpu(program.graph_module).run(*(values[s.arg.name] for s in signature.input_specs))
    # A program that is already functional returns its changes.
    outputs, changes = [], []
    for result, spec in zip(results, signature.output_specs, strict=True):
        if spec.kind.name.endswith("MUTATION"):
            changes.append((values[_changed_by(program, spec)], result.clone()))
        elif spec.kind in _RETURNED and result is not None:
            outputs.append(as_output(result))
    for tensor, new in changes:
        torch.Tensor.copy_(tensor, new)
    return outputs


def _guards(program: ExportedProgram) -> Callable[[Sequence[object]], None]:
    # torch compiles them into this submodule, if the program still has its example inputs.
    compiled = cache(lambda: getattr(program.module(), "_guards_fn", None))

    def require(arguments: Sequence[object]) -> None:
        has_guards = program.range_constraints and getattr(program, "_guards_code", True)
        try:
            if has_guards and (guards := compiled()):
                guards(*arguments)
        except AssertionError as error:
            raise UsageError(
                f"The program was not exported for these sizes. {last_line(error):.300}."
            ) from None

    return require


def _names(examples: Sequence[object]) -> dict[sympy.Symbol, str]:
    """The names of the user's Dims, which a program loses when it is saved."""
    shapes = (example.shape for example in examples if isinstance(example, torch.Tensor))
    if (size := next((n for s in shapes for n in s if not isinstance(n, int)), None)) is None:
        return {}
    env = size.node.shape_env
    given, names = getattr(env, "source_name_to_debug_name", {}), {}
    for symbol, sources in env.var_to_sources.items():
        for name in (given.get(source.name, "") for source in sources):
            if name.isidentifier() and (current := env.replace(symbol)).is_Symbol:
                names[current] = name
    return names


def captured_program(program: ExportedProgram) -> Captured:
    require_few_operators(sum(map(_computes, program.graph.nodes)))
    stored, held, examples = {**program.state_dict, **program.constants}, {}, {}
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            examples[spec.arg.name] = getattr(spec.arg, "value", node.meta.get("val"))
        elif isinstance(tensor := stored.get(spec.target or ""), torch.Tensor):
            if tensor.is_meta:
                raise DefinitionError(f"{spec.target} is on the meta device, so it has no values.")
            held[spec.arg.name] = tensor
        else:
            raise DefinitionError(
                f"The program takes {spec.arg.name!r}, which is no tensor. It may print, or "
                "use an object of a custom class."
            )
    ranges = {
        formula: (int(allowed.lower), int(allowed.upper) if allowed.upper.is_Integer else None)
        for formula, allowed in program.range_constraints.items()
        if allowed.lower.is_Integer
    }
    return Captured(
        partial(_call, program),
        {name: _declared(example) for name, example in examples.items()},
        held,
        ranges,
        _names([*examples.values()]),
        _guards(program),
    )
