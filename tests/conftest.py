import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("SEARCHPOLICY_CORPUS")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SEARCHPOLICY_CORPUS does not name a folder of Ansor's output")
    return Path(folder).resolve()


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder. Gives (status, stdout, stderr)."""
    from searchpolicy.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*args):
        try:
            status = main(list(map(str, args)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter in an empty folder."""

    def run(*args, **options):
        command = [sys.executable, *map(str, args)]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=300, **options
        )

    return run
