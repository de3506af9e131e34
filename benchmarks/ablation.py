"""What each part of the search is worth: the same space and trials, with one part changed.

Every kernel that was a run's best so far is timed again at the end, all in turns.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from cases import Case
from side_by_side import bests_so_far, retimed

import searchpolicy as sp

CASES = [Case("depthwise_conv2d", (1, 75, 41, 100, 3, 1, 1)), Case("matmul", (300, 777, 333))]
# For warm starts: tuned first, into the same log.
NEIGHBOURS = [Case("depthwise_conv2d", (1, 56, 56, 144, 3, 1, 1)), Case("matmul", (512, 512, 512))]
VARIANTS = {
    "XGBoost": sp.XGBModel,
    "analytic model": sp.AnalyticModel,
    "random model": sp.RandomModel,
    "warm start": sp.XGBModel,
}
PLOTTED = ("XGBoost", "analytic model", "random model")


def tuned(case: Case, variant: str, seed: int, trials: int, log: Path) -> sp.SearchTask:
    dag = sp.ComputeDAG(case.tensors())
    task = sp.SearchTask(compute_dag=dag, target="llvm", constants=case.constants)
    options = sp.TuningOptions(trials, verbose=0, measure_callbacks=[sp.RecordToFile(log)])
    task.tune(options, sp.SketchPolicy(task, VARIANTS[variant](), seed=seed))
    return task


def curves(case: Case, neighbour: Case, args: argparse.Namespace, folder: Path) -> dict:
    """By variant, [seeds, trials] speeds as a share of the fastest kernel of all."""
    tuned(neighbour, "XGBoost", 0, args.trials, folder / "neighbour")
    runs = {}
    for seed in range(1, args.seeds + 1):
        for variant in args.variants:
            log = folder / f"{variant}-{seed}"
            log.write_bytes((folder / "neighbour").read_bytes() * (variant == "warm start"))
            task = tuned(case, variant, seed, args.trials, log)
            runs[variant, seed] = bests_so_far(task, log)
    times = retimed(task, [best.state for bests in runs.values() for best in bests])
    speeds = {variant: np.zeros((args.seeds, args.trials)) for variant in args.variants}
    for (variant, seed), bests in runs.items():
        for best in bests:
            speeds[variant][seed - 1, best.trial :] = min(times.values()) / times[best.state]
    return speeds


def plot(results: dict, path: str) -> None:
    figure, panels = plt.subplots(1, len(results), figsize=(9, 3.4), sharey=True, squeeze=False)
    for panel, (case, speeds) in zip(panels[0], results.items(), strict=True):
        for variant in (name for name in PLOTTED if name in speeds):
            runs, trials = speeds[variant], np.arange(speeds[variant].shape[1]) + 1
            panel.plot(trials, runs.mean(axis=0), label=variant)
            panel.fill_between(trials, runs.min(axis=0), runs.max(axis=0), alpha=0.15)
        panel.set(title=str(case), xlabel="Trials", ylim=(0.4, 1.02))
    panels[0, 0].set_ylabel("Speed, over the best found")
    panels[0, -1].legend(loc="lower right")
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--plot", default="models.png")
    args = parser.parse_args()
    results = {}
    for case, neighbour in zip(CASES, NEIGHBOURS, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            results[case] = curves(case, neighbour, args, Path(folder))
        print(f"\n{case}\n| Search | After 8 trials | At the end | Worst seed over best |")
        for variant, runs in results[case].items():
            early, last = (statistics.fmean(runs[:, n]) for n in (7, -1))
            spread = runs[:, -1].min() / runs[:, -1].max()
            print(f"| {variant} | {early:.3f} | {last:.3f} | {spread:.2f} |", flush=True)
    plot(results, args.plot)


if __name__ == "__main__":
    main()
