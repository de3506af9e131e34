"""What can be measured of the CUDA path with no GPU. Name a measure, or none for both."""

import sys
from collections import Counter

import numpy as np

import searchpolicy as sp
from searchpolicy.workloads import BUILT_IN, DEFAULT_SHAPES

PROPOSED, SAMPLED = 16, 200


class CompileOnly(sp.measure.ProgramRunner):
    """Its made-up costs are estimates, so the search goes on as it began."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def run(self, inputs, builds, verbose=1):
        for built in builds:
            self.counts[
                "failed"
                if built.error_no
                else "spilled"
                if built.resources["spilled_bytes"]
                else "clean"
            ] += 1
            if built.error_no:
                print(built.error_msg)
        return [sp.MeasureResult([1], built.error_no, "", 0, 0, estimate=True) for built in builds]


def proposals() -> str:
    runner = CompileOnly()
    for name, shape in DEFAULT_SHAPES.items():
        task = sp.SearchTask(func=name, args=shape, target="cuda -arch=sm_80")
        task.tune(
            sp.TuningOptions(PROPOSED, verbose=0, runner=runner), sp.SketchPolicy(task, seed=1)
        )
    return f"Proposed for the built-in workloads at their default shapes: {dict(runner.counts)}"


def random_shape(name: str, rng: np.random.Generator) -> list:
    if name in ("conv2d", "depthwise_conv2d", "pooling"):
        channels = rng.integers(2, 24, 1 + (name == "conv2d"))
        sizes = [rng.integers(1, 3), *rng.integers(5, 18, 2), *channels, 3, rng.integers(1, 3), 1]
    else:
        count = len(DEFAULT_SHAPES[name])
        sizes = rng.integers(1, {1: 5000, 2: 200, 3: 150, 4: 40}[count], count)
    halves = name in ("matmul", "batch_matmul", "dense", "conv2d") and rng.random() < 0.5
    return [*map(int, sizes), *["float16"] * halves]


def emulated() -> str:
    rng, counts = np.random.default_rng(0), Counter()
    builder, runner = sp.LocalBuilder(timeout=120), sp.EmulatingRunner()
    while counts.total() < SAMPLED:
        for name in BUILT_IN:
            task = sp.SearchTask(func=name, args=random_shape(name, rng), target="cuda -arch=sm_80")
            policy = sp.SketchPolicy(task, sp.RandomModel(), seed=int(rng.integers(1000)))
            inputs = [
                sp.MeasureInput(task, state) for state in policy.sample_initial_population()[:4]
            ]
            builds = builder.build(inputs)
            for built in builds:
                built.resources.clear()  # Those that spill must be right too.
            for measured, result in zip(inputs, runner.run(inputs, builds), strict=True):
                counts[result.error_name] += 1
                if result.error_no:
                    print(task.workload_key, result.error_msg, measured.state, sep="\n")
    return f"Random schedules at random shapes, on the emulator: {dict(counts)}"


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("proposals", "emulated"):
        print({"proposals": proposals, "emulated": emulated}[chosen](), flush=True)
