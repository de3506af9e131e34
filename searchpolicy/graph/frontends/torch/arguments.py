"""A program's arguments: its weights, its caller's tensors, and plain Python values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from searchpolicy.ir.definition.dims import Dim, Extent, shape_at, value_at
from searchpolicy.ir.definition.sizing import Point, Sizing
from searchpolicy.runtime.signature import Literal
from searchpolicy.support.errors import DefinitionError, UsageError

from .captured import Captured, Declared, Named, formula_of
from .sizes import Shapes, Sizes
from .symbols import Symbols

Samples = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor that the program takes, with its `fake` for tracing.

    The program holds those that have a `tensor`. The caller's have their memory in `order`.
    """

    name: str
    shape: tuple[Extent, ...]
    fake: torch.Tensor
    tensor: torch.Tensor | None = None
    order: Sequence[int] = ()

    @property
    def is_held(self) -> bool:
        return self.tensor is not None

    def empty(self, point: Point) -> torch.Tensor:
        """Room for its values in a call."""
        if self.tensor is not None:
            return torch.empty_like(self.tensor)
        return torch.empty_permuted(shape_at(self.shape, point), self.order, dtype=self.fake.dtype)


def _memory(tensor: torch.Tensor) -> range:
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size())


def _fix_int(name: str, example: torch.SymInt, given: np.ndarray | None, sizes: Sizes) -> None:
    if given is not None or sizes.is_open(formula_of(example)):
        value = example.node.hint if given is None else given.item()
        if not isinstance(value, int):
            raise UsageError(f"The argument {name} is an int. Give its value in inputs=.")
        sizes.fix(formula_of(example), value, f"argument {name}")


def _literal(name: str, example: object, given: np.ndarray | None) -> Literal:
    literal = Literal(name, example)
    if given is not None and not literal.admits(given.item()):
        raise UsageError(
            f"The argument {name} was exported as {example!r:.80}, not {given.item()!r:.80}."
        )
    return literal


def _settled(
    program: Captured, shapes: Shapes, samples: Samples, sizing: Sizing | None, lowest: int
) -> Sizes:
    tensors = {name for name, each in program.passed.items() if isinstance(each, Declared)}
    others = {*program.passed, *program.held} - tensors
    if arrays := [
        name for name in others.intersection(program.passed, samples) if samples[name].shape
    ]:
        raise UsageError(f"The argument {arrays[0]} is one number, not an array.")
    ints = {name: each for name, each in program.passed.items() if isinstance(each, torch.SymInt)}
    sizes = Sizes(program, sizing)
    sizes.take_shapes({name: shape for name, shape in shapes.items() if name not in others})
    sizes.take_ranges(shapes, [*map(formula_of, ints.values())])
    sizes.take_shapes({n: x.shape for n, x in samples.items() if n in tensors - {*shapes}}, True)
    for name in sorted(ints.keys() & samples):
        _fix_int(name, ints[name], samples[name], sizes)
    sizes.take_own_ranges(lowest)
    for name, example in ints.items():
        _fix_int(name, example, None, sizes)
    return sizes


class Arguments:
    """What a program takes, with its sizes settled.

    `slots` are the distinct tensors, and `literals` the caller's other arguments by position. An
    int that varies follows from the tensors' shapes, and is neither. `samples` may give the values
    of literals. A range that is the program's own starts no lower than `lowest`.
    """

    def __init__(
        self,
        program: Captured,
        shapes: Shapes,
        samples: Samples,
        sizing: Sizing | None,
        lowest: int,
    ) -> None:
        sizes = _settled(program, shapes, samples, program.sizing or sizing, lowest)
        self.program, self.sizing, self.symbols = program, sizes.sizing, Symbols(sizes.sizing)
        self.literals: dict[int, Literal] = {}
        self._by_name: dict[str, Slot | Literal | Dim] = {}
        self._read_passed(sizes, samples)
        self._read_held()
        self.slots = [*{arg: None for arg in self._by_name.values() if isinstance(arg, Slot)}]
        self._require_sizes_are_seen()

    def _read_passed(self, sizes: Sizes, samples: Samples) -> None:
        for name, each in self.program.passed.items():
            position = sum(not isinstance(arg, Dim) for arg in self._by_name.values())
            value = sizes.value(formula_of(each)) if isinstance(each, torch.SymInt) else each
            if isinstance(each, Declared):
                shape = tuple(map(sizes.value, each.shape))
                fake = self.symbols.tensor(shape, each.order, each.dtype)
                self._by_name[name] = Slot(name, shape, fake, order=each.order)
            elif isinstance(value, Dim):
                self._by_name[name] = value
            else:
                literal = _literal(name, value, samples.get(name))
                self._by_name[name] = self.literals[position] = literal

    def _read_held(self) -> None:
        by_memory: dict[object, Slot] = {}
        for name, given in self.program.held.items():
            tensor = given.detach().to_dense()
            # Tied weights are one tensor under several names.
            key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if key not in by_memory:
                tensor = tensor.cpu()
                by_memory[key] = Slot(name, (*tensor.shape,), self.symbols.like(tensor), tensor)
            self._by_name[name] = by_memory[key]

    def _require_sizes_are_seen(self) -> None:
        dims = (n for slot in self.slots for n in slot.shape if isinstance(n, Dim))
        seen = {size.name for dim in dims for size in dim.variables}
        if self.sizing and (unseen := sorted(self.sizing.sizes.keys() - seen)):
            raise UsageError(f"The size {unseen[0]} can vary only if an input's shape has it.")

    def require_apart(self, changed: Slot) -> None:
        """Refuse a held tensor that overlaps another, in which a change to it would not show."""
        first = _memory(changed.tensor)
        for other in (slot for slot in self.slots if slot.is_held and slot is not changed):
            second = _memory(other.tensor)
            if first.start < second.stop and second.start < first.stop:
                raise DefinitionError(
                    f"The program changes {changed.name}, which shares its memory with "
                    f"{other.name}. Hold one tensor, and take the view in forward."
                )

    def values(self, tensors: Sequence[torch.Tensor], point: Point | None = None) -> Named:
        """What the program is called with, given a tensor for each slot."""
        of_slot = dict(zip(self.slots, tensors, strict=True))

        def value(arg: Slot | Literal | Dim) -> object:
            if isinstance(arg, Dim):
                return self.symbols.symbolic(arg) if point is None else value_at(arg, point)
            return of_slot[arg] if isinstance(arg, Slot) else arg.value

        return {name: value(arg) for name, arg in self._by_name.items()}

    def require_guards(self, point: Point | None = None) -> None:
        """Test the program's guards at a point. With none, they become guards of the `symbols`."""
        if self.program.guards:
            made = (s.fake if point is None or s.is_held else s.empty(point) for s in self.slots)
            values = self.values([*made], point)
            self.program.guards([values[name] for name in self.program.passed])
