"""Round a model's matrices to a format of fewer bits, in a copy of its source.

The copy is what is imported, and what the library is checked against. `passes.narrowing` then
finds that its weights fit the format.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from searchpolicy.graph.graph import Graph
from searchpolicy.graph.passes.flattening import flatten
from searchpolicy.graph.passes.folding import fold_constants
from searchpolicy.graph.passes.narrowing import matrices_of
from searchpolicy.graph.weight_formats import FORMATS, GROUP, encoded
from searchpolicy.support.errors import UsageError, suggestion

if TYPE_CHECKING:
    from onnx import ModelProto

    from .torch.captured import Captured

_Fingerprint = tuple[tuple[int, ...], bytes]


def require_format(name: object) -> None:
    if name not in (None, *FORMATS):
        raise UsageError(f"weights cannot be {name!r:.80}. {suggestion(str(name), FORMATS)}")


def _fingerprint(matrix: np.ndarray) -> _Fingerprint:
    return matrix.shape, matrix[0].tobytes() + matrix[:, -1].tobytes()


def _rounded(weights: Mapping[str, np.ndarray], graph: Graph, name: str) -> dict[str, np.ndarray]:
    """New values for those of the source's `weights` that are matrices of the graph's products."""
    network = fold_constants(flatten(graph.probe or graph))
    summed, tables = set[_Fingerprint](), set[_Fingerprint]()
    for op in network.ops:
        for read, along in matrices_of(op, network.constants).items():
            data = network.constants[read.tensor]
            (summed if op.reducer else tables).add(_fingerprint(data if along else data.T))
    found = {}
    for key, data in weights.items():
        if data.ndim != 2 or data.dtype != np.float32 or not data.size:
            continue
        rows = next((each for each in (data, data.T) if _fingerprint(each) in summed), None)
        if rows is None or not np.isfinite(rows).all():
            continue
        # A table of tokens that also makes the logits would lose too much in 4 bits.
        own = "int8" if name == "int4" and _fingerprint(rows) in tables else name
        values = encoded(rows, "bfloat16" if rows.shape[1] % GROUP else own).values()
        found[key] = values if rows is data else np.ascontiguousarray(values.T)
    if not found:
        raise UsageError(
            f"No weights can be rounded to {name}: the model has no matrix product with float32 "
            "weights. A torch module in 16 bits needs module.float() first."
        )
    return found


def rounded_program(program: Captured, graph: Graph, name: str) -> Captured:
    from .torch.arrays import as_array, as_tensor

    matrices = {key: as_array(t) for key, t in program.held.items() if t.dim() == 2}
    new = {key: as_tensor(data) for key, data in _rounded(matrices, graph, name).items()}
    return replace(program, held={**program.held, **new})


def rounded_onnx(model: ModelProto, graph: Graph, name: str) -> tuple[ModelProto, list[np.ndarray]]:
    """The new model, and the bytes of its new weights, which the caller must keep."""
    from .onnx.weights import array_of, with_arrays

    matrices = {t.name: array_of(t) for t in model.graph.initializer if len(t.dims) == 2}
    return with_arrays(model, _rounded(matrices, graph, name))
