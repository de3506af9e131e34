import shutil
from pathlib import Path

import pytest

from searchpolicy.trials.runners.emulating import steps_left_out

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.py"))
CONCLUSIONS = {"pinning_a_tactic": "results agree", "hunting_a_fault": "breaks softmax0"}
CONCLUSIONS["generating_text"] = "The tokens are those that PyTorch picks."
SCRIPTS = [
    pytest.param(path, id=path.name, marks=() if path.stem == "first_tuning" else pytest.mark.slow)
    for path in TUTORIALS
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_tutorial(python, script):
    if "cuda" in script.stem and steps_left_out():
        pytest.skip("needs a CUDA compiler and g++")
    if "decoder" in script.stem and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    if script.stem == "generating_text":
        pytest.importorskip("transformers")
    done = python(script, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert CONCLUSIONS.get(script.stem, "matches NumPy") in done.stdout
