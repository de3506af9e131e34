"""The features of GPU kernels, and an estimate of run time from them.

The costs are an A100's nominal rates. They were checked against published timings, not fitted.
"""

from __future__ import annotations

import numpy as np

from .features import FeatureSet, Named

KERNEL_FEATURES = {
    "points": "evaluations of the expressions of the kernel's stages",
    "fits": "1 if the device can launch it",
    "lean": "1 if it also keeps to the limits on registers, virtual threads and code",
    "blocks": "blocks in the grid",
    "threads": "threads in a block",
    "vthreads": "virtual threads in a thread",
    "shared_bytes": "shared memory of a block",
    "registers": "registers of a thread, roughly",
    "resident_warps": "warps that a busy multiprocessor holds at once",
    "occupancy": "those warps, as a share of the most that it could hold",
    "waves": "sets of blocks that run one after the other",
    "blocks_a_multiprocessor": "blocks that the busiest multiprocessor runs",
    "multiprocessors": "multiprocessors of the device",
    "instructions": "arithmetic, index and loop instructions of all warps",
    "mma": "tensor-core multiplications of 16×16×16",
    "shared_requests": "accesses of all warps to shared memory",
    "shared_wavefronts": "cycles that those take, with bank conflicts",
    "global_requests": "accesses of all warps to global memory",
    "global_sectors": "32-byte sectors that those touch: 4 a request for coalesced floats",
    "l2_bytes": "bytes that blocks fetch from L2 or write to it",
    "dram_bytes": "bytes of the tensors that the kernel touches",
    "barriers": "barriers that one block passes",
    "serial_loads": "waits of one thread for global memory",
    "serial_updates": "updates of one thread that wait for the one before",
    "code_size": "copies of the expressions that unrolling makes",
}
LAUNCH_CYCLES = 4000.0


def _cycles(f: Named) -> np.ndarray:
    share = f["blocks_a_multiprocessor"] / f["blocks"]
    requests = f["shared_requests"] + f["global_requests"]
    units = [
        (f["instructions"] + requests) / 2,
        f["mma"] * 4,
        f["shared_wavefronts"] + f["global_sectors"] / 4,
    ]
    core = share * (np.maximum.reduce(units) + 0.25 * (sum(units) - np.maximum.reduce(units)))
    # Four schedulers each need a few warps to switch among.
    core *= (1 + 1 / f["resident_warps"]) * np.maximum(3 / f["resident_warps"], 1)
    core *= np.sqrt(np.maximum(f["registers"] / 255, 1))  # The rest are spilled.
    core *= 1 + 0.1 * np.log2(np.maximum(f["code_size"] / 2048, 1))
    memory = np.maximum(share * f["l2_bytes"] / 40, f["dram_bytes"] / (10 * f["multiprocessors"]))
    memory = np.maximum(memory - core, 0) + 0.15 * np.minimum(memory, core)
    waiting = f["waves"] * (400 * f["serial_loads"] + 40 * f["barriers"] + 4 * f["serial_updates"])
    # Blocks that share a multiprocessor work through each other's waits.
    together = f["blocks_a_multiprocessor"] / f["waves"]
    latency = np.maximum(waiting - (core + memory) * (1 - 1 / together), 0.1 * waiting)
    return np.array([core, memory, latency, np.full_like(core, LAUNCH_CYCLES)])


_COUNTS = (
    "instructions", "mma", "shared_requests", "shared_wavefronts", "global_requests",
    "global_sectors", "l2_bytes", "dram_bytes",
)  # fmt: skip
GPU_FEATURES = FeatureSet(
    prefix="gpu.",
    names=tuple(KERNEL_FEATURES),
    counts=_COUNTS,
    parts=("core", "memory", "latency", "launching"),
    cycles=_cycles,
    cycles_a_second=1.4e9,
    traits=lambda f: [f["threads"], f["vthreads"], np.log2(f["blocks"]) // 1, f["mma"] > 0],
    workers="multiprocessors",
    hard_limits=("fits",),
    soft_limits=("lean",),
)
