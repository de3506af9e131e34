"""The facts about a CPU that features and estimates depend on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """A CPU's cores, vector registers and caches."""

    cores: int
    vector_bytes: int
    vector_registers: int
    cache_line_bytes: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    dot_instruction: str = ""  # For sums of 8-bit products.
    bfloat16_dot: str = ""  # For sums of bfloat16 products.
    bfloat16_dot_cost: float = 1  # In multiply-adds.
    is_cold: bool = False  # Whether each run finds its weights in memory, not in a cache.
    is_in_model: bool = False  # Whether other kernels' threads make its inputs and use its results.

    def lanes(self, element_bytes: int) -> int:
        return max(self.vector_bytes // element_bytes, 1)
