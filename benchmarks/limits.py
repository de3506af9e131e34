"""Matmul against the machine's FMA limit and OpenBLAS, and kernels over seeds and in use."""

import instruction_sets  # isort: skip

import argparse
import os
import tempfile
import time

import numpy as np
import threadpoolctl
from cases import LISTED, Case
from side_by_side import arrays_for, bound, burst, in_turns, retimed, tune

import searchpolicy as sp
from searchpolicy.trials.roofline import Roofline

SECONDS = 20
SEEDED = [Case("conv2d_bias_relu", (1, 224, 224, 3, 64, 7, 2, 3)), Case("attention", (12, 128, 64))]


def tuned(case: Case, seed: int, seconds: float = SECONDS) -> sp.Kernel:
    target = instruction_sets.TARGET
    with tempfile.TemporaryDirectory() as folder:
        log = os.path.join(folder, "log.jsonl")
        tune(case, log, "--time", seconds, "--seed", seed, "--target", target)
        return sp.load(case.tensors(), log, target, constants=case.constants)


def fma() -> None:
    """The limit is that of a loop of bare FMAs, timed in turns with the kernel and for as long."""
    for size in (1024, 2048):
        kernel, runner = tuned(Case("matmul", (size,) * 3), 1), sp.LocalRunner()
        (built,) = sp.LocalBuilder().build([sp.MeasureInput(kernel.task, kernel.state)])
        shares = Roofline(kernel.task, runner).arithmetic_shares(built.filename, seconds=5)
        low, middle, high = np.percentile(shares, [25, 50, 75])
        print(f"matmul {size}³: {middle:.0%} of the FMA limit (quartiles {low:.0%} to {high:.0%})")


def blas() -> None:
    case = Case("matmul", (1024,) * 3)
    kernel, (a, b, c) = tuned(case, 1), arrays_for(case)
    (library,) = (i for i in threadpoolctl.threadpool_info() if "numpy" in i["filepath"])
    with threadpoolctl.threadpool_limits(kernel.task.threads, "blas"):
        calls = {"ours": bound(kernel, case, (a, b, c)), "blas": lambda: np.matmul(a, b, out=c)}
        times = in_turns(calls, 25)
    ratio = np.median(times["blas"] / times["ours"])
    print(f"matmul 1024³: {ratio:.2f} times OpenBLAS's {library['architecture']} kernel")


def seeds() -> None:
    for case in SEEDED:
        kernels = [tuned(case, seed) for seed in range(1, 6)]
        times = retimed(kernels[0].task, [kernel.state for kernel in kernels]).values()
        print(f"{case}: the worst of 5 seeds takes {max(times) / min(times):.2f} times the best")


def in_use() -> None:
    """The tuner's way of timing takes turns with plain calls, so that both meet the same drift."""
    for case in (LISTED[n] for n in (0, 1, 8, 12, 16)):
        kernel, runner = tuned(case, 1, seconds=8), sp.LocalRunner()
        (built,) = sp.LocalBuilder().build([sp.MeasureInput(kernel.task, kernel.state)])
        call = bound(kernel, case, arrays_for(case, np.empty))
        ratios = []
        for _ in range(25):
            used = burst(call)
            time.sleep(0.05)  # Until this process's threads stop spinning.
            ratios.append(used / runner.retime(kernel.task, [built.filename], 0.04)[0][0])
            time.sleep(0.05)
        print(f"{case}: a call takes {np.median(ratios):.2f} times what the tuner measures")


def main() -> None:
    measures = {measure.__name__: measure for measure in (fma, blas, seeds, in_use)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(measures)}")
    parser.add_argument(instruction_sets.FLAG, action="store_true", help="hold all sides to AVX2")
    for name in parser.parse_args().names or measures:
        if name not in measures:
            parser.error(f"there is no measure {name!r}")
        measures[name]()


if __name__ == "__main__":
    main()
