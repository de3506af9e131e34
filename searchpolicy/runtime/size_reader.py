"""SizeReader: find a call's sizes from the shapes of its arrays, and refuse any that are wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from searchpolicy.support.errors import ArgumentError, UsageError

from .extents import TOLD, Reading, evaluate, formula_text, possible_readings
from .manifest import Argument, Manifest

Sizes = dict[str, int]
Arrays = Sequence[object] | Mapping[int, object]  # By position.


class SizeReader:
    """Reads the sizes of a manifest from arrays that are given for these `arguments`."""

    def __init__(self, manifest: Manifest, arguments: Sequence[Argument]) -> None:
        self._arguments, self._ranges, self._caps = arguments, manifest.sizes, manifest.caps
        self.readings = possible_readings(arguments, self._ranges)
        told = {r.size for r in self.readings if not arguments[r.argument].output}
        self.not_in_inputs = [size for size in self._ranges if size not in told]

    def require_in_inputs(self) -> None:
        """Raise UsageError unless the outputs' shapes follow from those of the inputs."""
        if self.not_in_inputs:
            raise UsageError(
                f"No input's shape tells the size {self.not_in_inputs[0]}, so no output can be "
                "made."
            )

    def _shape(self, position: int, arrays: Arrays) -> tuple[int, ...]:
        """What is no array counts as the largest one, and is refused later."""
        return tuple(getattr(arrays[position], "shape", self._arguments[position].shape))

    def _seen(self, position: int, arrays: Arrays) -> str:
        name = self._arguments[position].name
        return f"The argument {name} has the shape {self._shape(position, arrays)}"

    def read(self, arrays: Arrays) -> Sizes:
        """The sizes. Only the dimensions that tell them are looked at."""
        sizes: Sizes = {}
        for reading in self.readings:
            size, position, dimension, formula = reading
            shape, extents = self._shape(position, arrays), self._arguments[position].extents
            if len(shape) != len(extents):
                wanted = ", ".join(map(formula_text, extents))
                raise ArgumentError(f"{self._seen(position, arrays)}, but must have ({wanted}).")
            value = int(shape[dimension])
            if formula != TOLD:
                (value,) = evaluate([formula], {**sizes, TOLD: value})
            low, high = self._ranges[size]
            if not low <= value <= high:
                raise self._out_of_range(reading, value, arrays)
            sizes[size] = value
        for cap in self._caps:
            if sum(map(sizes.__getitem__, cap.sizes)) > cap.most:
                tellers = {r.argument: None for r in self.readings if r.size in cap.sizes}
                values = " + ".join(str(sizes[size]) for size in cap.sizes)
                seen = ". ".join(self._seen(position, arrays) for position in tellers)
                raise ArgumentError(f"{cap.requirement}, but is {values}. {seen}.")
        return sizes

    def _out_of_range(self, reading: Reading, value: int, arrays: Arrays) -> ArgumentError:
        seen, (low, high) = self._seen(reading.argument, arrays), self._ranges[reading.size]
        if reading.formula != TOLD:
            extent = formula_text(self._arguments[reading.argument].extents[reading.dimension])
            seen += f". Its dimension {reading.dimension} is {extent}, so {reading.size} is {value}"
        return ArgumentError(f"{seen}, but {reading.size} must be from {low} to {high}.")


def at_sizes(sizes: Mapping[str, int]) -> str:
    """Words that end a message about a shape."""
    values = [f"{name} is {value}" for name, value in sizes.items()]
    return f", as {', '.join(values[:-1])}{' and ' if values[1:] else ''}{values[-1]}"
