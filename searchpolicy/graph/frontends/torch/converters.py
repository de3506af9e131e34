"""Every converter, by the name of its operator."""

from . import (
    attention,
    elementwise,
    indexing,
    narrow,
    products,
    reductions,
    resizing,
    sorting,
    views,
    windows,
)

_MODULES = (
    attention,
    elementwise,
    indexing,
    narrow,
    products,
    reductions,
    resizing,
    sorting,
    views,
    windows,
)
CONVERTERS = {name: each for module in _MODULES for name, each in module.converts.items()}
# They run code of TVM's that has no form for sizes that vary, or work their indices out at import.
NEED_FIXED_SHAPES = frozenset(
    [*sorting.converts, "scatter", "scatter_add", "scatter_reduce", "cumprod"]
    + ["as_strided", "as_strided_copy", "as_strided_scatter"]
)
