"""The speed and the memory of the tuner itself. Name some of the measures, or none for all.

With `--beside CHECKOUT`, the counts of trials are also taken of that checkout's code, in turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "searchpolicy"]
HERE = Path(__file__).resolve().parents[1]
options = argparse.Namespace()


def tuner(log: Path, *flags: str, checkout: Path = HERE) -> subprocess.Popen:
    command = [*COMMAND, "tune", "matmul", *flags, "--log", str(log), "--json", "--keep-going"]
    # `python -m` finds the package in its working directory first.
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=checkout,
        env=os.environ | {"SEARCHPOLICY_CACHE_SIZE": "0"},
    )  # fmt: skip


def logged_lines(log: Path) -> list[bytes]:
    return log.read_bytes().split(b"\n")[:-1] if log.exists() else []


def help_time(log: Path) -> str:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([*COMMAND, "--help"], capture_output=True, check=True)
        times.append(time.perf_counter() - start)
    return f"--help: {statistics.median(times):.2f} s"


def first_kernel(log: Path) -> str:
    times = []
    for _ in range(3):
        log.unlink(missing_ok=True)
        start = time.perf_counter()
        with tuner(log, "--trials", "2") as process:
            while not any(json.loads(line)["r"][1] == 0 for line in logged_lines(log)):
                assert process.poll() is None
                time.sleep(0.02)
            times.append(time.perf_counter() - start)
            process.communicate()
    return f"First checked kernel of matmul 1024³, in the log: {statistics.median(times):.1f} s"


def trial_rate(log: Path, size: int, budget: float) -> str:
    """Checked trials a second, over whole commands."""
    totals = {checkout: [0, 0.0] for checkout in (HERE, options.beside) if checkout}
    flags = ("--shape", f"{size},{size},{size}", "--time", str(options.time or budget))
    for checkout in [*totals] * options.turns:
        log.unlink(missing_ok=True)
        start = time.perf_counter()
        report = json.loads(tuner(log, *flags, checkout=checkout).communicate()[0])
        totals[checkout][0] += report["trials"] - sum(report["failures"].values())
        totals[checkout][1] += time.perf_counter() - start
    rates = (f"{n / seconds:.1f} ({n} in {seconds:.0f} s)" for n, seconds in totals.values())
    return f"Checked trials of matmul {size}³ a second: {', and beside it '.join(rates)}"


def trials(log: Path) -> str:
    return trial_rate(log, 512, 30)


def large_trials(log: Path) -> str:
    return trial_rate(log, 2048, 20)


def rpc(log: Path) -> str:
    counts: dict[str, int] = {"local": 0, "rpc": 0}
    for runner in (*counts, *counts):
        log.unlink(missing_ok=True)
        flags = ("--shape", "512,512,512", "--time", "20", "--runner", runner)
        counts[runner] += json.loads(tuner(log, *flags).communicate()[0])["trials"]
    return f"Trials of matmul 512³ in 40 s: {counts}, ratio {counts['rpc'] / counts['local']:.2f}"


def candidates(log: Path) -> str:
    import numpy as np

    import searchpolicy as sp
    from searchpolicy.search.evolution import Population

    def rate(name: str) -> float:
        task = sp.SearchTask(func=name, args=sp.workloads.DEFAULT_SHAPES[name], target="llvm")
        model = sp.XGBModel()
        policy = sp.SketchPolicy(task, model, seed=1)
        task.tune(sp.TuningOptions(16, verbose=0), policy)
        cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cpus)})
        scored, start, rng = 0, time.perf_counter(), np.random.default_rng(0)
        while time.perf_counter() < start + 3:
            population = Population(lambda _, __, f: model.score_features(task, f), rng)
            population.sample(policy.spaces, policy.params["evolutionary_search_population"])
            scored += population.scored
        os.sched_setaffinity(0, cpus)
        return scored / (time.perf_counter() - start)

    rates = ", ".join(f"{name} {rate(name):,.0f}" for name in ("matmul", "conv2d", "softmax"))
    return f"Candidates sampled, featurised and scored by XGBoost a second, on one core: {rates}"


def memory(log: Path) -> str:
    peaks: dict[int, tuple[float, ...]] = {}
    with tuner(log, "--shape", "512,512,512", "--trials", "1000") as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            try:
                infos = [p.memory_full_info() for p in (root, *root.children(recursive=True))]
            except psutil.Error:
                continue
            fifth = min(len(logged_lines(log)) // 200, 4)
            now = (sum(i.rss for i in infos) / 1e9, sum(i.pss for i in infos) / 1e9)
            peaks[fifth] = max(peaks.get(fifth, now), now)
            time.sleep(1)
        done = json.loads(process.communicate()[0])["trials"]
    listed = ", ".join(f"{rss:.2f} ({pss:.2f})" for rss, pss in peaks.values())
    return f"Peak GB of all processes in each fifth of {done} trials, as summed RSS (PSS): {listed}"


if __name__ == "__main__":
    functions = (help_time, first_kernel, trials, large_trials, rpc, candidates, memory)
    measures = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=", ".join(measures))
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--time", type=float, help="the seconds of each run whose trials count")
    parser.add_argument("--turns", type=int, default=1)
    parser.parse_args(namespace=options)
    for chosen in options.measures or measures:
        with tempfile.TemporaryDirectory() as folder:
            print(measures[chosen](Path(folder, "log.jsonl")), flush=True)
