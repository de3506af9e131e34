"""Origin: what a model was imported from, as digests by which the user cache finds its builds."""

from __future__ import annotations

import dataclasses
import hashlib
import sys
from collections.abc import Callable, Mapping
from importlib import metadata

import numpy as np

from searchpolicy.graph.frontends.importing import OpenedOnnx
from searchpolicy.graph.frontends.source import SourceModel
from searchpolicy.graph.graph import Graph, described
from searchpolicy.ir.definition.dims import Dim
from searchpolicy.ir.definition.expr import Tensor
from searchpolicy.ir.definition.text import sized_hash
from searchpolicy.records.user_cache.keys import key_of, made_with
from searchpolicy.tasks.compute_dag import ComputeDAG


class _Describer:
    """Turns a graph into plain data, in which each tensor has a number and each array a digest."""

    def __init__(self) -> None:
        self._numbers: dict[Tensor, int] = {}

    def plain(self, value: object) -> object:
        if isinstance(value, Tensor):
            number = self._numbers.setdefault(value, len(self._numbers))
            return number, type(value).__name__, value.name, described(value)
        if isinstance(value, np.ndarray):
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return str(value.dtype), value.shape, hashlib.sha256(data.data).hexdigest()
        if isinstance(value, ComputeDAG):
            return sized_hash(value.written), str(value), self.plain(value.sizing)
        if isinstance(value, Mapping):
            return self.plain([*value.items()])
        if isinstance(value, list | tuple):
            return [*map(self.plain, value)]
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, Dim):
            return [self.plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
        return repr(value)


def digest_of(*values: object) -> str:
    return key_of(_Describer().plain(values))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # Another distribution may give that module.
        return ""


def onnx_digest(opened: OpenedOnnx) -> str:
    """That of a model's bytes and weights, wherever they lay, and of the code that runs them."""
    text = opened.model.SerializeToString(deterministic=True)
    for name in opened.weights:  # Those are random.
        text = text.replace(name.encode(), b"")
    versions = [*map(_version, ("onnx", "onnxruntime"))]
    return digest_of(np.frombuffer(text, np.uint8), [*opened.weights.values()], versions)


def graph_digest(operators: Graph, source: SourceModel | None) -> str:
    """That of any other model. The source's own text counts, as a check was made against it."""
    version = getattr(sys.modules.get("torch"), "__version__", "") if source else ""
    return digest_of(operators, getattr(source, "text", None), version)


@dataclasses.dataclass(frozen=True)
class Origin:
    """`content` gives a digest of the model as it is now. `settings` are those of its import."""

    content: Callable[[], str]
    settings: object
    samples: Mapping[str, np.ndarray]

    def key(self) -> str:
        """It leaves out the samples' data, so that builds with other data replace each other."""
        shapes = {name: (data.dtype, data.shape) for name, data in self.samples.items()}
        source = made_with("searchpolicy", "measure", "cost_models")
        return digest_of(source, self.content(), self.settings, shapes)

    def data_digest(self) -> str:
        return digest_of(self.samples)
