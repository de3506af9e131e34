"""Libraries for TVM's runtime: how one is linked, and how it is loaded."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import BinaryIO

import tvm
import tvm_ffi

from measure import libraries, pool
from measure.compiler import host_triple
from measure.parts import PARAMETERS, assembled, link_parts, symbol
from measure.paths import temporary_root
from searchpolicy.ir.target import Target, is_cuda
from searchpolicy.support.errors import UsageError, last_line
from searchpolicy.support.files import PathLike, path_text

from .cpu_check import lack_finder
from .elf import ElfFile
from .manifest import SYMBOL, companion
from .object_code import ObjectCode, copy_renaming
from .weight_segment import BIND, BorrowedWeights, OwnWeights

ON_OPENMP = "on_openmp"  # The entry point again, on as many threads as torch is set to use.
_ALLOCATE, _FREE = "__TVMBackendAllocWorkspace", "__TVMBackendFreeWorkspace"
_NOTING_ALLOCATE = "__NotingDriverAllocateRoom"  # As long as the name that it replaces.
# As a library is loaded, it notes what it lacks: instructions of this CPU, or its weights.
_REFUSAL = f"""
declare extern_weak void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)
@error_kind = private constant [13 x i8] c"RuntimeError\\00"
@lack = internal global ptr null
@on_load_too = hidden global ptr @note_lack, section ".init_array"
define internal void @note_lack() {{
  %of_cpu = call ptr @find_lack()
  %of_weights = call ptr @{BIND}()
  %suits = icmp eq ptr %of_cpu, null
  %lack = select i1 %suits, ptr %of_weights, ptr %of_cpu
  store ptr %lack, ptr @lack
  ret void
}}
define weak hidden ptr @{BIND}() {{
  ret ptr null
}}
define internal i32 @guard({PARAMETERS}, ptr %function, i1 %obeys_openmp) {{
  %lack = load ptr, ptr @lack
  %suits = icmp eq ptr %lack, null
  br i1 %suits, label %run, label %refuse
refuse:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @error_kind, ptr %lack)
  ret i32 -1
run:
  %status = call i32 @run({PARAMETERS}, ptr %function, i1 %obeys_openmp)
  ret i32 %status
}}"""
_ON_GPU = f"""
define internal ptr @find_lack() {{
  ret ptr null
}}
define internal i32 @run({PARAMETERS}, ptr %function, i1 %obeys_openmp) {{
  %status = call i32 %function({PARAMETERS})
  ret i32 %status
}}"""
# After a failure, TVM's code returns without freeing anything. A driver has one block to free.
_ON_CPU = f"""
@{_ALLOCATE} = weak global ptr null
@{_FREE} = weak global ptr null
@{_NOTING_ALLOCATE} = hidden global ptr @allocate
@block = internal thread_local global ptr null
define internal ptr @allocate(i32 %device, i32 %index, i64 %size, i32 %type, i32 %bits) {{
  %allocate = load ptr, ptr @{_ALLOCATE}
  %block = call ptr %allocate(i32 %device, i32 %index, i64 %size, i32 %type, i32 %bits)
  store ptr %block, ptr @block
  ret ptr %block
}}

define internal i32 @run({PARAMETERS}, ptr %function, i1 %obeys_openmp) {{
  store ptr null, ptr @block
  store i1 %obeys_openmp, ptr @obeys_openmp
  %status = call i32 %function({PARAMETERS})
  %block = load ptr, ptr @block
  %has_failed = icmp ne i32 %status, 0
  %has_block = icmp ne ptr %block, null
  %would_leak = and i1 %has_failed, %has_block
  br i1 %would_leak, label %free, label %done
free:
  %release = load ptr, ptr @{_FREE}
  call i32 %release(i32 1, i32 0, ptr %block)
  br label %done
done:
  ret i32 %status
}}"""


def _unguarded(function: str) -> str:
    return symbol(function).replace("_ffi_", "_raw_", 1)


def _guard(name: str, function: str, obeys_openmp: str) -> str:
    return f"""
