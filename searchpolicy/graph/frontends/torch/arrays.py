"""Copies between torch's tensors and NumPy's arrays, bfloat16 included."""

from __future__ import annotations

import numpy as np
import torch

from measure.arrays import numpy_type


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), numpy_type(type_name(tensor.dtype)))
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    raw: np.ndarray = flat.view(torch.uint8).numpy()
    return raw.view(numpy_type(type_name(tensor.dtype))).reshape(tuple(tensor.shape))
