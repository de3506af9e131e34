"""The header of a plain C library, and the C functions that it declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import msgspec
import tvm_ffi

from measure.parts import symbol
from searchpolicy.ir.definition.expr import is_float, itemsize
from searchpolicy.support.formatting import counted

from .c_names import parameter_names
from .extents import IN_C, evaluate
from .manifest import Argument, Manifest, companion

MADE_BY = "/* Made by searchpolicy."
_TYPES = {
    "float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t",
    "bool": "uint8_t",
}  # fmt: skip
# In the order of their numbers, which `runtime.c` has too.
_STATUSES = """\
  {0}_OK = 0,
  {0}_UNSUPPORTED_CPU = 1, /* This CPU lacks instructions that the kernel uses. */
  {0}_BAD_SIZE = 2, /* The size is out of its range. */
  {0}_BAD_POINTER = 3, /* An array is null or misaligned, or an output overlaps another. */
  {0}_NO_MEMORY = 4, /* Scratch memory could not be allocated. */
  {0}_BAD_INDEX = 5, /* An input holds an index that is outside its table. */
  {0}_DAMAGED = 6 /* The library's file was cut short, and lacks some of its weights. */"""


@dataclass(frozen=True)
class Function:
    """A C function that checks its arrays and calls the TVM function `callee`.

    With no callee, it copies its first array into its second. `names` are those of the arrays and
    then of the sizes. `notes` describe arrays, by position, in place of their shapes.
    """

    name: str
    callee: str | None
    about: str
    arrays: Sequence[Argument] = ()
    names: Sequence[str] = ()
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    notes: Mapping[int, str] = field(default_factory=dict)
    macros: Mapping[str, object] = field(default_factory=dict)

    def _sizes(self, names: Sequence[str]) -> dict[str, str]:
        return dict(zip(self.sizes, names[len(self.arrays) :], strict=True))

    def _shape(self, array: Argument, names: Sequence[str]) -> str:
        return ", ".join(map(str, evaluate(array.taken, self._sizes(names), IN_C)))

    def _prototype(self, names: Sequence[str]) -> str:
        types = [
            f"{'' if array.is_written else 'const '}{_TYPES.get(array.dtype, f'{array.dtype}_t')}*"
            for array in self.arrays
        ]
        types += ["int64_t" for _ in self.sizes]
        parameters = ", ".join(map(" ".join, zip(types, names, strict=True)))
        return f"int {self.name}({parameters or 'void'})"

    def declaration(self) -> str:
        lines = [self.about]
        for n, array in enumerate(self.arrays):
            shape = f"{array.dtype}[{self._shape(array, self.names)}]"
            if is_float(array.dtype) and itemsize(array.dtype) == 2:
                shape += ", as its bits"
            role = "output" if array.output else "changed in place" if array.changed else "input"
            lines.append(f"  {self.names[n]}: {role}, {self.notes.get(n, shape)}")
        for size, name in self._sizes(self.names).items():
            lines.append("  {}: from {} to {}".format(name, *self.sizes[size]))
        macros = "".join(f"#define {name} {value}\n" for name, value in self.macros.items())
        return "{}/* {} */\n{};\n".format(macros, "\n   ".join(lines), self._prototype(self.names))

    def definition(self, cpu_suits: str, threads: int) -> str:
        names = [f"sp_{n}" for n in range(len(self.names))]
        callee = symbol(self.callee) if self.callee else "NULL"
        lines = [f"extern sp_kernel {callee};"] if self.callee else []
        lines += [
            f"{self._prototype(names)} {{",
            f"  if (!{cpu_suits}()) return SP_UNSUPPORTED_CPU;",
            "  if (sp_is_damaged) return SP_DAMAGED;",
        ]
        for size, name in self._sizes(names).items():
            low, high = self.sizes[size]
            lines.append(f"  if ({name} < {low} || {name} > {high}) return SP_BAD_SIZE;")
        lines.append("  struct sp_array sp_arrays[] = {")
        for array, name in zip(self.arrays, names, strict=False):
            kind = f"{int(tvm_ffi.dtype(array.dtype).type_code)}, {itemsize(array.dtype)}"
            facts = f"{name}, {int(array.is_written)}, {kind}, {len(array.taken)}"
            lines.append(f"    {{{facts}, (int64_t[]){{{self._shape(array, names) or 1}}}}},")
        call = f"sp_call({callee}, {threads}, sp_arrays, {len(self.arrays)})"
        return "\n".join([*lines, "  };", f"  return {call};", "}\n"])


def finder_name(manifest: Manifest) -> str:
    """The symbol of an executable's test of the CPU. See `cpu_check.lack_finder`."""
    return f"sp_find_lack_{manifest.function}"


