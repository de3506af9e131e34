"""Make a shared library that holds a cubin, so that the device needs no CUDA compiler."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen

from ..compiler import link_objects
from .toolchain import compile_cubin, find_compiler


def cuda_source(module: Any) -> str:
    return str(module.imports[0].inspect_source())


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _with_cubin(blob: bytes, source: bytes, cubin: bytes) -> bytes:
    """A CUDA module is stored last, as its kind and then: a format, its functions and its code."""
    kind = _sized(b"cuda")
    head, _, rest = blob.partition(kind)
    payload = rest[8:]
    if not payload.startswith(kind) or not payload.endswith(_sized(source)):
        raise RuntimeError("TVM stored a CUDA module in an unknown way.")
    functions = payload[len(kind) : -len(_sized(source))]
    return head + kind + _sized(_sized(b"cubin") + functions + _sized(cubin))


def save_library(
    module: Any, target: dict[str, Any], library: Path, portable: bool = False
) -> dict[str, int]:
    """Returns the kernels' resources. With no compiler the library holds the source instead."""
    blob = bytes(tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy())[8:]
    resources: dict[str, int] = {}
    if find_compiler():
        source = cuda_source(module)
        cubin = compile_cubin(source, target["arch"])
        blob, resources = _with_cubin(blob, source.encode(), cubin.code), cubin.resources
    host = target.get("host") or {"kind": "llvm"}
    triple = host.get("mtriple") or codegen.llvm_get_system_triple()
    device_code = tvm.get_global_func("codegen.codegen_blob")(
        bytearray(_sized(blob)), False, str(tvm.target.Target({**host, "mtriple": triple})), ""
    )
    link_objects([module, device_code], library, portable, host.get("mtriple"))
    return resources
