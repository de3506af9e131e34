"""Tell which kind of model was given, and hand it to its importer."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
import tvm
from tvm import relax, tirx

from searchpolicy.graph.graph import Graph
from searchpolicy.graph.relax_form import is_relax, main_of
from searchpolicy.ir.definition.readers import constant_of, nodes_of
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support import progress
from searchpolicy.support.errors import DefinitionError, UsageError, last_line

from .layers import graph_of_operators
from .onnx.file import OnnxSource, is_onnx, lightened, load_onnx
from .ops.sizes import as_tir
from .rounded_weights import rounded_onnx, rounded_program
from .shapes import Shape, fixed_shapes
from .source import SourceModel

if TYPE_CHECKING:
    import onnx
    import torch

    from .torch.program import TorchSource

_LARGEST_JSON = 2**31
_PICKLES = (".pt", ".pt2", ".pth", ".pkl", ".ckpt")
FILE_SUFFIXES = (".onnx", ".json", *_PICKLES)


def is_model(what: object) -> bool:
    return is_onnx(what) or is_relax(what) or _is_exported(what) or _is_module(what)


def _is_module(what: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(what, torch.nn.Module)


def exported(
    what: object, inputs: object, shapes: Mapping[str, Shape], sizing: Sizing | None
) -> tuple[object, object]:
    """A torch module as an exported program, with its inputs by name. Others pass through."""
    if not _is_module(what):
        return what, inputs
    from .torch.exporting import export_module

    with progress.phase("exporting with torch"):
        return export_module(cast("torch.nn.Module", what), inputs, shapes, sizing)


def _is_exported(what: object) -> bool:
    torch = sys.modules.get("torch")
    captured = sys.modules.get(f"{__package__}.torch.captured")
    if captured and isinstance(what, captured.Captured):
        return True
    return torch is not None and isinstance(what, torch.export.ExportedProgram)


@progress.phase("reading the file")
def _load(path: str) -> object:
    if path.lower().endswith(_PICKLES):
        raise UsageError(
            f"Loading {path} would unpickle it, which can run any code. If you trust it, write a "
            "function that returns its torch.export.ExportedProgram, and give file.py:name."
        )
    if not path.lower().endswith(".json"):
        return load_onnx(path)
    try:
        if os.path.getsize(path) >= _LARGEST_JSON:
            raise ValueError("it is over 2 GiB")
        with open(path, encoding="utf-8-sig") as file:
            return tvm.ir.load_json(file.read())
    except Exception as error:
        why = getattr(error, "strerror", None) or last_line(error).rstrip(".")
        raise UsageError(
            f"Cannot read {path} as a module from tvm.ir.save_json: {why:.200}."
        ) from None


def _word(size: tirx.Expr) -> str:
    """An open size as text. TVM's printer renames some variables, such as T."""
    names = {str(var): str(var.name) for var in nodes_of(size, tirx.Var)}
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(size))


def _with_shapes(
    module: tvm.IRModule,
    shapes: Mapping[str, Shape],
    samples: Mapping[str, np.ndarray],
    sizing: Sizing | None,
) -> tvm.IRModule:
    """The module with a number, or a formula of the sizes that vary, for each of its variables."""
    params = {str(var.name): var for var in main_of(module).params}
    for name, var in params.items():
        if not isinstance(var.ty, relax.TensorType) or var.ty.shape is None:
            raise DefinitionError(f"The parameter {name!r} must be a tensor that has a shape.")
    declared = {name: [*var.ty.shape.values] for name, var in params.items()}
    words = {name: [constant_of(n) or _word(n) for n in sizes] for name, sizes in declared.items()}
    sampled = {name: data.shape for name, data in samples.items() if sizing}
    values = {
        size: as_tir(value)
        for name, shape in fixed_shapes(words, shapes, False, sizing, sampled).items()
        for size, value in zip(declared[name], shape, strict=True)
        if isinstance(size, tirx.Var)
    }
    return relax.transform.BindSymbolicVars(values, "main")(module) if values else module


def _graph_of(source: OnnxSource | TorchSource) -> Graph:
    with progress.phase("converting operators"):
        module = source.to_relax()
    with progress.phase("lowering operators"):
        return graph_of_operators(module, source.output_names, source.sizing)


@dataclass(frozen=True)
class OpenedOnnx:
    """An ONNX model without its large weights, and those, which last while they are held here."""

    model: onnx.ModelProto
    weights: Mapping[str, np.ndarray]
    label: str


def opened(what: object) -> object:
    """What a path names, or any other model as it is. An ONNX model becomes an `OpenedOnnx`."""
    path = os.fspath(what) if isinstance(what, str | os.PathLike) else None
    what = what if path is None else _load(path)
    return OpenedOnnx(*lightened(what, path), path or "The model") if is_onnx(what) else what


def operators_of(
    what: object,
    shapes: Mapping[str, Shape],
    samples: Mapping[str, np.ndarray],
    sizing: Sizing | None = None,
    weights: str | None = None,
) -> tuple[Graph, SourceModel | None]:
    """Import a model as a graph with a layer for each operator. Also returns its source, if any.

    With a format for its `weights`, it is imported twice: the first time shows which to round.
    """
    what = opened(what)
    if isinstance(what, OpenedOnnx):
        from .onnx.stretches import QuantisedSource, is_quantised

        kind = QuantisedSource if is_quantised(what.model) else OnnxSource
        graph = _graph_of(source := kind(what.model, shapes, what.label, samples, sizing))
        if weights:
            rounded, _held = rounded_onnx(what.model, graph, weights)
            graph = _graph_of(source := kind(rounded, shapes, what.label, samples, sizing))
        hidden = len(source.roundings) if isinstance(source, QuantisedSource) else 0
        return replace(graph.hiding(hidden), effects=source.effects()), source
    if is_relax(what):
        if weights:
            raise UsageError("Only the weights of an ONNX or a PyTorch model can be rounded.")
        return graph_of_operators(_with_shapes(what, shapes, samples, sizing), (), sizing), None
    if not _is_exported(what):
        raise UsageError(
            "A model is an ONNX file or ModelProto, a Relax module, a torch.nn.Module or what "
            f"torch.export.export returns, not {type(what).__name__}."
        )
    from .torch.program import TorchSource

    with progress.phase("tracing"):
        traced = TorchSource(what, shapes, samples, sizing)
    graph = _graph_of(traced)
    if weights:
        return operators_of(
            rounded_program(traced.captured, graph, weights), shapes, samples, sizing
        )
    return replace(graph, effects=traced.effects(graph)), traced
