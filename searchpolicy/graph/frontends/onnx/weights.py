"""Keep an ONNX model's large weights out of its protobuf, in one copy that all their users share.

A protobuf stops at 2 GiB, and each reading, copying or serialising of it copies its data. So a
large tensor is left there as external data, whose location is a random name for our bytes.
"""

from __future__ import annotations

import copy
import math
import mmap
import uuid
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import onnx

    Message: TypeAlias = onnx.ModelProto | onnx.GraphProto | onnx.TensorProto

LARGEST_PROTOBUF = 2**31 - 1
_LEAST_APART = 1 << 14  # Smaller tensors may be shapes, which ONNX's inference wants to read.
# A smaller file is read, as that costs little, and the user may then rewrite it.
_LEAST_MAPPED = 1 << 28
_held = weakref.WeakValueDictionary[str, np.ndarray]()


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(part)


def _location(tensor: onnx.TensorProto) -> str:
    entries = tensor.external_data if tensor.data_location == tensor.EXTERNAL else ()
    return {entry.key: entry.value for entry in entries}.get("location", "")


def unread_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The tensors, anywhere in a model, whose data lie in a file that was not read."""
    return (tensor for tensor in _external_tensors(model) if _location(tensor) not in _held)


def held_bytes(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """By location, the bytes of each weight that was set apart. They last while they are held."""
    return {name: _held[name] for name in map(_location, model.graph.initializer) if name in _held}


class _Folder:
    """The files beside a model. Its text may name only what is in its folder.

    A symbolic link there is followed, which `onnx.load` refuses to do: the Hugging Face cache, DVC
    and git-annex keep files that way.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._mapped = path, dict[Path, mmap.mmap]()

    def bytes_of(self, tensor: onnx.TensorProto) -> np.ndarray:
        facts = {entry.key: entry.value for entry in tensor.external_data}
        name = PurePosixPath(facts.get("location", ""))
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"{str(name)!r:.200} is outside the model's folder")
        if not (path := self._path / name).is_file():
            raise ValueError(f"there is no file {str(path)!r:.400}")
        size, start = path.stat().st_size, int(facts.get("offset", 0))
        length = int(facts.get("length", size - start))
        if not 0 <= start <= start + length <= size:
            raise ValueError(f"{str(name)!r:.200} is too short to hold {tensor.name!r:.80}")
        if size < _LEAST_MAPPED or start % _item_size(tensor):
            return np.fromfile(path, np.uint8, length, offset=start)
        if path not in self._mapped:
            with path.open("rb") as file:
                self._mapped[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._mapped[path], np.uint8, length, start)


def _numpy_type(tensor: onnx.TensorProto) -> np.dtype | None:
    from onnx.helper import tensor_dtype_to_np_dtype

    try:
        return np.dtype(tensor_dtype_to_np_dtype(tensor.data_type))
    except KeyError:
        return None


def _item_size(tensor: onnx.TensorProto) -> int:
    return dtype.itemsize if (dtype := _numpy_type(tensor)) is not None else 1


def _copy_fields(source: Message, target: Message, *left_out: str) -> None:
    """Copy a message but for some fields, which are not even read."""
    for field in (each for each in source.DESCRIPTOR.fields if each.name not in left_out):
        place = getattr(target, field.name)
        if hasattr(place, "extend"):
            place.extend(getattr(source, field.name))
        elif source.HasField(field.name) and field.message_type:
            place.CopyFrom(getattr(source, field.name))
        elif source.HasField(field.name):
            with suppress(ValueError):  # Such as a comment that is not UTF-8.
                setattr(target, field.name, getattr(source, field.name))


def _put_inside(tensor: onnx.TensorProto, data: np.ndarray) -> None:
    tensor.raw_data = data.tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _hold(stub: onnx.TensorProto, data: np.ndarray) -> str:
    """Make these bytes the data of a tensor that has none. Returns their location."""
    name = uuid.uuid4().hex
    stub.data_location, data.flags.writeable, _held[name] = stub.EXTERNAL, False, data
    stub.external_data.add(key="location", value=name)
    stub.external_data.add(key="length", value=str(data.size))
    return name


def with_arrays(
    model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]
) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """A copy with other values for these float weights, and bytes that the caller must keep."""
    new, held = copy.deepcopy(model), []
    for tensor in (tensor for tensor in new.graph.initializer if tensor.name in arrays):
        for field in ("raw_data", "float_data", "external_data"):
            tensor.ClearField(field)
        held.append(arrays[tensor.name].reshape(-1).view(np.uint8))
        _hold(tensor, held[-1])
    return new, held


def set_apart(
    model: onnx.ModelProto, folder: Path | None = None
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return a copy without its large weights, and their `held_bytes`, which the caller must keep.

    With a `folder`, the weights in other files are taken too. Raises ValueError or OSError.
    """
    light, held, files = type(model)(), {}, folder and _Folder(folder)
    _copy_fields(model, light, "graph")
    _copy_fields(model.graph, light.graph, "initializer")
    for tensor in model.graph.initializer:
        if tensor.data_location != tensor.EXTERNAL:
            data = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            data = files.bytes_of(tensor) if files else np.empty(0, np.uint8)
        if data.size < _LEAST_APART:
            light.graph.initializer.add().CopyFrom(tensor)
            continue
        _copy_fields(tensor, stub := light.graph.initializer.add(), "raw_data", "external_data")
        held[_hold(stub, data)] = data
    left = LARGEST_PROTOBUF - light.ByteSize()
    for tensor in unread_tensors(light) if files else ():
        assert files
        if (left := left - (data := files.bytes_of(tensor)).size) < 0:
            raise ValueError("those of its nodes and branches take over 2 GiB, the limit")
        _put_inside(tensor, data)
    return light, held


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    """A tensor's data. That of one which was set apart is no copy, unless it must be unpacked."""
    from onnx.numpy_helper import to_array

    if (data := _held.get(_location(tensor))) is None:
        return to_array(tensor)
    dtype = _numpy_type(tensor)
    if dtype is not None and data.size == math.prod(tensor.dims) * dtype.itemsize:
        return data.view(dtype).reshape(tensor.dims)
    _put_inside(whole := copy.deepcopy(tensor), data)
    return to_array(whole)


def with_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that has its weights inside again, and so may be too large to serialise."""
    whole = copy.deepcopy(model)
    for tensor in whole.graph.initializer:
        if (data := _held.get(_location(tensor))) is not None:
            _put_inside(tensor, data)
    return whole
