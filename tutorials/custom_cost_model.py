"""A custom cost model and a callback: steer the search, and watch it.

Run it with `python tutorials/custom_cost_model.py`.
"""

from collections import defaultdict

import numpy as np

import searchpolicy as sp


def vector_length(state):
    vectorize = sp.State.ANNOTATION_TRANS_TABLE["vectorize"]
    loops = [it for stage in state.stages for it in stage.iters if it.annotation == vectorize]
    return max((it.range.extent for it in loops), default=1)


class VectorLengthModel(sp.PythonBasedModel):
    """Learns one thing: the best speed that each vector length has given."""

    def __init__(self):
        self.speeds = defaultdict(float)

    def update(self, inputs, results):
        for measured, result in zip(inputs, results, strict=True):
            if result.error_no == sp.MeasureErrorNo.NO_ERROR:
                length = vector_length(measured.state)
                self.speeds[length] = max(self.speeds[length], 1 / result.mean_cost)

    def predict(self, task, states):
        """One score for each state: higher is better, and -inf rules a state out."""
        best = max(self.speeds.values(), default=1)
        lengths = map(vector_length, states)
        return [self.speeds.get(n, best * n / 16) / best for n in lengths]


class PrintTrials(sp.PythonBasedMeasureCallback):
    def callback(self, policy, inputs, results):
        flops = policy.search_task.compute_dag.flop_ct
        for measured, result in zip(inputs, results, strict=True):
            outcome = result.error_msg or f"{flops / result.mean_cost / 1e9:.1f} GFLOP/s"
            print(f"Vectors of {vector_length(measured.state)}: {outcome}")


task = sp.SearchTask(func=sp.workloads.matmul, args=(96, 96, 96), target="llvm")
log = "custom_cost_model.jsonl"
options = sp.TuningOptions(
    num_measure_trials=8,
    num_measures_per_round=4,
    verbose=0,
    measure_callbacks=[sp.RecordToFile(log), PrintTrials()],
)
task.tune(options, sp.SketchPolicy(task, VectorLengthModel()))

sch, args = task.apply_best(log)
a, b, c = (np.random.rand(96, 96).astype("float32") for _ in range(3))
sp.build(sch, args, task.target)(a, b, c)
np.testing.assert_allclose(c, a @ b, rtol=1e-5)
print("The kernel matches NumPy.")