define i32 @{symbol(name)}({PARAMETERS}) {{
  %status = call i32 @guard({PARAMETERS}, ptr @{_unguarded(function)}, i1 {obeys_openmp})
  ret i32 %status
}}"""


@functools.lru_cache(maxsize=16)
def _support(target_text: str, threads: int, functions: tuple[str, ...]) -> bytes:
    """An object file with a guard under the name of each function, and a CPU's thread pool."""
    if is_cuda(target := Target(target_text)):
        texts = [_REFUSAL, _ON_GPU]
    else:
        texts = [pool.library_source(threads), _REFUSAL, _ON_CPU, lack_finder(target, "find_lack")]
        texts.append(_guard(companion(functions[0], ON_OPENMP), functions[0], "true"))
    for name in functions:
        texts.append(f"declare hidden i32 @{_unguarded(name)}({PARAMETERS})")
        texts.append(_guard(name, name, "false"))
    module = assembled("\n".join(texts), host_triple(target.config))
    with tempfile.NamedTemporaryFile(suffix=".o", dir=temporary_root()) as file:
        module.write_to_file(file.name)
        return Path(file.name).read_bytes()


def _guarded_entries(code: ObjectCode, folder: Path) -> list[Path]:
    """Put each entry point behind a guard, which calls it only on a CPU that can run it.

    Its own code could not make that test, as it may use the very instructions that are missing.
    """
    manifest = code.manifest
    packers = map(manifest.packer, range(len(manifest.arguments)))
    functions = [manifest.function, companion(manifest.function, "profile"), *packers]
    renamed = {symbol(name): _unguarded(name) for name in functions}
    if code.parts and not is_cuda(code.target):
        renamed[_ALLOCATE] = _NOTING_ALLOCATE
    *copies, support = (folder / f"{n}.o" for n in range(len(code.entries) + 1))
    found: set[str] = set()
    for entry, copy in zip(code.entries, copies, strict=True):
        found |= copy_renaming(entry, copy, renamed)
    present = tuple(name for name in functions if symbol(name) in found)
    support.write_bytes(_support(code.target.text, manifest.threads, present))
    return [*copies, support]


def link(code: ObjectCode, library: Path, whole: bool = True) -> None:
    """Write a library that TVM's runtime can load, with its manifest. Raises RuntimeError.

    Unless it is `whole`, it maps its weights from the files that they are in now.
    """
    aliases, target = dict(code.aliases), code.target.config
    if code.manifest.function != "main":  # TVM would give that name to any one of the kernels.
        aliases["main"] = code.manifest.function
    segment = (OwnWeights if whole else BorrowedWeights)([code.weights]) if code.weights else None
    with tempfile.TemporaryDirectory(dir=temporary_root()) as temporary:
        folder, is_guarded = Path(temporary), segment or not is_cuda(code.target)
        objects = [*(_guarded_entries(code, folder) if is_guarded else code.entries), *code.parts]
        flags: list[str] = []
        if segment:
            finders, flags = segment.linker_inputs(folder, host_triple(target))
            objects.append(finders)
        data = {SYMBOL: code.manifest.encode()}
        link_parts(objects, library, target, aliases, code.needed, data, True, flags)
    if segment:
        segment.fill(library)


def require_whole(name: str, file: BinaryIO) -> None:
    """Raise UsageError if a library is cut short. The dynamic linker would map it, and crash."""
    try:
        elf = ElfFile(file)
        if any(segment.offset + segment.stored > elf.size for segment in elf.loaded):
            raise ValueError("it is cut short")
    except ValueError as error:
        raise UsageError(f"Cannot load {name}: {error}.") from None


def open_library(path: PathLike, threads: int = 0) -> tvm.runtime.Module:
    """Load the file that is at `path` now. It is unmapped once nothing holds it.

    One from version 0.1, which has no pool of its own, gets ours, with up to `threads` threads.
    """
    if not os.path.isfile(name := path_text(path)):
        raise UsageError(f"Cannot load {name}: there is no such file.")
    libraries.forget(name)
    try:
        with open(name, "rb") as file:
            require_whole(name, file)
        with pool.serving(threads):
            return tvm_ffi.load_module(os.path.realpath(name), keep_module_alive=False)
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"Cannot load {name}: {last_line(error)}") from None