class Export:
    """An executable's `functions` in C: `name`, a packer for each constant, and a state's reset."""

    def __init__(self, name: str, manifest: Manifest) -> None:
        self.threads, self.finder = manifest.threads, finder_name(manifest)
        arguments, sizes = manifest.arguments, manifest.sizes
        names = parameter_names([*(argument.name for argument in arguments), *sizes])
        packers = {n: f"{name}_pack_{names[n]}" for n, a in enumerate(arguments) if a.constant}
        notes = {n: f"as {packer} leaves it" for n, packer in packers.items()}
        about = f"Tuned for {manifest.target}, and {counted(self.threads, 'thread')}."
        about = about.replace("*/", "")
        if manifest.state:
            about += " It keeps state from call to call, so calls take turns."
        self.functions = [Function(name, manifest.function, about, arguments, names, sizes, notes)]
        self.functions += [_packer(packer, manifest, n, names[n]) for n, packer in packers.items()]
        if manifest.state:
            reset = companion(manifest.function, "reset")
            about = f"Puts the state of {name} back to its first values."
            self.functions.append(Function(f"{name}_reset", reset, about))


def _packer(name: str, manifest: Manifest, position: int, parameter: str) -> Function:
    constant, upper = manifest.arguments[position], name.upper()
    pack = constant.pack
    about = f"Packs {parameter}, once for all calls."
    size = prod(pack.shape if pack else constant.shape) * itemsize(constant.dtype)
    macros: dict[str, object] = {f"{upper}_BYTES": size}
    if layout := pack.layout if pack else "plain":
        about += f" Kernels with the layout {layout} can share the pack."
        macros[f"{upper}_LAYOUT"] = f'"{layout}"'
    return Function(
        name,
        manifest.packer(position) if pack else None,
        about,
        arrays=[constant.unpacked(), msgspec.structs.replace(constant, output=True)],
        names=parameter_names([parameter, "pack"]),
        notes={1: f"of {upper}_BYTES bytes, best aligned to 64"},
        macros=macros,
    )


def header(prefix: str, exports: Sequence[Export]) -> str:
    """The text of `prefix`.h."""
    upper = prefix.upper()
    declarations = "\n".join(f.declaration() for export in exports for f in export.functions)
    return f"""\
{MADE_BY} Arrays are contiguous and row-major, and may come from malloc.
   Any thread may call any function at any time. Each returns one of the values below. */
#ifndef {upper}_H_
#define {upper}_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

enum {{
{_STATUSES.format(upper)}
}};

{declarations}
/* It must call task(data, index) for each index below count, in any order and on any threads,
   and return when all are done. */
typedef void {prefix}_parallel_for(
    void* context, int count, void (*task)(void* data, int index), void* data);

/* Run loops through your own parallel_for, or with NULL on this library's threads. They are cut
   into `threads` tasks, or with 0 as they were tuned. Call this while no kernel is running. */
void {prefix}_set_parallel_for({prefix}_parallel_for* parallel_for, void* context, int threads);

#ifdef __cplusplus
}}
#endif
#endif
"""


def source(prefix: str, exports: Sequence[Export]) -> str:
    """The C that follows `runtime.c`. It asks `cpuid` once, as a virtual machine is slow at it."""
    parts = [
        f"void {prefix}_set_parallel_for(sp_parallel_for* given, void* context, int threads) {{\n"
        "  sp_users_parallel_for = given, sp_users_context = context;\n"
        "  sp_chosen_threads = threads;\n}\n"
    ]
    for n, export in enumerate(exports):
        parts.append(
            f"const char* {export.finder}(void);\n"
            f"static int sp_cpu_suits_{n}(void) {{\n  static atomic_int known;\n"
            f"  if (!known) known = {export.finder}() ? -1 : 1;\n"
            "  return known > 0;\n}\n"
        )
        parts += [f.definition(f"sp_cpu_suits_{n}", export.threads) for f in export.functions]
    return "\n".join(parts)
