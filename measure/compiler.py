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


def compile_function(
    func: Any, target: Any, name: str = "main", checks_arguments: bool = True
) -> tvm.runtime.Module:
    """Checks of the arguments lie outside the loops, but take a quarter of the time to compile."""
    module = tvm.IRModule({name: func.with_attr("global_symbol", name)})
    with tvm.transform.PassContext(config=_OPTIONS | {"tirx.disable_assert": not checks_arguments}):
        return tvm.tirx.build(module, tvm.target.Target(target))


def find_linker(portable: bool = False) -> list[str] | None:
    """A command that makes a shared library of an object file.

    `ld` alone is quickest. A `portable` library also names the system libraries that it needs.
    """
    bare = shutil.which("ld") if sys.platform == "linux" else None
    if portable and (compiler := shutil.which("cc")):
        return [compiler, "-shared", "-Wl,--no-as-needed", "-lm"]
    return [bare, "-shared", "-z", "noexecstack"] if bare else None


def link_library(module: tvm.runtime.Module, library: Path, portable: bool = False) -> None:
    linker, code = find_linker(portable), library.with_suffix(".o")
    if linker is None:
        raise RuntimeError("there is no linker. Install binutils or a C compiler")
    module.write_to_file(str(code))
    linked = subprocess.run([*linker, "-o", library, code], capture_output=True, check=False)
    code.unlink()
    if linked.returncode:
        raise RuntimeError(f"linking failed: {linked.stderr.decode(errors='replace').strip()}")


def save_loadable(module: tvm.runtime.Module, stem: Path) -> Path:
    """Write a file that a runner can load. With no linker the runner compiles LLVM's IR."""
    if find_linker() is None:
        module.write_to_file(str(stem.with_suffix(".ll")))
        return stem.with_suffix(".ll")
    link_library(module, stem.with_suffix(".so"))
    return stem.with_suffix(".so")
