"""A custom sketch rule: give the search a loop structure of your own.

A rule writes the structure and leaves sizes as None. The search fills them in, chooses what to
pack, parallelise and vectorise, and checks and logs the results like any others.

The command line takes the same rule:
    searchpolicy tune matmul --shape 128,128,128 --rule tutorials/custom_rule.py:rule
"""

import numpy as np

import searchpolicy as sp

Rule = sp.PreloadCustomSketchRule


def is_matrix_product(policy, state, stage_id):
    """Stages are visited last to first. APPLY would keep the built-in sketches as rivals."""
    kinds = [it.iter_kind for it in state.stages[stage_id].iters]
    return Rule.APPLY_AND_SKIP_REST if kinds == [0, 0, 1] else Rule.PASS


def rows_times_panels(policy, state, stage_id):
    """`for i: for j: for k` becomes `for j.0: for i.0: for k: for i.1: for j.1`."""
    s = sp.State(state, policy.search_task.compute_dag)
    i, j, k = s.stages[stage_id].iters
    i0, i1 = s.split(stage_id, i, [None])
    j0, j1 = s.split(stage_id, j, [None])
    s.reorder(stage_id, [j0, i0, k, i1, j1])

    # Keep the innermost tile in registers. Its sizes then need not divide the extents.
    s.accumulate(stage_id, k)
    s.unroll(stage_id, i1)
    s.vectorize(stage_id, j1)

    # Each entry is a sketch and the stage to visit next. -1 would end the sketch here.
    return [[s.state_object, stage_id - 1]]


rule = Rule(is_matrix_product, rows_times_panels, rule_name="rows_times_panels")

if __name__ == "__main__":
    task = sp.SearchTask(func=sp.workloads.matmul, args=(100, 120, 80), target="llvm")
    policy = sp.SketchPolicy(task, init_search_callbacks=[rule])
    policy.generate_sketches(print_for_debug=True)

    log = "custom_rule.jsonl"
    task.tune(
        sp.TuningOptions(num_measure_trials=8, measure_callbacks=[sp.RecordToFile(log)]), policy
    )
    print(task.print_best(log))

    sch, args = task.apply_best(log)
    a, b = np.random.rand(100, 80).astype("float32"), np.random.rand(80, 120).astype("float32")
    c = np.empty((100, 120), "float32")
    sp.build(sch, args, task.target)(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    print("The kernel matches NumPy.")
