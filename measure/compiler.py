"""Compile a PrimFunc. Candidates and users' kernels take this same path."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import tvm

# LLVM removes common subexpressions by itself, and TVM's pass for it takes a third of the build.
_OPTIONS = {"tirx.disable_cse_tir": True}


def compile_function(func: Any, target: Any, name: str = "main") -> tvm.runtime.Module:
    module = tvm.IRModule({name: func.with_attr("global_symbol", name)})
    with tvm.transform.PassContext(config=_OPTIONS):
        return tvm.tirx.build(module, tvm.target.Target(target))


def find_linker() -> list[str] | None:
    """The quickest command that turns an object file into a shared library."""
    if sys.platform == "linux" and (linker := shutil.which("ld")):
        return [linker, "-shared", "-z", "noexecstack"]
    return None


def save_loadable(module: tvm.runtime.Module, stem: Path) -> Path:
    """Write a file that a runner can load. With no linker the runner compiles LLVM's IR."""
    linker = find_linker()
    if linker is None:
        module.write_to_file(str(stem.with_suffix(".ll")))
        return stem.with_suffix(".ll")
    code, library = stem.with_suffix(".o"), stem.with_suffix(".so")
    module.write_to_file(str(code))
    linked = subprocess.run([*linker, "-o", library, code], capture_output=True, check=False)
    code.unlink()
    if linked.returncode:
        raise RuntimeError(f"Linking failed: {linked.stderr.decode(errors='replace')}")
    return library
