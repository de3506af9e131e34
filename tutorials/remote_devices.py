"""Measure on other machines, through TVM's RPC.

A real fleet takes three commands. TVM's RPC has no authentication, so use a network you trust.
    on any machine:   searchpolicy rpc tracker --host 0.0.0.0
    on each device:   searchpolicy rpc server --host 0.0.0.0 --tracker TRACKER:9190 --key board
    where you tune:   searchpolicy tune matmul --tracker TRACKER:9190 --key board

This script starts a tracker and a server on 127.0.0.1 instead, and then uses them the same way.
"""

import numpy as np

import searchpolicy as sp

task = sp.SearchTask(func=sp.workloads.matmul, args=(96, 96, 96), target="llvm")
log = "remote.jsonl"

with sp.LocalRPCMeasureContext() as fleet:
    # n_parallel is how many of the key's devices to use at once.
    runner = sp.RPCRunner("local", fleet.tracker.address, fleet.tracker.port, n_parallel=1)
    print("The device:", runner.describe("cpu")["name"])

    # Programs are built here, and checked and timed there. A plain "llvm" or "cuda" target, and
    # the hardware's limits, are completed with the device's own.
    task.tune(sp.TuningOptions(8, runner=runner, measure_callbacks=[sp.RecordToFile(log)]))
    print("Tuned for", task.target_text, task.hardware_params)

# This device is this machine, so the kernel can run here too. For another, export a library.
a, b, c = (np.random.rand(96, 96).astype("float32") for _ in range(3))
sp.build(*task.apply_best(log), task.target)(a, b, c)
np.testing.assert_allclose(c, a @ b, rtol=1e-5)
print("The kernel matches NumPy.")
