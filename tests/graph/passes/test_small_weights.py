"""vpmaddubsw saturates, so it may multiply only weights that were seen to be small."""

import numpy as np
import onnx
import onnx.parser
import pytest
from helpers import best_estimated

import searchpolicy as sp
from searchpolicy.ir.schedule.replay import replay
from searchpolicy.ir.target import dot_instruction

HASWELL = "llvm -mcpu=haswell"


def product(weight, dtype="uint8"):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net ({dtype}[8, 64] x) => (int32[8, 32] y) {{ y = MatMulInteger(x, w) }}""")
    weights = np.full((64, 32), weight, "int8")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return sp.import_model(model)


@pytest.mark.skipif(dot_instruction(sp.Target("llvm")) in ("", "sdot"), reason="needs AVX2")
@pytest.mark.parametrize(("weight", "x"), [(-64, np.uint8(255)), (64, np.int8(127))])
def test_the_largest_sums_are_exact(weight, x):
    built = product(weight, x.dtype.name).build(target=HASWELL, on_miss="default", verbose=0)
    assert "vpmaddubsw" in built.source("matmul_1", "asm")
    assert (built.run(np.full((8, 64), x))[0] == 64 * weight * int(x)).all()


def test_larger_weights_neither_get_nor_take_it():
    (small,), (large,) = (sp.extract_tasks(product(w), HASWELL)[0] for w in (64, 65))
    assert small.definition_hash != large.definition_hash
    assert "vpmaddubsw" not in repr(best_estimated(large).transform_steps)
    state = replay(large.compute_dag.init_state, best_estimated(small).transform_steps)
    with pytest.raises(sp.ScheduleError, match="could saturate"):
        large.compute_dag.apply_steps_from_state(state)
