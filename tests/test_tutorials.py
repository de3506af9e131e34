from pathlib import Path

import pytest

from searchpolicy.trials.emulating_runner import steps_left_out

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.py"))


@pytest.mark.parametrize("script", TUTORIALS, ids=lambda path: path.name)
def test_tutorial(python, script):
    if "cuda" in script.stem and steps_left_out():
        pytest.skip("needs a CUDA compiler and g++")
    done = python(script)
    assert done.returncode == 0, done.stderr
    assert "matches NumPy" in done.stdout
