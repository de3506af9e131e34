"""Load an ONNX file, and run it in its own framework. `onnx` is imported only when needed."""

from __future__ import annotations

import copy
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import tvm

from searchpolicy.graph.effects import Effects
from searchpolicy.graph.frontends.ops.sizes import any_varies, varying
from searchpolicy.graph.frontends.ops.values import Value
from searchpolicy.graph.frontends.shapes import Declared, Shape, Shapes
from searchpolicy.graph.frontends.source import Arrays
from searchpolicy.graph.points import solved
from searchpolicy.ir.definition.dims import dims_of, limits, shape_at, tensor_of
from searchpolicy.ir.definition.expr import Tensor
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.runtime.signature import Literal
from searchpolicy.support.errors import (
    DefinitionError,
    SearchPolicyError,
    UsageError,
    last_line,
    missing_extra,
)

from .open_sizes import OpenSizes
from .weights import LARGEST_PROTOBUF, held_bytes, set_apart, unread_tensors, with_weights

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto
    from onnxruntime import InferenceSession

_MOST_REPACKED = 1 << 28  # ONNX Runtime would keep a packed copy of the weights, to gain speed.
Converted = tuple[tvm.IRModule, list[Value]]


def is_onnx(what: object) -> TypeGuard[ModelProto]:
    return type(what).__name__ == "ModelProto"


def load_onnx(path: str) -> ModelProto:
    """Read a model, but not the weights that it keeps in other files."""
    try:
        import onnx
    except ImportError:
        raise missing_extra("Reading an ONNX model", "models") from None
    try:
        if os.path.getsize(path) > LARGEST_PROTOBUF:
            raise UsageError(
                f"{path} is over 2 GiB, which no ONNX file can be. A larger model keeps its "
                "weights in other files: onnx.save(model, path, save_as_external_data=True)."
            )
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise UsageError(f"Cannot read the model {path}: {error.strerror}.") from None
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    try:
        model = onnx.load_model_from_string(data)
    except Exception as error:
        why = last_line(error).rstrip(".")
        raise UsageError(f"{path} is damaged, or is not an ONNX model: {why}.") from None
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise UsageError(f"{path} is damaged, or is not an ONNX model: it has no whole graph.")
    return model


def lightened(model: ModelProto, path: str | None) -> tuple[ModelProto, dict[str, np.ndarray]]:
    """The model without its large weights, and those. If it has a file, others may be beside it."""
    try:
        return set_apart(model, Path(path).parent if path else None)
    except (OSError, ValueError) as error:
        why = last_line(error).rstrip(".")
        raise UsageError(f"Cannot read the weights that {path} keeps apart: {why}.") from None


def _declared(value: ValueInfoProto) -> Declared:
    kind = value.type.tensor_type
    if not kind.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
        for d in kind.shape.dim
    ]


def _inputs(model: ModelProto) -> dict[str, Declared]:
    from .structure import weight_names

    weights = weight_names(model.graph)
    return {v.name: _declared(v) for v in model.graph.input if v.name not in weights}


def _conditions(model: ModelProto) -> set[str]:
    """The inputs that are the condition of an If, as `use_cache_branch` is in a merged decoder."""
    from .structure import all_nodes

    read = {n for node in all_nodes(model.graph.node) if node.op_type == "If" for n in node.input}
    return read.intersection(_inputs(model))


