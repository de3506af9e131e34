"""Export a `torch.nn.Module` on sample inputs."""

from __future__ import annotations

import inspect
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.utils import _pytree as pytree

from searchpolicy.graph.samples import read_arrays
from searchpolicy.ir.definition.dims import Dim, shape_at
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError, UsageError, last_line, suggestion

from .arrays import as_tensor
from .captured import Captured, Declared, Named, as_outputs, captured_program, with_tensors
from .decoders import captured_decoder, is_decoder
from .sizes import Shapes
from .symbols import typical_point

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


def _named_tensors(module: torch.nn.Module, call: Call) -> dict[str, torch.Tensor]:
    """The tensors among the arguments, by the names that export will give them."""
    signature, found = inspect.signature(module.forward), {}
    bound = signature.bind(*call[0], **call[1]).arguments
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            bound.update(bound.pop(name, {}))
    for path, leaf in pytree.tree_leaves_with_path(dict(bound)):
        if isinstance(leaf, torch.Tensor):
            words = re.findall(r"[a-zA-Z0-9_]+", pytree.keystr(path))
            found["_".join(words).lower()] = leaf
    return found


def _varying_call(
    module: torch.nn.Module, call: Call, shapes: Shapes, sizing: Sizing
) -> tuple[Call, torch.export.ShapesCollection]:
    """Like arguments at typical sizes, as export would fix a 1, and their dynamic dimensions."""
    tensors, point = _named_tensors(module, call), typical_point(sizing)
    if unknown := [name for name in shapes if name not in tensors]:
        hint = suggestion(unknown[0], tensors)
        raise UsageError(f"The model has no input {unknown[0]!r:.80}. {hint}")
    examples, dynamic = {}, torch.export.ShapesCollection()
    for name, tensor in tensors.items():
        own = (sizing.dims.get(f"{name}.{n}", size) for n, size in enumerate(tensor.shape))
        if len(shape := shapes.get(name, [*own])) != tensor.dim():
            raise UsageError(f"The input {name!r} has {tensor.dim()} dimensions, not {len(shape)}.")
        order = Declared.like(tensor).order
        example = torch.empty_permuted(shape_at(shape, point), order, dtype=tensor.dtype)
        examples[id(tensor)] = example = example.to(tensor.device)
        if varying := [n for n, size in enumerate(shape) if isinstance(size, Dim)]:
            dynamic[example] = dict.fromkeys(varying, torch.export.Dim.AUTO)
    if not len(dynamic) and sizing.sizes:
        name, size = next(iter(tensors), "x"), next(iter(sizing.sizes))
        raise UsageError(
            f"No input has the size {size}. Say where it is, as with "
            f"shapes={{{name!r}: ({size!r}, ...)}}."
        )
    return pytree.tree_map(lambda leaf: examples.get(id(leaf), leaf), call), dynamic


def _calling(
    module: torch.nn.Module, captured: Captured, structure: pytree.TreeSpec, values: Named
) -> list[torch.Tensor]:
    args, kwargs = pytree.tree_unflatten([values[name] for name in captured.passed], structure)
    own = {id(tensor): values[name] for name, tensor in captured.held.items()}
    return as_outputs(with_tensors(module, own)(*args, **kwargs))


def export_module(
    module: torch.nn.Module, inputs: object, shapes: Shapes, sizing: Sizing | None
) -> tuple[Captured, Mapping[str, object]]:
    """Export a module in the mode that it is in. Also returns the samples by name."""
    if is_decoder(module, inputs, sizing):
        return captured_decoder(module, inputs, sizing)
    call = _call_of(module, inputs)
    examples, dynamic = _varying_call(module, call, shapes, sizing) if sizing else (call, None)
    try:
        program = torch.export.export(module, *examples, dynamic_shapes=dynamic)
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
    captured, (leaves, structure) = captured_program(program), pytree.tree_flatten(call)
    if sizing:
        captured = replace(captured, original=partial(_calling, module, captured, structure))
    pairs = zip(captured.passed, leaves, strict=True)
    return captured, {name: value for name, value in pairs if isinstance(value, torch.Tensor)}
