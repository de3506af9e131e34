"""Check arrays against a kernel's parameters, and hand them over without a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm_ffi

from measure.arrays import as_tensor, numpy_type

from ..definition.expr import Tensor
from ..definition.graph import Interface
from ..errors import ArgumentError, last_line
from ..lowering.tir import GPU_ALIGNMENT


class _Parameter:
    def __init__(self, tensor: Tensor, is_output: bool, device: str, remedy: str = "") -> None:
        self.tensor, self.is_output, self.device, self._remedy = tensor, is_output, device, remedy
        self.alignment = GPU_ALIGNMENT if device == "cuda" else numpy_type(tensor.dtype).itemsize
        self.dtype = numpy_type(tensor.dtype)
        self.bytes = tensor.size * self.dtype.itemsize

    def refuse(self, why: str) -> ArgumentError:
        return ArgumentError(f"The argument {self.tensor.name} {why}.")

    def accept(self, array: Any) -> Any:
        is_numpy = isinstance(array, np.ndarray) and self.device == "cpu"
        given = array if is_numpy else self._from_dlpack(array)
        if (given.dtype != self.dtype) if is_numpy else (str(given.dtype) != self.tensor.dtype):
            raise self.refuse(f"has the dtype {given.dtype}, but must have {self.tensor.dtype}")
        if tuple(given.shape) != self.tensor.shape:
            raise self.refuse(
                f"has the shape {tuple(given.shape)}, but must have {self.tensor.shape}"
                f"{self._remedy}"
            )
        if not (given.flags.c_contiguous if is_numpy else given.is_contiguous()):
            raise self.refuse(
                f"has the strides {tuple(given.strides)}, but must be contiguous and row-major"
            )
        if is_numpy and self.is_output and not given.flags.writeable:
            raise self.refuse("is an output, but is read-only")
        tensor = as_tensor(given) if is_numpy else given
        if tensor.data_ptr() % self.alignment:
            raise self.refuse(f"does not start at a multiple of {self.alignment} bytes")
        return tensor

    def _from_dlpack(self, array: Any) -> Any:
        if getattr(array, "requires_grad", False):
            if self.is_output:
                raise self.refuse("is an output, but requires a gradient")
            array = array.detach()
        if hasattr(array, "is_neg") and array.is_neg():
            raise self.refuse("is a lazily negated view. Call resolve_neg() on it")
        if not hasattr(array, "__dlpack__"):
            raise self.refuse(f"must be a NumPy, torch or DLPack array, not {type(array).__name__}")
        try:
            tensor = tvm_ffi.from_dlpack(array)
        except (BufferError, RuntimeError, ValueError, TypeError) as error:
            raise self.refuse(f"cannot be shared through DLPack: {last_line(error)}") from None
        if tensor.device.type != self.device:
            raise self.refuse(f"is on {tensor.device}, but the kernel runs on {self.device}")
        return tensor


class Signature:
    def __init__(
        self, definition: Interface, device: str, packed: Mapping[int, tuple[int, ...]]
    ) -> None:
        """`packed` has the shape of each argument that is taken as a pack."""
        self._unpacked = [
            _Parameter(t, definition.is_output(t), device) for t in definition.arguments
        ]
        self._parameters = [
            _Parameter(
                replace(t, shape=packed[n]), False, device, ". Pass what kernel.pack returns"
            )
            if n in packed
            else self._unpacked[n]
            for n, t in enumerate(definition.arguments)
        ]
        self._pairs = [
            (a, b)
            for a, output in enumerate(self._parameters)
            for b, other in enumerate(self._parameters)
            if output.is_output and (b < a or not other.is_output)
        ]

    def __str__(self) -> str:
        return ", ".join(
            f"{p.tensor.name}: {p.tensor.dtype}{list(p.tensor.shape)}" for p in self._parameters
        )

    def accept_unpacked(self, position: int, array: Any) -> Any:
        return self._unpacked[position].accept(array)

    def bind(self, arrays: Sequence[Any]) -> list[Any]:
        parameters = self._parameters
        if len(arrays) != len(parameters):
            raise ArgumentError(
                f"The kernel takes {len(parameters)} arrays, outputs included ({self}), "
                f"but got {len(arrays)}."
            )
        tensors = list(map(_Parameter.accept, parameters, arrays))
        starts = [tensor.data_ptr() for tensor in tensors]
        for a, b in self._pairs:
            if -parameters[a].bytes < starts[a] - starts[b] < parameters[b].bytes:
                raise parameters[a].refuse(
                    f"is an output, but overlaps {parameters[b].tensor.name}"
                )
        return tensors
