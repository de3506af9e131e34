"""Link the chosen kernels, the driver and the manifest into one library."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measure.compiler import compile_function
from measure.parts import link_parts, save_part
from measure.workers import scratch_path

from ..errors import TuningError
from . import manifest
from .driver import ENTRIES, call_site, driver
from .graph import Graph
from .weights import save_weights
from .workshop import VERSION, Choice, Workshop, function_name

_MANY_LAYERS = 16


def layer_facts(choice: Choice) -> dict[str, Any]:
    facts = {"layer": choice.layer.name, "key": choice.entry.key.text, **choice.tactic.facts()}
    del facts["banned"], facts["error"]
    return facts | {"symbol": function_name(choice.tactic), "shapes": choice.layer.shapes}


class Linker:
    """The driver does not depend on the tactics, so one serves any number of builds."""

    def __init__(self, shop: Workshop, graph: Graph, profiles: bool = True) -> None:
        self.shop, self.graph, self.task = shop, graph, shop.extract(graph.layers[0]).task
        self._driver, target = scratch_path(".o"), self.task.target.config
        # It only makes calls, and optimising hundreds of them would take seconds.
        module = compile_function(
            driver(graph, bool(self.task.gpu), profiles),
            target
            if self.task.gpu or len(graph.layers) < _MANY_LAYERS
            else {**target, "opt-level": 0},
            instruments=shop.options.instruments,
        )
        save_part(module, target, self._driver)
        weakref.finalize(self, self._driver.unlink, missing_ok=True)

    def _manifest(self, choices: Sequence[Choice], is_portable: bool) -> bytes:
        arguments = [
            {"name": t.name, "shape": t.shape, "dtype": t.dtype, "output": self.graph.is_output(t)}
            for t in self.graph.arguments
        ]
        key = choices[0].entry.key
        facts = {"made_by": VERSION, "target": key.target, "threads": key.threads}
        facts |= {"portable": is_portable, "arguments": arguments}
        return manifest.manifest_bytes(facts | {"layers": [*map(layer_facts, choices)]})

    def link(self, choices: Sequence[Choice], library: Path) -> None:
        """Raises TuningError if a kernel does not compile or link."""
        shop = self.shop
        wanted = [(shop.extract(choice.layer), choice.tactic) for choice in choices]
        parts = shop.compile(wanted, shop.options.instruments)
        for choice, part in zip(choices, parts, strict=True):
            if part.error:
                raise TuningError(
                    f"The kernel {choice.tactic.kernel} of {choice.layer.name!r} does not build: "
                    f"{part.message}"
                )
        backends = [shop.backends[choice.tactic.backend] for choice in choices]
        described = self._manifest(choices, all(backend.is_portable for backend in backends))
        sites = [(n, name) for n in range(len(choices)) for name in ENTRIES]
        weights = scratch_path(".o")
        try:
            objects = [self._driver, *dict.fromkeys(Path(part.path) for part in parts)]
            if self.graph.constants:
                save_weights(shop, self.graph, choices, weights)
            link_parts(
                objects + [weights] * bool(self.graph.constants),
                library,
                self.task.target.config,
                {call_site(n, name): function_name(choices[n].tactic) for n, name in sites},
                [*dict.fromkeys(path for backend in backends for path in backend.libraries)],
                {manifest.SYMBOL: described},
                portable=True,
            )
        except RuntimeError as error:
            raise TuningError(f"The program does not build: {error}") from None
        finally:
            weights.unlink(missing_ok=True)
