"""What `torch.compile` has compiled with this backend, and what it has left to PyTorch."""

from __future__ import annotations

import logging
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from searchpolicy.graph.models.built import BuiltModel
from searchpolicy.support.formatting import counted

log = logging.getLogger("searchpolicy.torch")


@dataclass(frozen=True)
class Fallback:
    """An operator that PyTorch runs, at `count` places of a graph."""

    operator: str
    count: int
    reason: str

    def __str__(self) -> str:
        return f"{self.operator}{f' ({self.count} times)' if self.count > 1 else ''}: {self.reason}"


class GraphReport:
    """One graph that torch handed over. `name` tells where its function is."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.notes: list[str] = []
        self._built: list[weakref.ref[BuiltModel]] = []
        self._left: Counter[tuple[str, str]] = Counter()
        _graphs.append(self)

    @property
    def executables(self) -> list[BuiltModel]:
        """Its libraries that are in use. Each is built by the first call that needs it."""
        return [built for ref in self._built if (built := ref()) is not None]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [Fallback(operator, n, why) for (operator, why), n in self._left.copy().items()]

    def add_built(self, built: BuiltModel, words: str) -> None:
        self._built = [*map(weakref.ref, [*self.executables, built])]
        log.info("%s: built %s", self.name, words)

    def add_fallbacks(self, operators_and_reasons: Iterable[tuple[str, str]]) -> None:
        self._left.update(new := Counter(operators_and_reasons))
        for (operator, why), count in new.items():
            log.info("%s: PyTorch runs %s", self.name, Fallback(operator, count, why))

    def add_note(self, words: str) -> None:
        if words not in self.notes:
            self.notes.append(words)
            log.info("%s: %s", self.name, words)

    def __str__(self) -> str:
        count, fallbacks = len(self.executables), self.fallbacks
        left = counted(sum(f.count for f in fallbacks), "operator") if fallbacks else "nothing"
        head = f"{self.name}: {count} {'library' if count == 1 else 'libraries'}, {left} in PyTorch"
        return "\n  ".join([head, *map(str, fallbacks), *self.notes])


@dataclass(frozen=True, repr=False)
class TorchReport:
    """The `graphs` in the order of their capture. Print it to read it."""

    graphs: tuple[GraphReport, ...]

    @property
    def executables(self) -> list[BuiltModel]:
        return [built for graph in self.graphs for built in graph.executables]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.graphs)) or "torch.compile has handed over no graph."


_graphs: list[GraphReport] = []


def torch_report() -> TorchReport:
    """What `torch.compile(backend="searchpolicy")` has done since `torch.compiler.reset()`."""
    return TorchReport(tuple(_graphs))


def forget() -> None:
    _graphs.clear()
