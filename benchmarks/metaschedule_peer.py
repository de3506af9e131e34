"""Tune one built-in workload with MetaSchedule. Keeps each kernel that was its best so far."""

import json
import sys
import tempfile
import time
from pathlib import Path

import tvm
from tvm import s_tir, te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

import searchpolicy as sp
from measure import host

TRIALS = 512


def build(mod, target, params):
    """The stock builder also imports every tensor intrinsic, for tens of seconds a worker."""
    import tvm
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return tvm.tirx.build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(mod), target)


def tune(workload: str, shape: list[int], folder: Path) -> None:
    """Writes `curve.json`: when each new best was found, and the library that holds it."""
    host.prepare_thread_pool()
    target = tvm.target.Target(sp.Target("llvm").config | {"num-cores": host.default_threads()})
    func = te.create_prim_func(sp.workloads.BUILT_IN[workload](*shape))
    bests: list[tuple[float, float, s_tir.Schedule]] = []
    trials = []

    @derived_object
    class Follow(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler, task_id, candidates, builds, results) -> None:
            trials.extend(results)
            timed = [
                (sum(map(float, result.run_secs)) / len(result.run_secs), n)
                for n, result in enumerate(results)
                if result.run_secs
            ]
            if timed and (not bests or min(timed)[0] < bests[-1][1]):
                seconds, n = min(timed)
                bests.append((time.monotonic() - started, seconds, candidates[n].sch))

    builder = ms.builder.LocalBuilder(f_build=build, timeout_sec=60)
    with tempfile.TemporaryDirectory() as work:
        started = time.monotonic()
        callbacks = [*ms.measure_callback.MeasureCallback.create("default"), Follow()]
        ms.tune_tir(func, target, work, TRIALS, builder=builder, measure_callbacks=callbacks)
        elapsed = time.monotonic() - started
    folder.mkdir(parents=True, exist_ok=True)
    curve = []
    for n, (found, _, schedule) in enumerate(bests):
        build(schedule.mod, target, None).export_library(str(folder / f"{n}.so"))
        curve.append({"found_s": found, "library": f"{n}.so"})
    summary = {"trials": len(trials), "elapsed_s": elapsed, "curve": curve}
    (folder / "curve.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    tune(sys.argv[1], [int(size) for size in sys.argv[2].split(",")], Path(sys.argv[3]))
