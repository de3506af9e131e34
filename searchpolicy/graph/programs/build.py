"""Build: a program or a model, as the workload of a request."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import tvm

from measure.workers import scratch_path
from searchpolicy.graph.options import BuildOptions, OwnLog
from searchpolicy.graph.tactics.search import LayerSearch
from searchpolicy.support import progress
from searchpolicy.support.files import require_writable
from searchpolicy.tuning.budget import require_seconds
from searchpolicy.tuning.placement import Placement
from searchpolicy.tuning.recalling import remember_winners
from searchpolicy.tuning.request import Request
from searchpolicy.tuning.run import TuningRun

from .built import BuiltProgram

if TYPE_CHECKING:
    from .program import Program


@dataclass(frozen=True)
class Build:
    """A program, with the options that a request has no place for, such as its timing cache.

    Unless it `searches_again`, a layer that the log has is taken from there.
    """

    program: Program
    options: BuildOptions = field(default_factory=BuildOptions)
    searches_again: bool = True

    def tune(self, request: Request, runs: list[TuningRun]) -> BuiltProgram:
        scratch = scratch_path(".jsonl")
        if request.log is None and self.options.on_miss == "tune":
            request = replace(request, log=OwnLog(scratch))
        searches = self.searches_again and request.trials != 0
        if request.trials == 0:  # A layer that has no record still needs one.
            request = replace(request, trials=None, time_budget=None)
        options = replace(
            self.options,
            target=request.target,
            threads=request.threads,
            runner=request.placement.runner_for_layers(request.cache, request.target),
            cluster=request.placement.cluster,
            workers=request.workers,
            time_budget=request.seconds_left() if searches else None,
            trials=request.trials,
            seed=request.seed,
            log=request.log,
            verbose=request.verbose,
        )
        if options.dump_dir is not None:
            require_writable(Path(options.dump_dir, "0.tir"))
        try:
            # The caller's context may dump or instrument every pass.
            with tvm.transform.PassContext(), progress.phase("building"):
                built = self.program.compile(options, LayerSearch(request, runs))
                if options.dump_dir is not None:
                    built.dump(options.dump_dir)
        finally:
            remember_winners(runs, options.log)
            scratch.unlink(missing_ok=True)
        self.program.draw_built(built)
        return built


def build_request(
    program: Program, given: BuildOptions | None, changes: Mapping[str, object]
) -> Request:
    """The request that a call of `program.build` makes."""
    started, options = time.monotonic(), BuildOptions.of(given, changes).like_replay()
    return Request(
        Build(program, options, options.searches),
        target=options.target or "llvm",
        threads=options.threads,
        placement=Placement.of(options.runner, options.cluster),
        workers=options.workers,
        time_budget=require_seconds(options.time_budget),
        trials=options.trials,
        trials_are_per_layer=True,
        started=started,
        seed=options.seed,
        log=options.log,
        verbose=options.verbose,
    )
