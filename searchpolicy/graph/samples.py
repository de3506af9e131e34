"""Data for a program's inputs: the user's own, or random."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence

import numpy as np

from measure.arrays import numpy_type
from searchpolicy.ir.definition.dims import Dim, dims_of, varies
from searchpolicy.ir.definition.expr import Tensor, is_float
from searchpolicy.ir.definition.sizing import Point, Sizing
from searchpolicy.support.errors import UsageError, suggestion
from searchpolicy.support.files import path_text
from searchpolicy.tasks.task_inputs import to_numpy

from .points import solved

LARGEST_SAMPLES = 4 << 30


def read_arrays(inputs: object) -> dict[str, np.ndarray]:
    """The arrays by name, from a dict of them or from the path of an .npz file."""
    if inputs is None or isinstance(inputs, Mapping):
        return {name: to_numpy(array) for name, array in (inputs or {}).items()}
    path = path_text(inputs)
    try:
        with open(path, "rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            parts = zipfile.ZipFile(raw).infolist()
            is_small = sum(part.file_size for part in parts) <= LARGEST_SAMPLES
            if is_small and all(part.filename.endswith(".npy") for part in parts):
                return dict(file)
            why = "it is not an .npz file of arrays" if is_small else "they take over 4 GiB"
    except (OSError, ValueError, EOFError, TypeError, MemoryError, zipfile.BadZipFile) as error:
        why = getattr(error, "strerror", None) or "it is not an .npz file of arrays"
    raise UsageError(f"Cannot read the inputs {path}: {why}.")


def given_inputs(
    inputs: object, tensors: Sequence[Tensor], sizing: Sizing | None = None
) -> dict[Tensor, np.ndarray]:
    """The user's data for some of `tensors`, checked and converted to their types."""
    by_name, given = {tensor.name: tensor for tensor in tensors}, {}
    for name, array in read_arrays(inputs).items():
        if name not in by_name:
            raise UsageError(f"The program has no input {name!r}. {suggestion(str(name), by_name)}")
        tensor = by_name[name]
        dtype = numpy_type(tensor.dtype)
        fits = array.ndim == len(tensor.shape) and all(
            isinstance(dim, Dim) or dim == n
            for dim, n in zip(dims_of(tensor), array.shape, strict=True)
        )
        if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise UsageError(
                f"The input {name} is {tensor.dtype}{list(dims_of(tensor))}, but its data is "
                f"{array.dtype}{list(array.shape)}."
            )
        given[tensor] = array.astype(dtype, order="C")
    sample_point(given, sizing)
    return given


def sample_point(samples: Mapping[Tensor, np.ndarray], sizing: Sizing | None) -> Point | None:
    """The sizes that the samples have, or None if none of them has a size that varies."""
    varying = {tensor: data.shape for tensor, data in samples.items() if varies(tensor)}
    if not (sizing and varying):
        return None
    pairs = (pair for t, shape in varying.items() for pair in zip(dims_of(t), shape, strict=True))
    if point := solved(sizing, [*dict.fromkeys(pairs)]):
        return point
    distinct = {(dims_of(tensor), shape): tensor.name for tensor, shape in varying.items()}
    shapes = (f"{name} is {[*shape]} for {[*dims]}" for (dims, shape), name in distinct.items())
    rules = [sizing[name].requirement for name in sizing.sizes]
    rules += [f"{' + '.join(sorted(names))} at most {cap}" for names, cap in sizing.caps]
    raise UsageError(
        f"The sample inputs fit no sizes: {', '.join(shapes):.400}, where {', '.join(rules)}."
    )


def random_inputs(tensors: Sequence[Tensor]) -> dict[Tensor, np.ndarray]:
    """Draw reals from -1 to 1, and integers of 0 or 1, which suit an index and a mask."""
    rng = np.random.default_rng(0)
    return {
        t: np.asarray(
            rng.uniform(-1, 1, t.shape) if is_float(t.dtype) else rng.random(t.shape) < 0.8
        ).astype(numpy_type(t.dtype))
        for t in tensors
    }
