"""What the search knows about the device."""

from __future__ import annotations

from typing import Any

from cost_models.machine import Machine
from measure import host

from ..errors import MissingArgumentError
from ..target import Target, architecture, features

FIELDS = (
    "num_cores", "vector_unit_bytes", "cache_line_bytes", "max_shared_memory_per_block",
    "max_local_memory_per_block", "max_threads_per_block", "max_vthread_extent", "warp_size",
)  # fmt: skip
_TYPICAL_GPU = (-1, 16, 64, 49152, 2**31 - 1, 1024, 8, 32)


class HardwareParams:
    """With a `target`, whatever is left out is detected. Without one, all eight are needed."""

    num_cores: int
    vector_unit_bytes: int
    cache_line_bytes: int
    max_shared_memory_per_block: int
    max_local_memory_per_block: int
    max_threads_per_block: int
    max_vthread_extent: int
    warp_size: int

    def __init__(
        self,
        num_cores: int | None = None,
        vector_unit_bytes: int | None = None,
        cache_line_bytes: int | None = None,
        max_shared_memory_per_block: int | None = None,
        max_local_memory_per_block: int | None = None,
        max_threads_per_block: int | None = None,
        max_vthread_extent: int | None = None,
        warp_size: int | None = None,
        target: Any = None,
        target_host: Any = None,
    ) -> None:
        given = (
            num_cores, vector_unit_bytes, cache_line_bytes, max_shared_memory_per_block,
            max_local_memory_per_block, max_threads_per_block, max_vthread_extent, warp_size,
        )  # fmt: skip
        if target is None and None in given:
            raise MissingArgumentError("HardwareParams needs a target, or all of its eight values.")
        defaults = given if target is None else _defaults(Target(target, target_host))
        for name, value, default in zip(FIELDS, given, defaults, strict=True):
            setattr(self, name, int((default if value is None else value) or 0))

    def values(self) -> list[int]:
        return [getattr(self, name) for name in FIELDS]

    def __repr__(self) -> str:
        return f"HardwareParams({', '.join(f'{n}={getattr(self, n)}' for n in FIELDS)})"


def _vector_bytes(target: Target) -> int:
    found = features(target)
    return 64 if "avx512f" in found else 32 if "avx" in found else 16


def _defaults(target: Target) -> tuple[int, ...]:
    if target.kind.name != "llvm":
        return _TYPICAL_GPU
    cores = int(target.config.get("num-cores", 0)) or host.default_threads()
    return (cores, _vector_bytes(target), 64, 0, 0, 0, 0, 0)


def describe_machine(target: Target, hardware: HardwareParams) -> Machine:
    many_registers = "avx512f" in features(target) or not architecture(target).startswith("x86")
    l1, l2, l3 = host.cache_sizes()
    return Machine(
        cores=max(hardware.num_cores, 1),
        vector_bytes=min(hardware.vector_unit_bytes or 64, _vector_bytes(target)),
        vector_registers=32 if many_registers else 16,
        cache_line_bytes=hardware.cache_line_bytes or 64,
        l1_bytes=l1,
        l2_bytes=l2,
        l3_bytes=l3,
    )
