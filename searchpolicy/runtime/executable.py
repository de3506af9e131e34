"""Executable: the one way to call, export and inspect kernels, programs, models and libraries."""

from __future__ import annotations

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import tvm
import tvm_ffi

from measure.arrays import aligned_empty, as_tensor
from measure.errors import machine_errors
from measure.outcome import Failure
from measure.paths import temporary_root
from searchpolicy import __version__
from searchpolicy.ir.schedule.layouts import layout_text
from searchpolicy.support.errors import (
    ArgumentError,
    UsageError,
    last_line,
    require_flag,
    require_type,
)
from searchpolicy.support.files import PathLike, drafting_library, require_library_name

from . import c_library, tvm_library
from .arrays import Parameter, as_torch, is_torch, readable
from .caches import Caches, CacheState, require_no_buffers, source_manifest
from .manifest import LayerFacts, Manifest, companion
from .object_code import ObjectCode
from .packs import note_pack
from .signature import USE_RUN, Literal, Signature
from .torch_op import define_operator

if TYPE_CHECKING:
    import torch

MADE_BY = f"searchpolicy {__version__}, TVM {tvm.__version__}"


class Executable(ABC):
    """Compiled code. Call it with every argument, outputs too, or `run` it on the inputs alone.

    It takes NumPy, torch and other DLPack arrays. A subclass says what the code is: its `manifest`,
    its `module` in this process, and its object files.
    """

    _literals: Mapping[int, Literal] = {}

    @property
    @abstractmethod
    def manifest(self) -> Manifest:
        """Its arguments, target and layers, as an exported library states them."""

    @property
    @abstractmethod
    def module(self) -> tvm.runtime.Module:
        """TVM's module, whose functions do not look for overlaps."""

    @abstractmethod
    def _object_code(self, name: str, folder: Path, standalone: bool) -> ObjectCode:
        """Compile it as the function `name`. New files go into `folder`."""

    # Calling

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self.manifest, self._literals)

    @cached_property
    def _function(self) -> tvm_ffi.Function:
        return self.module[self.manifest.function]

    def __call__(self, /, *arrays: object, **by_name: object) -> None:
        if by_name:
            raise ArgumentError(f"A call takes arrays by position, outputs included. {USE_RUN}")
        self._signature.call(self._function, arrays)

    def bind(self, *arrays: object) -> Callable[[], None]:
        """Check the arguments once. The result makes the call on them, with less overhead."""
        return self._signature.bind(self._function, arrays)

    def run(self, /, *inputs: object, **inputs_by_name: object) -> list[Any]:
        """Return the outputs as new arrays: torch's if any input is, and otherwise NumPy's.

        Inputs may have any strides. A constant is either what `pack` returned, or the raw array,
        which is then packed in every call. An input that a model changes is changed in place.

        If a decoder's pasts are left out, it goes on from `default_state`, and returns no presents.
        """
        if caches := self._caches:
            if caches.are_passed(inputs, inputs_by_name):
                return caches.run(inputs, inputs_by_name)
            return self.default_state.run(*inputs, **inputs_by_name)
        signature = self._signature
        signature.sizes.require_in_inputs()
        given = signature.match_inputs(inputs, inputs_by_name)
        sizes = signature.sizes.read(given)
        for n, _ in signature.forms:
            pack = signature.arguments[n].pack
            if pack and tuple(getattr(given[n], "shape", ())) != pack.shape:
                given[n] = self._pack(n, readable(given[n], signature.device))
        return signature.run(self._function, given, sizes)

    # State

    @cached_property
    def _caches(self) -> Caches | None:
        manifest = self.manifest
        return Caches(manifest, self._literals, self._function) if manifest.caches else None

    def _required_caches(self) -> Caches:
        if not self._caches:
            raise UsageError(
                "The model has no cache: no input whose length varies comes back with new "
                "positions after it."
            )
        return self._caches

    @property
    def default_state(self) -> CacheState:
        """The keys and values that a decoder's `run` goes on from, if it is passed no pasts."""
        if not (state := vars(self).get("_default_state")):  # Of two threads, the first sets it.
            state = vars(self).setdefault("_default_state", CacheState(self._required_caches()))
        return cast(CacheState, state)

    def new_state(self) -> CacheState:
        """An empty cache for another sequence, with a `run` of its own."""
        require_no_buffers(self.manifest)
        return CacheState(self._required_caches())

    def reset(self) -> None:
        """Put the state, if there is any, back to its first values, and empty `default_state`."""
        if self.manifest.state:
            self.module[companion(self.manifest.function, "reset")]()
        if self.manifest.caches:
            self.default_state.reset()

    @property
    def layers(self) -> Sequence[LayerFacts]:
        """What `inspect` tells of each layer."""
        return [facts.copy() for facts in self.manifest.layers]

    # Constants

    @property
    def packed_shapes(self) -> dict[int, tuple[int, ...]]:
        """By position, the shape of each argument that is taken as `pack` returns it."""
        return {n: a.pack.shape for n, a in enumerate(self.manifest.arguments) if a.pack}

    @property
    def layouts(self) -> dict[str, str]:
        """Each constant's layout by name. As another task's `constants`, they pin its own."""
        found = {}
        for argument in (a for a in self.manifest.arguments if a.constant):
            layout = argument.pack.layout if argument.pack else layout_text(())
            if not layout:
                raise UsageError(f"The pack of {argument.name} suits only this schedule's loops.")
            found[argument.name] = layout
        return found

    def pack(self, array: object, name: str | None = None) -> Any:
        """Return a constant input as a call takes it. With several constants, give its `name`.

        It is a NumPy array, but for a bfloat16 tensor of torch, which takes no such array.
        """
        known = {a.name: n for n, a in enumerate(self.manifest.arguments) if a.constant}
        name = next(iter(known)) if name is None and len(known) == 1 else name
        if not isinstance(name, str) or name not in known:
            fault = "pack needs a name" if name is None else f"{name!r} is not a constant"
            listed = ", ".join(known) or "none. Name some with constants="
            raise UsageError(f"{fault}. The kernel's constants are: {listed}.")
        return self._pack(known[name], array)

    def _pack(self, position: int, array: object) -> object:
        argument = self.manifest.arguments[position]
        tensor = Parameter(argument, argument.shape, self._signature.device).accept(array)
        if not argument.pack:
            return array
        packed = aligned_empty(argument.pack.shape, argument.dtype)
        try:
            self._packer(position)(tensor, as_tensor(packed))
        except IndexError as error:
            raise ArgumentError(last_line(error)) from None
        note_pack(packed, argument.name, argument.form)
        if is_torch(array) and argument.dtype == "bfloat16":
            return as_torch(packed)
        return packed

    def _packer(self, position: int) -> tvm_ffi.Function:
        return self.module[self.manifest.packer(position)]

    # Shipping

    def as_torch_op(self, name: str | None = None) -> torch._ops.OpOverload:
        """Define the operator `torch.ops.searchpolicy.NAME`, from the inputs to new tensors.

        A decoder's takes the pasts and returns the presents, which it must copy in each call.
        """
        source = source_manifest(self.manifest)
        changed = [argument for argument in source.arguments if argument.changed]
        if names := [array.name for array in (*changed, *self.manifest.state)]:
            raise UsageError(
                f"The model changes {', '.join(names):.200}, which an operator must not: "
                "torch.compile may drop or merge its calls. Call the model itself, or take the "
                "old value as an input and return the new one."
            )
        if self.manifest.caches:
            caches = Caches(self.manifest, self._literals, self.on_torchs_threads())
            return define_operator(name, Signature(source, {}), None, lambda: caches.fill)
        return define_operator(name, self._signature, self._code_identity, self.on_torchs_threads)

    @property
    def _code_identity(self) -> object:
        """Plain data that is equal only for executables that compute the same, if that is known."""
        return None

    def on_torchs_threads(self) -> tvm_ffi.Function:
        """Its function as `module` has it, but on as many threads as torch is set to use."""
        name = companion(self.manifest.function, tvm_library.ON_OPENMP)
        return self.module[name] if self.module.implements_function(name) else self._function

    def portable(self, standalone: bool = False) -> Executable:
        """Return it, or its equal with other tactics wherever one works only on this host."""
        return self

    @machine_errors()
    def export(
        self, path: PathLike, name: str = "main", standalone: bool = False, host_only: bool = False
    ) -> Path | None:
        """Write a shared library with the function `name`, for `load_library` or TVM's runtime.

        A `standalone` one is plain C, and the path of its header is returned. With `host_only`,
        tactics that work only on this host are kept.
        """
        require_library_name(path)
        require_type("name", name, str, "a string")
        require_flag("standalone", standalone)
        require_flag("host_only", host_only)
        name = exported_name(path, name, standalone)
        exported = self if host_only else self.portable(standalone)
        if standalone:
            return c_library.export(path, {name: exported._object_code}, name)
        with drafting_library(path) as draft:
            exported._write_library(draft, name)
        return None

    def _write_library(self, library: Path, name: str) -> None:
        with tempfile.TemporaryDirectory(dir=temporary_root()) as folder:
            try:
                tvm_library.link(self._object_code(name, Path(folder), False), library)
            except Failure as failure:  # Of CUDA's compiler.
                raise RuntimeError(str(failure)) from None


def exported_name(path: PathLike, name: str, standalone: bool) -> str:
    """The name that an export gives its function. Raises UsageError if it cannot have that."""
    if standalone:
        name = c_library.library_stem(path) if name == "main" else name
        c_library.require_names(path, [name], name)
    elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
        raise UsageError(f"A function's name is letters, digits and underscores, not {name!r}.")
    return name


@machine_errors()
def export(path: PathLike, kernels: Mapping[str, Executable]) -> Path:
    """Write one plain C library with each kernel, program or model under its name.

    Returns the path of its header.
    """
    if not (isinstance(kernels, Mapping) and kernels) or not all(
        isinstance(kernel, Executable) for kernel in kernels.values()
    ):
        raise UsageError(
            "export takes a path, and a dict of kernels, programs or models by their functions' "
            "names."
        )
    require_library_name(path)
    c_library.require_names(path, [*kernels], prefix := c_library.library_stem(path))
    sources = {name: kernel.portable(True)._object_code for name, kernel in kernels.items()}
    return c_library.export(path, sources, prefix)
