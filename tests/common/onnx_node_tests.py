"""Run ONNX's own tests of single operators, from the installed `onnx` package.

Each passes, is refused with one of our errors, or fails. Where an input decides a shape or an axis,
its sample makes that input a constant, and the test is counted apart. So is a test that
ONNX's evaluator or ONNX Runtime fails too, with the outputs that we give: some expect more digits
than their own graphs can keep.
"""

import argparse
import contextlib
import random
import re
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import onnx
from isolated import isolated
from onnx import numpy_helper

GOOD = ("passed", "passed with constants", "equal to another runtime", "refused")
FAILURES = ("wrong", "stopped by the check", "refused obscurely", "crashed")


def node_tests(pattern=""):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [test for test in collect_testcases() if re.search(pattern, test.name)]


def _array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def _feeds(test):
    names = (value.name for value in test.model.graph.input)
    return dict(zip(names, map(_array, test.data_sets[0][0]), strict=True))


def imported(test):
    """The model, and whether it needs the values of some inputs. Only those are its samples."""
    import searchpolicy as sp
    from searchpolicy.graph.frontends.onnx.refusals import NeedsValues

    is_tensor = (v.type.HasField("tensor_type") for v in test.model.graph.input)
    feeds, fixed = _feeds(test) if all(is_tensor) else {}, {}
    while True:
        try:
            shapes = {name: data.shape for name, data in feeds.items()}
            return sp.import_model(test.model, shapes, fixed), bool(fixed)
        except NeedsValues as error:
            fixed |= {name: feeds[name] for name in error.inputs}


def difference(test, outputs, expected):
    """By the test's own tolerances, which ONNX's runner raises to two steps for bfloat16."""
    for got, wanted in zip(outputs, map(_array, expected), strict=True):
        try:
            if "float" in wanted.dtype.name:
                rtol = max(test.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else test.rtol
                np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, test.atol)
            else:
                np.testing.assert_array_equal(got, wanted)
        except AssertionError as error:
            return " ".join(str(error).split())[:400]
    return ""


def _in_other_runtimes(test):
    """Yields functions that run it: in ONNX Runtime, and in ONNX's evaluator."""
    from onnx_text import in_onnx_runtime

    from searchpolicy.graph.frontends.onnx.reference import evaluator

    feeds = _feeds(test)
    yield lambda: in_onnx_runtime(test.model, feeds)
    yield lambda: evaluator(test.model).run(None, feeds)


def _is_as_another_runtime(test, outputs):
    for run in _in_other_runtimes(test):
        with contextlib.suppress(Exception):  # Neither can run every test.
            if not difference(test, outputs, run()):
                return True
    return False


def onnx_runtime_passes(test):
    """Whether the test is on numeric tensors alone, and ONNX Runtime gives what it expects."""
    kinds = [value.type for value in (*test.model.graph.input, *test.model.graph.output)]
    if all(kind.tensor_type.elem_type not in (0, onnx.TensorProto.STRING) for kind in kinds):
        with contextlib.suppress(Exception):
            return not difference(test, next(_in_other_runtimes(test))(), test.data_sets[0][1])
    return False


def _is_deliberate(error):
    from searchpolicy.support.errors import SearchPolicyError

    cause = error.__cause__
    return isinstance(error, SearchPolicyError) and (cause is None or _is_deliberate(cause))


def run_test(test):
    from searchpolicy.support.errors import SearchPolicyError

    on_error = "refused"
    try:
        with warnings.catch_warnings(action="ignore"):
            model, has_constants = imported(test)
            on_error = "stopped by the check"
            built = model.build(on_miss="default", verbose=0)
        on_error = "wrong"  # The call refuses an output of another type or shape.
        wanted = map(_array, test.data_sets[0][1])
        outputs = [np.full(data.shape, 93).astype(data.dtype) for data in wanted]
        built(*(np.array(data, order="C") for data in _feeds(test).values()), *outputs)
    except SearchPolicyError as error:
        is_obscure = on_error == "refused" and not _is_deliberate(error)
        return "refused obscurely" if is_obscure else on_error, str(error)
    except Exception:
        return "crashed", traceback.format_exc(-5)
    if why := difference(test, outputs, test.data_sets[0][1]):
        return GOOD[2] if _is_as_another_runtime(test, outputs) else "wrong", why
    return GOOD[has_constants], ""


def share(counts):
    """A sentence on the outcomes of the tests that ONNX Runtime passes."""
    total, right = counts.total(), sum(counts[outcome] for outcome in GOOD[:3])
    return (
        f"Of the {total} on numeric tensors that ONNX Runtime passes, {right} are right "
        f"({right / total:.1%}; {counts[GOOD[1]]} of them with constants), {counts['refused']} are "
        f"refused by name, and {total - right - counts['refused']} fail."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="list what passes or is refused too")
    parser.add_argument("--sample", type=int, help="run only this many, drawn with a fixed seed")
    args = parser.parse_args()
    tests = node_tests(args.pattern)
    if args.sample:
        tests = random.Random(0).sample(tests, min(args.sample, len(tests)))
    counts, shared = Counter(), Counter()
    for test, outcome, detail in isolated(run_test, tests, args.jobs):
        counts[outcome] += 1
        shared[outcome] += onnx_runtime_passes(test)
        if args.verbose or outcome in FAILURES:
            print(f"{test.name}: {outcome}{detail and ': '}{detail}", flush=True)
    listed = ", ".join(f"{counts[outcome]} {outcome}" for outcome in (*GOOD, *FAILURES))
    print(f"Of {counts.total()} node tests of onnx {onnx.__version__}: {listed}.")
    if shared.total():
        print(share(shared))
    return not counts or any(counts[outcome] for outcome in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
