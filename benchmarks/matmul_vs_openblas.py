"""Tune float32 matmuls from an empty log, then time each in turns with NumPy's OpenBLAS."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

# Some machines pin OpenBLAS to an old kernel, which would flatter us.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

import numpy as np  # noqa: E402
import threadpoolctl  # noqa: E402

import searchpolicy as sp  # noqa: E402

TURNS = 40
IDLE_SECONDS = 0.15  # Each library's threads spin for a while after a call.


def turn(call) -> float:
    """The median of a burst of calls, after a warm-up."""
    time.sleep(IDLE_SECONDS)
    times, end = [], time.perf_counter() + 0.1
    while time.perf_counter() < end or len(times) < 6:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 3 :])


def compare(size: int, seconds: float, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = os.path.join(folder, "log.jsonl")
        flags = ["--shape", f"{size},{size},{size}", "--time", str(seconds), "--seed", str(seed)]
        command = [sys.executable, "-m", "searchpolicy", "tune", "matmul", *flags, "--log", log]
        done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        report = json.loads(done.stdout)
        kernel = sp.load(sp.workloads.matmul(size, size, size), log)
    rng = np.random.default_rng(seed)
    a, b, ours, theirs = (rng.random((size, size), np.float32) for _ in range(4))
    with threadpoolctl.threadpool_limits(report["threads"], "blas"):
        calls = (lambda: kernel(a, b, ours), lambda: np.matmul(a, b, out=theirs))
        turns = [[turn(call) for call in calls] for _ in range(TURNS)]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    low, ratio, high = statistics.quantiles((blas / tuned for tuned, blas in turns), n=4)
    tuned, blas = (
        2 * size**3 / statistics.median(times) / 1e9 for times in zip(*turns, strict=True)
    )
    print(
        f"{size}³, seed {seed}, {report['trials']} trials in {report['elapsed_s']:.1f} s: "
        f"{tuned:.0f} against {blas:.0f} GFLOP/s, ratio {ratio:.2f} "
        f"(quartiles {low:.2f} to {high:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 512])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--time", type=float, default=30)
    args = parser.parse_args()
    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").info():
        print(
            f"{library['internal_api']} {library['version']}, kernel {library.get('architecture')}"
        )
    for size in args.sizes:
        for seed in args.seeds:
            compare(size, args.time, seed)


if __name__ == "__main__":
    main()
