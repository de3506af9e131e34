"""The C functions that check their sizes and arrays, and call a kernel or a packer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import get_args, get_type_hints

import msgspec
import tvm_ffi

from measure.parts import symbol
from searchpolicy.ir.definition.expr import is_float, itemsize
from searchpolicy.support.formatting import counted

from .c_names import parameter_names
from .extents import IN_C, evaluate, formula_text, sizes_in
from .manifest import Argument, Extent, Formula, Manifest

_TYPES = {
    "float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t",
    "bool": "uint8_t",
}  # fmt: skip
_AS_FORMULAS = {op: partial(Formula, op) for op in get_args(get_type_hints(Formula)["op"])}


@dataclass(frozen=True)
class Parameter:
    """It has its `name` in the header alone. The source calls it `variable`, which is ours."""

    kind: str
    name: str
    variable: str


@dataclass(frozen=True)
class Function:
    """`about` is the lines of its comment. A `guarded` one first tests the CPU and the file."""

    name: str
    about: Sequence[str]
    parameters: Sequence[Parameter]
    body: Sequence[str]
    macros: Mapping[str, object] = field(default_factory=dict)
    result: str = "int"
    guarded: bool = True

    def _prototype(self, names: Sequence[str]) -> str:
        parameters = (f"{p.kind} {name}" for p, name in zip(self.parameters, names, strict=True))
        return f"{self.result} {self.name}({', '.join(parameters) or 'void'})"

    def declaration(self) -> str:
        macros = "".join(f"#define {name} {value}\n" for name, value in self.macros.items())
        prototype = self._prototype([parameter.name for parameter in self.parameters])
        return "{}/* {} */\n{};\n".format(macros, "\n   ".join(self.about), prototype)

    def definition(self, obstacle: str) -> str:
        """`obstacle` is the function that gives a status if no kernel can run."""
        guard = [f"if ({obstacle}()) return {obstacle}();"] if self.guarded else []
        prototype = self._prototype([parameter.variable for parameter in self.parameters])
        return "\n  ".join([f"{prototype} {{", *guard, *self.body]) + "\n}\n"


def _in_order_of_use(manifest: Manifest) -> dict[str, tuple[int, int]]:
    """The sizes as the arguments' shapes name them, so that no order of flags changes a call."""
    extents = (extent for argument in manifest.arguments for extent in argument.extents)
    used = [size for extent in extents for size in sorted(sizes_in(extent))]
    return {size: manifest.sizes[size] for size in (*used, *sorted(manifest.sizes))}


