"""On a GPU: tune matmuls from an empty log, then time each in turns with cuBLAS, through torch."""

import argparse
import statistics
import sys

import torch
from tvm import te

import searchpolicy as sp

TURNS, CALLS = 20, 10


def matmul(size: int, dtype: str) -> list:
    """Sums are in float32 whatever the operands are, as cuBLAS's are."""
    a, b = (te.placeholder((size, size), dtype, name) for name in "AB")
    k = te.reduce_axis((0, size), "k")
    c = te.compute(
        a.shape, lambda i, j: te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k), "C"
    )
    return [
        a,
        b,
        c if dtype == "float32" else te.compute(a.shape, lambda i, j: c[i, j].astype(dtype), "D"),
    ]


def turn(call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3 / CALLS


def compare(size: int, dtype: str, seconds: float) -> None:
    kernel = sp.tune(matmul(size, dtype), "cuda", seconds, seed=1, verbose=0)
    a, b, ours, theirs = (
        torch.rand(size, size, dtype=getattr(torch, dtype), device="cuda") for _ in range(4)
    )
    calls = (lambda: kernel(a, b, ours), lambda: torch.matmul(a, b, out=theirs))
    turns = [[turn(call) for call in calls] for _ in range(TURNS)]
    torch.testing.assert_close(ours, theirs, rtol=1e-2 if dtype == "float16" else 1e-4, atol=0)
    tuned, blas = (
        2 * size**3 / statistics.median(times) / 1e12 for times in zip(*turns, strict=True)
    )
    print(
        f"{dtype} {size}³: {tuned:.1f} against {blas:.1f} TFLOP/s, ratio {tuned / blas:.2f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=120, help="seconds of tuning for each case")
    budget = parser.parse_args().time
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and a build of torch for it.")
    torch.backends.cuda.matmul.allow_tf32 = False  # Or float32 would not be float32.
    print(torch.cuda.get_device_name())
    for element in ("float32", "float16"):
        for side in (1024, 4096):
            compare(side, element, budget)
