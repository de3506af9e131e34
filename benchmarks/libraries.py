"""Tune each case from an empty log, and time it in turns with NumPy, PyTorch and ONNX Runtime."""

import instruction_sets  # isort: skip

import argparse
import ctypes
import os
import statistics
import tempfile
from dataclasses import dataclass

import numpy as np
import onnxruntime
import peers
import threadpoolctl
import torch
from cases import CONVOLUTIONS, DEPTHWISE, LISTED, PRODUCTS, Case, drawn
from side_by_side import arrays_for, bound, burst, in_turns, tune

import searchpolicy as sp
from measure import host

TURNS = 15
_CONTENDER_RATIO, _LEAST_RATIO = 1.4, 0.97
_MMAP_THRESHOLD, _TRIM_THRESHOLD = -3, -1
_HAS_WIDER_UNITS = not {"avx512f", "avx_vnni"}.isdisjoint(host.cpu_flags())
_USES_ONNX_RUNTIME = not (instruction_sets.IS_HELD and _HAS_WIDER_UNITS)


@dataclass(frozen=True)
class Result:
    case: Case
    ratio: float


def use_same_threads() -> int:
    threads = host.default_threads()
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads, "blas")
    # Otherwise a library that allocates its result pays for fresh pages in every call.
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
    return threads


def describe_peers() -> None:
    """What shows that each runs its fast path."""
    for library in threadpoolctl.ThreadpoolController().select(user_api="blas").info():
        print(f"{library['internal_api']} {library['version']}: {library.get('architecture')}")
    units = torch.backends.cpu.get_cpu_capability()
    has = {"MKL": torch.backends.mkl.is_available(), "oneDNN": torch.backends.mkldnn.is_available()}
    print(f"PyTorch {torch.__version__}: {units}, {has}")
    left_out = "" if _USES_ONNX_RUNTIME else " is left out, as it cannot be held to AVX2"
    print(f"ONNX Runtime {onnxruntime.__version__}{left_out}\n")


def compare(case: Case, args: argparse.Namespace, threads: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        log = os.path.join(args.keep or folder, f"{case}.jsonl")
        target = instruction_sets.TARGET
        report = tune(case, log, "--time", args.time, "--seed", args.seed, "--target", target)
        kernel = sp.load(case.tensors(), log, target, constants=case.constants)
    *inputs, output = arrays = arrays_for(case)
    ours = bound(kernel, case, arrays)
    ours()
    expected = output.astype(np.float64)
    forms = {
        **peers.numpy_forms(case, inputs, output),
        **peers.torch_forms(case, inputs, output, not args.no_compile),
        **(peers.onnx_forms(case, inputs, output, threads) if _USES_ONNX_RUNTIME else {}),
    }
    for name, form in forms.items():
        output[...] = 0
        error = np.abs(np.asarray(form()) - expected).max() / np.abs(expected).max()
        assert error < 2e-3, f"{name} differs from the tuned kernel by {error:.2g} on {case}"
    first = {name: times.min() for name, times in in_turns(forms, 2).items()}
    rivals = {n: f for n, f in forms.items() if first[n] < _CONTENDER_RATIO * min(first.values())}
    times = in_turns({"ours": ours, **rivals}, TURNS)
    ratio, peer = min((np.median(times[name] / times["ours"]), name) for name in rivals)
    # The tuner times arrays that lie where NumPy puts them.
    as_users_do = bound(kernel, case, arrays_for(case, np.empty))
    drift = statistics.median(burst(as_users_do) for _ in range(5)) / report["best_s"]
    seconds, peak = np.median(times["ours"]), report["peak_gflops"]
    is_busy = case.group in (PRODUCTS, CONVOLUTIONS, DEPTHWISE)
    share = f"{report['gflops'] / peak:.0%}" if peak and is_busy else ""
    cells = [
        case,
        f"{seconds * 1e3:.4g}",
        peer,
        f"{np.median(times[peer]) * 1e3:.4g}",
        f"{ratio:.2f}",
    ]
    cells += [share, f"{drift:.2f}", f"{report['trials']} in {report['elapsed_s']:.0f} s"]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return Result(case, ratio)


def summarise(results: list[Result]) -> None:
    for group in dict.fromkeys(result.case.group for result in results):
        ratios = [result.ratio for result in results if result.case.group == group]
        mean = statistics.geometric_mean(ratios)
        print(f"{group}: geometric mean {mean:.2f} of {len(ratios)}, lowest {min(ratios):.2f}")
    losers = [f"{r.case} ({r.ratio:.2f})" for r in results if r.ratio < _LEAST_RATIO]
    print(f"Under {_LEAST_RATIO}: {len(losers)} of {len(results)}", *losers, "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("cases", nargs="*", type=Case.parse, help="such as matmul:64,64,64")
    parser.add_argument("--time", type=float, default=20, help="seconds of tuning for each")
    parser.add_argument("--random", type=int, default=30, help="how many shapes to draw")
    parser.add_argument("--seed", type=int, default=1, help="for the shapes and the search")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--keep", metavar="FOLDER", help="an empty folder for the logs")
    parser.add_argument(instruction_sets.FLAG, action="store_true", help="hold all sides to AVX2")
    args = parser.parse_args()
    threads = use_same_threads()
    describe_peers()
    for cases in filter(
        None, [args.cases] if args.cases else [LISTED, drawn(args.random, args.seed)]
    ):
        print(
            "| Case | Ours, ms | Fastest peer | Its ms | Ratio "
            "| Of the FMA limit | Time over reported | Trials |"
        )
        print("|---" * 8 + "|")
        with torch.no_grad():
            summarise([compare(case, args, threads) for case in cases])


if __name__ == "__main__":
    main()