class Call:
    """The parts of a C function that takes these arrays, and these sizes."""

    def __init__(self, arrays: Sequence[Argument], manifest: Manifest | None = None) -> None:
        self.arrays, self.manifest = arrays, manifest
        self.ranges = _in_order_of_use(manifest) if manifest else {}
        self.caps = manifest.caps if manifest else ()
        *names, self.spare_name = parameter_names(
            [*(array.name for array in arrays), *self.ranges, "state"]
        )
        self.names = names[: len(arrays)]
        self.size_names = dict(zip(self.ranges, names[len(arrays) :], strict=True))
        self.variables = {size: f"sp_size_{n}" for n, size in enumerate(self.ranges)}

    def parameters(self, hidden: Collection[int | str] = ()) -> list[Parameter]:
        """The arrays and then the sizes, but for those whose position or name is `hidden`."""
        arrays = [
            Parameter(_pointer_type(array), self.names[n], f"sp_{n}")
            for n, array in enumerate(self.arrays)
            if n not in hidden
        ]
        sizes = (size for size in self.ranges if size not in hidden)
        return arrays + [Parameter("int64_t", self.size_names[s], self.variables[s]) for s in sizes]

    def text(self, *extents: Extent) -> str:
        """Extents as the header's comments have them."""
        return ", ".join(map(formula_text, evaluate(extents, self.size_names, _AS_FORMULAS)))

    def code(self, *extents: Extent) -> str:
        """Extents as a list of C's expressions, which may not be empty."""
        return ", ".join(map(str, evaluate(extents, self.variables, IN_C))) or "1"

    def described(self, position: int, note: str | None = None) -> str:
        """A line about an array. A `note` takes the place of its shape."""
        array = self.arrays[position]
        shape = f"{array.dtype}[{self.text(*array.taken)}]"
        if is_float(array.dtype) and itemsize(array.dtype) == 2:
            shape += ", as its bits"
        role = "output" if array.output else "changed in place" if array.changed else "input"
        return f"  {self.names[position]}: {role}, {note or shape}"

    def described_sizes(self, notes: Mapping[str, str]) -> list[str]:
        lines = [
            f"  {self.size_names[size]}: {notes.get(size, '')}from {low} to {high}"
            for size, (low, high) in self.ranges.items()
        ]
        sums = ((" + ".join(map(self.text, cap.sizes)), cap.most) for cap in self.caps)
        return lines + [f"  {total}: at most {most}" for total, most in sums]

    def limits(self, function: str) -> dict[str, object]:
        """A macro for each end of a size's range, and for each cap."""
        words = dict(zip(self.ranges, parameter_names(self.ranges), strict=True))
        macros: dict[str, int] = {}
        for size, (low, high) in self.ranges.items():
            macros |= {f"{words[size]}_min": low, f"{words[size]}_max": high}
        for cap in self.caps:
            macros["_plus_".join(words[size] for size in cap.sizes) + "_max"] = cap.most
        return {f"{function}_{name}".upper(): value for name, value in macros.items()}

    def size_checks(self, refusal: str) -> list[str]:
        """Statements that return `refusal`. Sums are taken only of sizes that are in range."""
        faults = [
            f"{self.variables[size]} < {low} || {self.variables[size]} > {high}"
            for size, (low, high) in self.ranges.items()
        ]
        faults += [f"{' + '.join(map(self.code, cap.sizes))} > {cap.most}" for cap in self.caps]
        return [f"if ({fault}) return {refusal};" for fault in faults]

    def array_list(self, hidden: Collection[int | str] = ()) -> list[str]:
        """The statement that defines `sp_arrays`. Those that are `hidden` have no memory yet."""
        lines = ["struct sp_array sp_arrays[] = {"]
        for n, array in enumerate(self.arrays):
            kind = f"{int(tvm_ffi.dtype(array.dtype).type_code)}, {itemsize(array.dtype)}"
            data = "NULL" if n in hidden else f"sp_{n}"
            facts = f"{data}, {int(array.is_written)}, {kind}, {len(array.taken)}"
            lines.append(f"  {{{facts}, (int64_t[]){{{self.code(*array.taken)}}}}},")
        return [*lines, "};"]

    def body(self, callee: str | None, threads: int) -> list[str]:
        """With no `callee`, which is a TVM function, it copies its first array into its second."""
        kernel = symbol(callee) if callee else "NULL"
        return [
            *([f"extern sp_kernel {kernel};"] if callee else []),
            *self.size_checks("SP_BAD_SIZE"),
            *self.array_list(),
            f"return sp_call({kernel}, {threads}, sp_arrays, {len(self.arrays)});",
        ]


def _pointer_type(array: Argument) -> str:
    return f"{'' if array.is_written else 'const '}{_TYPES.get(array.dtype, f'{array.dtype}_t')}*"


def entry_point(name: str, manifest: Manifest) -> Function:
    """The function that takes every argument, and every size."""
    call, threads = Call(manifest.arguments, manifest), counted(manifest.threads, "thread")
    about = f"Tuned for {manifest.target}, and {threads}.".replace("*/", "")
    lines = [
        call.described(n, f"as {name}_pack_{call.names[n]} leaves it" if array.constant else None)
        for n, array in enumerate(call.arrays)
    ]
    for cache in manifest.caches:
        lines[cache.argument] += f", with {call.text(cache.length)} rows filled"
    if manifest.caches:
        about += " It writes the rest of each cache's rows."
    lines += call.described_sizes({})
    body = call.body(manifest.function, manifest.threads)
    return Function(name, [about, *lines], call.parameters(), body, call.limits(name))


def packers(name: str, manifest: Manifest) -> list[Function]:
    names = Call(manifest.arguments).names
    constants = (n for n, argument in enumerate(manifest.arguments) if argument.constant)
    return [_packer(f"{name}_pack_{names[n]}", manifest, n, names[n]) for n in constants]


def _packer(name: str, manifest: Manifest, position: int, parameter: str) -> Function:
    constant, upper = manifest.arguments[position], name.upper()
    pack = constant.pack
    about = f"Packs {parameter}, once for all calls."
    size = prod(pack.shape if pack else constant.shape) * itemsize(constant.dtype)
    macros: dict[str, object] = {f"{upper}_BYTES": size}
    if layout := pack.layout if pack else "plain":
        about += f" Kernels with the layout {layout} can share the pack."
        macros[f"{upper}_LAYOUT"] = f'"{layout}"'
    raw = msgspec.structs.replace(constant.unpacked(), name=parameter)
    call = Call([raw, msgspec.structs.replace(constant, name="pack", output=True)])
    lines = [call.described(0), call.described(1, f"of {upper}_BYTES bytes, best aligned to 64")]
    body = call.body(manifest.packer(position) if pack else None, manifest.threads)
    return Function(name, [about, *lines], call.parameters(), body, macros)