def session_of(model: ModelProto) -> InferenceSession:
    """The model in ONNX Runtime, with nothing fused."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if weights := held_bytes(model):
        sizes = [data.size for data in weights.values()]
        options.add_external_initializers_from_files_in_memory(
            [*weights], [*weights.values()], sizes
        )
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        if sum(sizes) > _MOST_REPACKED:
            options.add_session_config_entry("session.disable_prepacking", "1")
    data = model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    weakref.finalize(session, weights.clear)  # It reads them where they lie.
    return session


class OnnxSource:
    """An ONNX model, as a SourceModel. Errors call it `label`.

    A sample fixes an input that decides a shape, an axis or a branch. Such inputs, and empty inputs
    and outputs, are no part of what `to_relax` gives, nor of the arrays that `run` takes and
    returns. `effects` tells of them. `to_relax` also settles `sizing`: it loses each size that
    the graph ties to others.
    """

    framework, reference = "ONNX Runtime", "ONNX's reference evaluator"

    def __init__(
        self,
        model: ModelProto,
        shapes: Mapping[str, Shape],
        label: str,
        samples: Mapping[str, np.ndarray] | None = None,
        sizing: Sizing | None = None,
    ) -> None:
        self.sizing = sizing
        self._model, self._shapes, self._label = model, shapes, label
        self._samples, self._weights = samples or {}, held_bytes(model)
        self._fixed: dict[str, np.ndarray] = {}
        self._pasts: dict[str, str] = {}  # By the input that chooses the branch that reads it.
        self._settled: Shapes = {}
        self._empty: dict[str, Tensor] = {}
        # Of the outputs for which the file and the import agree. ONNX Runtime mistakes a few.
        self._sure_shapes: Shapes = {}
        self._outputs: list[Tensor] = []

    def _fix(self, values: Mapping[str, np.ndarray]) -> None:
        from .node import dtype_of

        for value in (each for each in self._model.graph.input if each.name in values):
            data, kind = values[value.name], value.type.tensor_type.elem_type
            dtype = dtype_of(kind) if kind else data.dtype.name
            if not data.size:
                continue
            if not np.can_cast(data.dtype, dtype, "same_kind"):
                raise UsageError(
                    f"The input {value.name} is {dtype}, but its data is {data.dtype}."
                )
            self._fixed[value.name] = data.astype(dtype)

    def _feeds(self, inputs: Arrays) -> dict[str, np.ndarray]:
        left_out = {*self._fixed, *self._empty}
        names = [name for name in _inputs(self._model) if name not in left_out]
        feeds, point = dict(zip(names, inputs, strict=True)), None
        if self.sizing and self._empty:
            shapes = (zip(self._settled[name], x.shape, strict=True) for name, x in feeds.items())
            point = solved(self.sizing, [pair for pairs in shapes for pair in pairs])
        for name, tensor in self._empty.items():
            feeds[name] = np.empty(shape_at(dims_of(tensor), point or {}), tensor.dtype)
        return feeds | self._fixed

    def _filled(self, outputs: Arrays) -> Arrays:
        """The outputs, less those that are always empty."""
        kept = {tensor.name for tensor in self._outputs if tensor.size and tensor.bounds}
        named = zip(self._model.graph.output, outputs, strict=True)
        return [data for value, data in named if data.size or value.name in kept]

    @property
    def output_names(self) -> list[str]:
        """Of the module that `to_relax` gave."""
        return [tensor.name for tensor in self._outputs if tensor.size]

    def effects(self) -> Effects:
        """The arguments of a call that the module from `to_relax` lacks."""
        inputs = [*_inputs(self._model)]
        values = self._fixed
        arrays = [name for name in inputs if name not in values]
        return Effects(
            literals={
                n: Literal(name, values[name].squeeze().tolist(), self._pasts.get(name, ""))
                for n, name in enumerate(inputs)
                if name in values
            },
            empty_inputs={n: self._empty[x] for n, x in enumerate(arrays) if x in self._empty},
            empty_outputs={n: t for n, t in enumerate(self._outputs, len(arrays)) if not t.size},
        )

    def _dtypes(self) -> dict[str, str]:
        """Of the inputs that have types."""
        from .node import dtype_of

        given = (value for value in self._model.graph.input if value.name in self._settled)
        kinds = {value.name: value.type.tensor_type.elem_type for value in given}
        return {name: dtype_of(kind) for name, kind in kinds.items() if kind}

    def _open_sizes(self) -> OpenSizes:
        samples = {name: data.shape for name, data in self._samples.items()}
        return OpenSizes(_inputs(self._model), self._shapes, samples, self.sizing)

    def _take_cached_branches(self) -> None:
        """In a merged decoder, the branch that reads a past serves the first step too."""
        from .structure import branches_that_read

        with suppress(SearchPolicyError):  # `to_relax` tells of it.
            shapes = self._open_sizes().shapes() if self.sizing else {}
            pasts = {
                name
                for name, shape in shapes.items()
                if 0 not in shape and any(limits(size)[0] == 0 for size in shape)
            }
            chosen = {
                name: np.full(shape_at(shapes[name], {}), is_then)
                for name, is_then in branches_that_read(self._model.graph, pasts).items()
                if name in shapes
            }
            self._samples = {**self._samples, **chosen}
            self._pasts = dict.fromkeys(chosen, min(pasts, default=""))

    def _attempt(self, sizes: OpenSizes, nodes: int | None = None) -> Converted:
        from .graph import to_relax

        self._settled = sizes.shapes()
        others = {name: s for name, s in self._settled.items() if name not in self._fixed}
        with varying(sizes.sizing):
            return to_relax(self._model, others, self._fixed, self._label, nodes)

    def _tie_mask_early(self, sizes: OpenSizes) -> None:
        """A decoder's first present is enough for that, which saves converting it all twice."""
        graph, self._settled = self._model.graph, sizes.shapes()
        names = {value.name for value in graph.output}
        ends = (n for n, node in enumerate(graph.node, 1) if names.intersection(node.output))
        with suppress(DefinitionError, KeyError):  # The whole attempt tells of it.
            if sizes.mask_length(self._dtypes()) and (end := next(ends, 0)) < len(graph.node):
                sizes.tie_mask(self._dtypes(), self._attempt(sizes, end)[1])

    def _converted(self, sizes: OpenSizes) -> Converted:
        """Convert the model, and again after each size or input that this settles."""
        from .refusals import NeedsValues, Refused

        self._tie_mask_early(sizes)
        while True:
            try:
                found = self._attempt(sizes)
                if sizes.tie_mask(self._dtypes(), found[1]):
                    continue
                if sizes.is_settled:
                    return found
                sizes.end_trials()
            except Refused as error:
                if isinstance(error, NeedsValues) and error.inputs.issubset(self._samples):
                    self._fix({name: self._samples[name] for name in error.inputs})
                    continue
                if sizes.solve(error.differences):
                    continue
                if sizes.is_settled:
                    raise
                sizes.end_trials()
                try:
                    sizes.shapes()
                except DefinitionError as left_open:  # The refusal may hide what ties that size.
                    raise DefinitionError(f"{error} {left_open}") from error

    def to_relax(self) -> tvm.IRModule:
        from .graph import require_known_operators
        from .structure import require_sound

        model, label, inputs = self._model, self._label, _inputs(self._model)
        require_sound(model, inputs, label)
        self._take_cached_branches()
        try:
            if (tensor := next(unread_tensors(model), None)) is not None:
                raise UsageError(
                    f"{label} keeps {tensor.name!r:.80} in a file that was not read. "
                    "Put its weights inside it: onnx.save(onnx.load(old), new)."
                )
            (sizes := self._open_sizes()).shapes()
        except SearchPolicyError:
            require_known_operators(model, inputs, label)  # Mending the other would be in vain.
            raise
        self._fix({name: self._samples[name] for name in _conditions(model) & {*self._samples}})
        module, results = self._converted(sizes)
        self.sizing, self._shapes = sizes.sizing, {n: (*s,) for n, s in self._settled.items()}
        self._empty = {
            name: tensor_of(name, self._settled[name], dtype)
            for name, dtype in self._dtypes().items()
            if 0 in self._settled[name]
        }
        self._outputs = []
        for value, result in zip(model.graph.output, results, strict=True):
            self._outputs.append(tensor_of(value.name, result.shape, result.dtype))
            if (shape := [*result.shape]) == _declared(value):
                self._sure_shapes[value.name] = shape
        return module

    def _growing_groups(self) -> dict[str, tuple[str, int]]:
        """By the row lengths of a GroupQueryAttention whose cache varies: a past and its present.

        The import refuses short rows there, so the check must not draw any.
        """
        dims = (dims_of(tensor)[2:3] for tensor in self._outputs)
        named = zip(self._outputs, dims, strict=True)
        grown = {t.name: n for n, (t, length) in enumerate(named) if any_varies(*length)}
        return {
            node.input[5]: (node.input[3], grown[node.output[1]])
            for node in self._model.graph.node
            if node.op_type == "GroupQueryAttention" and grown.keys() & node.output[1:2]
            if node.input[3] in self._settled
        }

    @property
    def run(self) -> Callable[[Arrays], Arrays]:
        """Runs it in ONNX Runtime, whose copy of the weights lasts while this function is held."""
        declared, grouped = self._model.graph.output, self._growing_groups()

        @cache
        def session() -> InferenceSession:
            count = len(declared)
            try:
                for name in grouped:
                    declared.add(name=name)
                return self._session()
            finally:
                del declared[count:]

        def run(inputs: Arrays) -> Arrays:
            outputs = session().run(None, feeds := self._feeds(inputs))
            outputs, lasts = outputs[: len(declared)], outputs[len(declared) :]
            for (past, present), last in zip(grouped.values(), lasts, strict=True):
                if feeds[past].size and (last != outputs[present].shape[2] - 1).any():
                    raise ValueError("after a first prompt, every row must have the whole length")
            for value, data in zip(self._model.graph.output, outputs, strict=True):
                if (shape := self._sure_shapes.get(value.name)) not in (None, [*data.shape]):
                    raise ValueError(f"it gives {value.name!r} the shape {data.shape}, not {shape}")
            return self._filled(outputs)

        return run

    def _session(self) -> InferenceSession:
        return session_of(self._model)

    def run_reference(self, inputs: Arrays) -> Arrays:
        """Run it in ONNX's own evaluator, which is slow, but follows the specification."""
        from .reference import evaluator

        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            outputs = evaluator(with_weights(self._model)).run(None, self._feeds(inputs))
        return self._filled([*map(np.asarray, outputs)])

    def with_intermediates(self) -> tuple[OnnxSource, list[str]]:
        from .structure import nodes_on_data

        model, names = copy.deepcopy(self._model), []
        del model.graph.output[:]
        for node in nodes_on_data(model.graph, _inputs(model)):
            if "Sequence" not in node.op_type and "Optional" not in node.op_type:
                model.graph.output.add(name=node.output[0])
                names.append(f"{node.op_type} (at {node.name or node.output[0]!r:.80})")
        return OnnxSource(model, self._shapes, self._label, self._fixed, self.sizing), names
