"""Link executables into a shared library, with a header, that needs neither Python nor TVM."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from measure.compiler import architecture_of, host_triple
from measure.cpu_features import KNOWN
from measure.parts import assembled, linker_flags, symbol
from measure.paths import temporary_root
from searchpolicy.ir.target import Target, architecture, is_cuda
from searchpolicy.support.errors import UsageError
from searchpolicy.support.files import PathLike, drafting, drafting_library

from . import c_text
from .c_names import require_function_name
from .cpu_check import lack_finder
from .object_code import ObjectCode, copy_renaming
from .weight_segment import OwnWeights

# Pointers that TVM's loader fills and `runtime.c` does not. They link, but a call would crash.
_NEEDS_TVM = re.compile(rb"__TVM(?!Backend(ParallelLaunch|AllocWorkspace|FreeWorkspace))\w+\0")


def library_stem(path: PathLike) -> str:
    """`op`, of `libop.so`."""
    stem = Path(path).stem
    return re.sub(r"[^A-Za-z0-9_]", "_", stem.removeprefix("lib") or stem)


def require_names(path: PathLike, names: Sequence[str], prefix: str) -> None:
    """Raise UsageError unless C can take these functions, and `prefix`.h may be written."""
    for name in (*names, prefix if prefix in names else f"{prefix}_library"):
        require_function_name(name)
    header, made_by = Path(path).with_name(f"{prefix}.h"), c_text.MADE_BY.encode()
    if header.exists() and not (header.is_file() and made_by in header.read_bytes()[:99]):
        raise UsageError(f"{header} is not a header of ours, so it is left alone. Move it first.")


def find_compiler(targets: Sequence[Target]) -> str:
    """Find the C compiler for a library of code for these targets, or raise UsageError."""
    if any(map(is_cuda, targets)):
        raise UsageError("A plain C library is for CPUs. Export a CUDA kernel for TVM's runtime.")
    if len(set(map(architecture, targets))) > 1:
        raise UsageError("The kernels of one library must be for one architecture.")
    machine, abi = architecture(targets[0]), host_triple(targets[0].config).rpartition("-")[2]
    if machine not in KNOWN:
        raise UsageError(f"A plain C library is for x86-64 or aarch64, not {machine}.")
    is_native = machine == architecture_of(None)
    names = ("cc", "gcc", "clang") if is_native else (f"{machine}-linux-{abi}-gcc",)
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise UsageError(f"A plain C library needs a C compiler. Install {names[0]}.")


def _linker_inputs(code: ObjectCode, folder: Path) -> list[str | Path]:
    """The compiler's arguments that bring in one executable.

    Its layers' kernels get new names, as another program may have other code under the same ones.
    """
    function = code.manifest.function
    finder = lack_finder(code.target, c_text.finder_name(code.manifest))
    cpu_test = folder / f"{function}.cpu.o"
    assembled(finder, host_triple(code.target.config)).write_to_file(str(cpu_test))
    kernels = {old: f"{function}_{old[len(function) + 1 :]}" for old in code.aliases.values()}
    symbols = {symbol(old): symbol(new) for old, new in kernels.items()}
    parts = [folder / f"{function}.{n}.o" for n in range(len(code.parts))]
    for part, copy in zip(code.parts, parts, strict=True):
        copy_renaming(part, copy, symbols)
    flags = linker_flags({alias: kernels[old] for alias, old in code.aliases.items()}, code.needed)
    objects = [cpu_test, *code.entries, *parts]
    return _for_compiler(objects, flags)


def _for_compiler(objects: Sequence[Path], flags: Sequence[str]) -> list[str | Path]:
    return [*objects, *(word for flag in flags for word in ("-Xlinker", flag))]


def _require_no_tvm(name: str, code: ObjectCode) -> None:
    """Raise UsageError if a kernel calls into TVM's runtime, as for a packed function."""
    objects = (path.read_bytes() for path in code.parts or code.entries)
    if culprits := b"".join(filter(_NEEDS_TVM.search, objects)):
        layers = code.manifest.layers if code.parts else ()
        names = [facts["layer"] for facts in layers if facts["symbol"].encode() in culprits]
        raise UsageError(
            "A kernel that calls packed functions needs TVM, so it cannot stand alone: "
            f"{', '.join(names) or name:.200}."
        )


def _require_distinct(what: str, names: Sequence[str], exact: bool = False) -> None:
    """Unless they need be only `exact`ly so, names must differ by more than case, as macros do."""
    for name, count in Counter(names if exact else map(str.lower, names)).items():
        if count > 1:
            raise UsageError(f"Two {what} would be called {name}. Rename a kernel.")


def export(
    path: PathLike, sources: Mapping[str, Callable[[str, Path, bool], ObjectCode]], prefix: str
) -> Path:
    """Write a library with a function for each source, which is `Executable._object_code`.

    Returns the path of the header, which is `prefix`.h beside the library.
    """
    header = Path(path).with_name(f"{prefix}.h")
    with tempfile.TemporaryDirectory(dir=temporary_root()) as temporary:
        folder = Path(temporary)
        codes = {
            name: source(f"f{n}", folder, True) for n, (name, source) in enumerate(sources.items())
        }
        compiler = find_compiler([code.target for code in codes.values()])
        for name, code in codes.items():
            _require_no_tvm(name, code)
        exports = [c_text.Export(name, code.manifest) for name, code in codes.items()]
        public = [function.name for each in exports for function in each.functions]
        public.append(f"{prefix}_set_parallel_for")
        declared = [*(name for each in exports for name in each.names), public[-1]]
        _require_distinct("functions", public)
        _require_distinct("things in the header", declared, exact=True)
        (folder / "library.c").write_text(c_text.source(prefix, exports))
        (folder / "public").write_text(f"{{ global: {'; '.join(public)}; local: *; }};")
        command = [
            *(compiler, "-std=gnu11", "-O2", "-fPIC", "-shared", "-pthread", "library.c"),
            *(word for code in codes.values() for word in _linker_inputs(code, folder)),
            *("-Wl,--as-needed", "-lm", "-o", "library.so"),
            "-Wl,--version-script=public,--no-undefined,-z,noexecstack",
            *("-Xlinker", f"-soname={os.path.basename(path)}"),
        ]
        programs = [code.weights for code in codes.values() if code.weights]
        if segment := OwnWeights(programs) if programs else None:
            triple = host_triple(next(iter(codes.values())).target.config)
            finders, flags = segment.linker_inputs(folder, triple)
            command += _for_compiler([finders], flags)
        with drafting_library(path) as draft, drafting(header) as header_draft:
            done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
            if done.returncode:
                raise RuntimeError(done.stderr.decode(errors="replace").strip()[-1000:])
            shutil.move(folder / "library.so", draft)
            if segment:
                segment.fill(draft)
            header_draft.write_text(c_text.header(prefix, exports), encoding="utf-8")
    return header
