"""What lowering for a CPU guarantees beyond the loops."""

import numpy as np
import pytest
from tvm import te

import searchpolicy as sp
from searchpolicy import workloads
from searchpolicy.codegen.build import lower_state
from searchpolicy.codegen.cpu.generator import CpuLoops
from searchpolicy.codegen.cpu.lowering.functions import lower_varying
from searchpolicy.ir.definition.sizing import SizeRange, Sizing


def test_a_product_is_rounded_before_it_is_added_to():
    a, b = te.placeholder((64,), name="A"), te.placeholder((64,), name="B")
    dag = sp.ComputeDAG([a, b, te.compute((64,), lambda i: a[i] * a[i] + b[i], name="C")])
    x, out = np.random.default_rng(0).random(64, np.float32), np.ones(64, np.float32)
    sp.build(lower_state(dag.init_state))(x, -(x * x), out)
    assert not out.any()  # A fused multiply-add would leave the product's rounding error.


def test_a_function_from_elsewhere_is_made_to_keep_nan():
    a, b = te.placeholder((2,), name="A"), te.placeholder((2,), name="B")
    func = te.create_prim_func([a, b, te.compute((2,), lambda i: te.max(a[i], b[i]), name="C")])
    x, out = np.array([np.nan, 1], np.float32), np.zeros(2, np.float32)
    sp.build(CpuLoops.adapt(func))(x, x[::-1].copy(), out)
    assert np.isnan(out).all()


def test_the_parts_of_a_range_must_share_their_packs():
    tensors, whole, states = workloads.matmul(te.var("T"), 16, 8), SizeRange("T", 1, 8), {}
    for part, width in ((SizeRange("T", 1, 4), 4), (SizeRange("T", 5, 8), 8)):
        state = sp.ComputeDAG(tensors, Sizing((part,))).get_init_state()
        state.split(2, state.stages[2].iters[1], [width])
        state.pack_ahead(2, 1)
        states[part] = state.state_object
    with pytest.raises(sp.ScheduleError, match="do not share their constants' layouts"):
        lower_varying(Sizing((whole,)), sp.ComputeDAG(tensors, Sizing((whole,))).definition, states)
