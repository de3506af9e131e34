"""List the tactics that the backends have for a layer."""

from __future__ import annotations

import itertools
import json
import math
import warnings
from collections.abc import Iterable
from dataclasses import replace

from measure.errors import MachineError, blames_machine
from searchpolicy.graph.backends.applied import calling
from searchpolicy.graph.backends.backend import Backend, Config, LayerTask
from searchpolicy.graph.backends.registry import BUILT_IN
from searchpolicy.graph.backends.scheduled import (
    DefaultBackend,
    SearchBackend,
    estimate_of,
    logged,
    tuned_earlier,
)
from searchpolicy.graph.graph import identity
from searchpolicy.records.cache.entries import Tactic, tactic_hash
from searchpolicy.records.check import TRUSTED, UNCHECKED
from searchpolicy.support.errors import PluginError

from .compiler import TacticCompiler

MOST_CONFIGS = 64
LONGEST_CONFIG = 1 << 20


def _configs(backend: Backend, layer: LayerTask) -> list[Config]:
    """A backend's configs, its default first. A plugin that fails has none, with a warning."""
    try:
        with calling(backend, layer):
            if not backend.supports(layer):
                return []
            listed = [*itertools.islice(backend.configs(layer), MOST_CONFIGS)]
            default = backend.default(layer)
            configs = listed if default is None else [default, *listed]
            texts = dict.fromkeys(json.dumps(config, allow_nan=False) for config in configs)
            if max(map(len, texts), default=0) > LONGEST_CONFIG:
                raise PluginError(f"a config may have at most {LONGEST_CONFIG} bytes of JSON.")
            return [*map(json.loads, texts)]
    except PluginError as error:
        if isinstance(backend, SearchBackend | DefaultBackend):
            raise (error.__cause__ or error) from None
        warnings.warn(str(error), stacklevel=2)
        return []


def plugin_configs(compiler: TacticCompiler, layer: LayerTask) -> list[list[Config]]:
    """The configs of each backend that is not built in."""
    plugins = [backend for backend in compiler.backends.competing if backend.name not in BUILT_IN]
    return [_configs(backend, layer) for backend in plugins]


def tactic_of(
    compiler: TacticCompiler, layer: LayerTask, backend: Backend, config: Config
) -> Tactic:
    """The tactic of a config, with all that is known of it before it is compiled."""
    digest = tactic_hash(
        identity(layer.task.compute_dag, layer.task.constants, layer.case), backend.name, config
    )
    tactic = Tactic(digest, f"{backend.name}_{digest[2:8]}", backend.name, config)
    try:
        applied = compiler.applied(layer, tactic)
    except PluginError as error:
        if blames_machine(str(error)):
            raise MachineError.because(str(error)) from error
        return replace(tactic, error=str(error).rstrip("."))
    tactic = replace(
        tactic,
        kernel="_".join(filter(None, (backend.name, applied.words, digest[2:8]))),
        scratch_bytes=applied.scratch_bytes(layer.task.threads),
        code=applied.code,
        check=UNCHECKED if backend.can_be_wrong else TRUSTED,
    )
    result = backend.result_of(layer, config) if isinstance(backend, SearchBackend) else None
    if result and not result.estimate:
        check = UNCHECKED if layer.case else result.checked.if_whole  # A case had only one point.
        return replace(tactic, seconds=rounded(result.mean_cost), check=check)
    if applied.state and isinstance(backend, SearchBackend | DefaultBackend):
        picks = backend.picks.get(layer.task, ()) if isinstance(backend, DefaultBackend) else ()
        known = next((pick.seconds for pick in picks if pick.config == config), None)
        estimate = known or estimate_of(layer.task, applied.state)
        tactic = replace(tactic, estimate_s=None if estimate is None else rounded(estimate))
    return tactic


def rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


def best_logged(compiler: TacticCompiler, layer: LayerTask) -> Tactic | None:
    """The log's best as a tactic, if that was measured and checked on this device."""
    search, records = compiler.backends[SearchBackend.name], logged(layer)
    if not records:
        return None
    result = records[0].result
    if not result.checked or result.estimate or result.device != compiler.device:
        return None
    configs = _configs(search, layer)
    best = tactic_of(compiler, layer, search, configs[0]) if configs else None
    return None if best and best.error else best


def first_tactic(compiler: TacticCompiler, layer: LayerTask) -> Tactic | None:
    """The tactic that wins if no more are timed, where that is clear without lowering the rest."""
    if logged(layer):
        return best_logged(compiler, layer)
    backend = compiler.backends[SearchBackend.name if tuned_earlier(layer) else DefaultBackend.name]
    configs = _configs(backend, layer)
    if isinstance(backend, DefaultBackend):
        times = {
            json.dumps(p.config): rounded(p.seconds or math.inf) for p in backend.picks[layer.task]
        }
        configs.sort(key=lambda config: times[json.dumps(config)])
    tactics = (tactic_of(compiler, layer, backend, config) for config in configs)
    return next((tactic for tactic in tactics if not tactic.error), None)


def list_tactics(
    compiler: TacticCompiler, layer: LayerTask, known: Iterable[Tactic] = ()
) -> list[Tactic]:
    """A layer's tactics: the `known` ones, then each new one with code unlike all before it."""
    tactics = {tactic.hash: tactic for tactic in known}
    for backend in compiler.backends.competing:
        for config in _configs(backend, layer):
            new = tactic_of(compiler, layer, backend, config)
            if not new.code or all(new.code != tactic.code for tactic in tactics.values()):
                tactics.setdefault(new.hash, new)
    return [*tactics.values()]
