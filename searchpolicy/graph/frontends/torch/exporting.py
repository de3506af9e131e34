"""Export a `torch.nn.Module` on sample inputs."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from searchpolicy.graph.frontends.shapes import Shape
from searchpolicy.graph.samples import read_arrays
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError, UsageError, last_line

from .arrays import as_tensor

Call = tuple[tuple[object, ...], dict[str, object]]


def _copied(value: object) -> object:
    """A tensor with memory of its own: export takes one that is passed twice for one input."""
    if isinstance(value, np.ndarray):
        return as_tensor(np.array(value, order="C"))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _call_of(module: torch.nn.Module, inputs: object) -> Call:
    """The arguments of `forward`. Those given by name are put in its order."""
    if isinstance(inputs, str | os.PathLike):
        inputs = read_arrays(inputs)
    elif isinstance(inputs, torch.Tensor | np.ndarray):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple | Mapping):
        raise UsageError(
            "A torch.nn.Module is exported on sample inputs. Give inputs= a tensor, or a list, "
            f"tuple or dict of its arguments (or --inputs FILE.npz), not {inputs!r:.80}."
        )
    args, named = ((), {**inputs}) if isinstance(inputs, Mapping) else ((*inputs,), {})
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **named)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise UsageError(f"The inputs do not fit forward({names:.300}): {error}.") from None
    in_order = {name: named[name] for name in signature.parameters if name in named} | named
    call: Call = pytree.tree_map(_copied, (args, in_order))
    return call


def _trains(node: torch.fx.Node) -> bool:
    """Whether an operator was told to train, as a batch norm or a dropout is."""
    schema = getattr(node.target, "_schema", None)
    names = (argument.name for argument in schema.arguments) if schema else ()
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    is_idle = given.get("p", given.get("dropout")) == 0
    return bool(given.get("train", given.get("training"))) and not is_idle


def export_module(
    module: torch.nn.Module, inputs: object, shapes: Mapping[str, Shape], sizing: Sizing | None
) -> tuple[ExportedProgram, dict[str, torch.Tensor]]:
    """Export a module in the mode that it is in. Also returns the samples by name."""
    args, kwargs = _call_of(module, inputs)
    try:
        program = torch.export.export(module, args, kwargs)
    except Exception as error:
        why = str(error).strip().partition("\n")[0] or last_line(error)
        raise DefinitionError(
            f"torch.export cannot export {type(module).__name__} on these inputs: {why:.500}"
        ) from error
    in_training = any(part.training for part in module.modules())
    if in_training and (node := next(filter(_trains, program.graph.nodes), None)):
        warnings.warn(
            f"{type(module).__name__} is in training mode, and so is its {node.name}. "
            "For inference, call module.eval() first.",
            stacklevel=4,
        )
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind is InputKind.USER_INPUT]
    pairs = zip(names, pytree.tree_leaves(program.example_inputs), strict=True)
    return program, {name: value for name, value in pairs if isinstance(value, torch.Tensor)}
