"""What the features of a single stage miss, in a convolution that has Winograd's form."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np

from cost_models.machine import Machine
from searchpolicy.codegen.features.batch import Nest
from searchpolicy.ir.rewrites.winograd import PART

_ALIGNED_STORE = 0.1  # Beside a store into an argument.
_L3_SHARE = 0.25
_AMONG_CORES, _MEMORY_OVER_L3 = 3, 4  # Beside the cost of a byte that passes through L3.


def winograd_features(
    nest: Nest, found: Mapping[str, np.ndarray], machine: Machine
) -> dict[str, np.ndarray]:
    """Stores are aligned, and a block is dear if it outgrows a cache or if threads share it."""
    op = nest.outline.stage.compute
    if PART not in op.attrs or nest.parent is None:
        return {}
    size = 4 * prod(nest.region[: len(op.axes)])
    capacities = machine.l2_bytes, machine.l3_bytes * _L3_SHARE / np.ceil(found["threads"])
    past_l2, past_l3 = (np.clip(size / capacity - 0.5, 0, 1) for capacity in capacities)
    is_private = (found["launches"] == 0) & (found["tasks"] > 1)
    crossings = _AMONG_CORES * (machine.cores > 1) * ~is_private
    handed = size * found["placements"] * (crossings + past_l2 + _MEMORY_OVER_L3 * past_l3)
    return {
        "vector_stores": found["vector_stores"] * _ALIGNED_STORE,
        "handed_bytes": np.maximum(found["handed_bytes"], handed),
    }
