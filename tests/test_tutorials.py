from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.py"))


@pytest.mark.parametrize("script", TUTORIALS, ids=lambda path: path.name)
def test_tutorial(python, script):
    done = python(script)
    assert done.returncode == 0, done.stderr
    assert "matches NumPy" in done.stdout
