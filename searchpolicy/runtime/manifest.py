"""What an executable says about itself: its arguments, target and layers.

A library holds this as JSON. Reading it loads no code, and needs no TVM.
"""

from __future__ import annotations

import json
import mmap
from typing import Any, Literal, TypedDict

import msgspec

from searchpolicy.support.errors import UsageError
from searchpolicy.support.files import PathLike, file_errors, path_text

VERSION = 3  # Version 1 described only programs, whose function was always `main`.
SYMBOL = "searchpolicy_manifest"
_START = b'{"format": "searchpolicy library", '


class NoManifest(UsageError):
    """The file cannot be read, or does not describe itself."""


class Formula(msgspec.Struct, frozen=True, array_like=True):
    """An extent that follows from the sizes that vary, such as `["add", "T", 2]`."""

    op: Literal["add", "sub", "mul", "floordiv", "floormod", "min", "max"]
    left: Extent
    right: Extent


Extent = int | str | Formula  # A string is the name of a size that varies.


class Array(msgspec.Struct, frozen=True):
    """The name, shape and type of a tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str


class Pack(msgspec.Struct, frozen=True):
    """How a constant is taken once it is packed.

    `layout` is None if the pack suits only one schedule's loops. `digest` then tells which.
    """

    shape: tuple[int, ...]
    layout: str | None
    digest: str = ""


class Argument(Array, frozen=True, omit_defaults=True):
    """An array that the caller passes. If it has `extents`, then `shape` is the largest."""

    output: bool
    changed: bool = False  # An input that a call changes in place.
    extents: tuple[Extent, ...] = ()
    constant: bool = False
    pack: Pack | None = None

    @property
    def is_written(self) -> bool:
        return self.output or self.changed

    @property
    def taken(self) -> tuple[Extent, ...]:
        """The shape that a call takes, which for a packed constant is the pack's."""
        return self.pack.shape if self.pack else self.extents or self.shape

    @property
    def form(self) -> str:
        """Of a constant, words that are equal where kernels can share it."""
        if not self.pack:
            return "unpacked"
        return f"in the layout {self.pack.layout or f'of the loops {self.pack.digest}'}"

    def unpacked(self) -> Argument:
        return msgspec.structs.replace(self, pack=None)


class Cap(msgspec.Struct, frozen=True):
    """The `most` that some sizes may add up to."""

    sizes: tuple[str, ...]
    most: int

    @property
    def requirement(self) -> str:
        return f"{' + '.join(self.sizes)} must be at most {self.most}"


class CacheFacts(msgspec.Struct, frozen=True):
    """An `argument` whose first `length` rows the caller has filled. A call writes the rest.

    The source model has those rows as an input, and all of them as the output `present`, each with
    the rows along `axis`. `position` is that output's among the source's inputs and outputs.
    """

    argument: int
    length: Extent
    axis: int
    present: str
    position: int


class LayerFacts(TypedDict):
    """One row of `inspect`. A lone kernel is in no timing cache, so it has no key and no hash."""

    layer: str
    key: str | None
    hash: str | None
    kernel: str
    backend: str
    seconds: float | None
    estimate_s: float | None
    scratch_bytes: int | None
    code: str
    check: str
    measured: bool
    estimate: bool
    symbol: str
    shapes: str


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Describes the entry point `function`. `sizes` has the range of each size that varies."""

    made_by: str
    function: str = "main"
    target: str
    threads: int
    portable: bool
    arguments: tuple[Argument, ...]
    sizes: dict[str, tuple[int, int]] = {}
    caps: tuple[Cap, ...] = ()
    caches: tuple[CacheFacts, ...] = ()
    state: tuple[Array, ...] = ()
    layers: tuple[LayerFacts, ...]

    @property
    def version(self) -> int:
        """The first version that can say all this, so that older releases open what they can."""
        told = {extent for argument in self.arguments for extent in argument.extents}
        return 3 if self.caps or self.caches or not told.issuperset(self.sizes) else 2

    def renamed(self, function: str) -> Manifest:
        return msgspec.structs.replace(self, function=function)

    def packer(self, position: int) -> str:
        """The name of the function that packs the constant at `position`."""
        return f"{self.function}_pack_{position}"

    def fields(self, *names: str) -> dict[str, Any]:
        """Some of its fields as plain data, for `--json`."""
        return {name: as_plain(getattr(self, name)) for name in names}

    def encode(self) -> bytes:
        """Return it as a C string of JSON."""
        text = json.dumps({"version": self.version, **as_plain(self)})
        return _START + text.encode()[1:] + b"\0"


def as_plain(value: object) -> Any:
    """Turn structures into plain data, even if they hold NumPy's scalars or TVM's strings."""
    return msgspec.to_builtins(value, enc_hook=lambda x: str(x) if isinstance(x, str) else x.item())


def companion(function: str, role: str) -> str:
    """Name a function that goes with an entry point, such as `reset` or `encoder_reset`."""
    return role if function == "main" else f"{function}_{role}"


def _manifest_text(name: str) -> bytes:
    with file_errors(NoManifest, "read", name), open(name, "rb") as file:
        if file.read(4) != b"\x7fELF":
            raise NoManifest(f"{name} is not a shared library. Give what `build` wrote.")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if (start := data.find(_START)) >= 0:
                return data[start : data.find(b"\0", start)]
    raise NoManifest(
        f"{name} does not describe itself: it is plain C, or a kernel that an earlier release "
        "exported, or it was not made by searchpolicy. Export it again, for TVM's runtime."
    )


def read_manifest(library: PathLike) -> Manifest:
    """Read the manifest out of a library's file."""
    text = _manifest_text(name := path_text(library))
    try:
        fields = json.loads(text)
        if fields["version"] <= VERSION:
            return msgspec.convert(fields, Manifest)
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
        raise UsageError(f"The list of layers in {name} is damaged. Build it again.") from None
    raise UsageError(f"{name} was made by a newer searchpolicy. Upgrade this one.")


def inspect(library: PathLike) -> list[LayerFacts]:
    """Tell which kernel each layer of an exported library uses, without loading it."""
    return list(read_manifest(library).layers)
