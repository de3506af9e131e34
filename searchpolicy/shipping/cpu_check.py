"""The C test of whether a CPU has the instructions that a kernel may use."""

from __future__ import annotations

from tvm.target import codegen

from measure import host

from ..errors import UsageError
from ..target import Target, architecture

_A, _B, _C, _D = range(4)
_EXTENDED = 0x80000001
# Those that LLVM picks by itself, with their leaf, subleaf, register and bit in `cpuid`.
_X86 = {
    "sse3": (1, 0, _C, 0), "ssse3": (1, 0, _C, 9), "fma": (1, 0, _C, 12), "sse4.1": (1, 0, _C, 19),
    "sse4.2": (1, 0, _C, 20), "movbe": (1, 0, _C, 22), "popcnt": (1, 0, _C, 23),
    "avx": (1, 0, _C, 28), "f16c": (1, 0, _C, 29), "bmi": (7, 0, _B, 3), "avx2": (7, 0, _B, 5),
    "bmi2": (7, 0, _B, 8), "avx512f": (7, 0, _B, 16), "avx512dq": (7, 0, _B, 17),
    "avx512ifma": (7, 0, _B, 21), "avx512cd": (7, 0, _B, 28), "avx512bw": (7, 0, _B, 30),
    "avx512vl": (7, 0, _B, 31), "avx512vbmi": (7, 0, _C, 1), "avx512vbmi2": (7, 0, _C, 6),
    "gfni": (7, 0, _C, 8), "avx512vnni": (7, 0, _C, 11), "avx512bitalg": (7, 0, _C, 12),
    "avx512vpopcntdq": (7, 0, _C, 14), "avx512fp16": (7, 0, _D, 23), "avxvnni": (7, 1, _A, 4),
    "avx512bf16": (7, 1, _A, 5), "avxifma": (7, 1, _A, 23), "avxvnniint8": (7, 1, _D, 4),
    "avxneconvert": (7, 1, _D, 5), "avx10.1": (7, 1, _D, 19), "egpr": (7, 1, _D, 21),
    "lzcnt": (_EXTENDED, 0, _C, 5), "sse4a": (_EXTENDED, 0, _C, 6), "xop": (_EXTENDED, 0, _C, 11),
    "fma4": (_EXTENDED, 0, _C, 16), "tbm": (_EXTENDED, 0, _C, 21),
}  # fmt: skip
_SAVED_STATES = {"avx": 0x6, "avx512f": 0xE6}
_LINUX_NAMES = {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "sse4.1": "sse41", "sse4.2": "sse42"}
# With their word of capabilities, and their bit in it.
_ARM = {
    "fullfp16": ("", 10), "rdm": ("", 12), "sha3": ("", 17), "dotprod": ("", 20), "sve": ("", 22),
    "fp16fml": ("", 23), "sve2": ("2", 1), "i8mm": ("2", 13), "bf16": ("2", 14),
}  # fmt: skip


def needed_features(target: Target) -> list[str]:
    known = _X86 if architecture(target) == "x86_64" else _ARM
    if architecture(target) not in ("x86_64", "aarch64"):
        raise UsageError(f"A plain C library is for x86-64 or aarch64, not {architecture(target)}.")
    needed = [name for name in known if codegen.target_has_features(name, target)]
    if known is _X86 and Target("llvm").matches(target.text) and host.cpu_flags():
        # A virtual machine may hide some of its model's, and yet the kernel has run here.
        return [name for name in needed if _LINUX_NAMES.get(name, name) in host.cpu_flags()]
    return needed


def cpu_test(target: Target) -> str:
    needed = needed_features(target)
    if architecture(target) == "aarch64":
        tests = ["(getauxval(AT_HWCAP{}) >> {} & 1)".format(*_ARM[name]) for name in needed]
    else:
        tests = ["sp_cpuid({:#x}, {}, {}, {})".format(*_X86[name]) for name in needed]
        tests += [f"sp_saves({mask:#x})" for name, mask in _SAVED_STATES.items() if name in needed]
    return " && ".join(tests) or "1"
