"""Hunter: build a program with differing tactics, and narrow a bad build down to its cause."""

from __future__ import annotations

import functools
import math
import random
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from measure.errors import MachineError, blames_machine, machine_errors
from measure.workers import scratch_path, warm_up
from searchpolicy.graph.models.model import Model
from searchpolicy.graph.options import BuildOptions
from searchpolicy.graph.programs.built import save_replay
from searchpolicy.graph.programs.linking import Linker
from searchpolicy.graph.programs.program import Program
from searchpolicy.graph.programs.whole_check import require_tolerance
from searchpolicy.graph.samples import given_inputs
from searchpolicy.graph.tactics.compiler import Choice, TacticCompiler
from searchpolicy.graph.tactics.listing import list_tactics
from searchpolicy.graph.tactics.renewal import open_cache, replayed_choices
from searchpolicy.records.cache.entries import best_usable
from searchpolicy.records.cache.timing_cache import TimingCache
from searchpolicy.runtime.executable import MADE_BY
from searchpolicy.support.errors import TuningError, UsageError, require_count, require_flag
from searchpolicy.support.files import (
    PathLike,
    drafting_library,
    require_library_name,
    require_replaceable,
)
from searchpolicy.tuning.budget import require_seconds

from .artifacts import DEFAULT_FOLDER, VERDICTS, Artifacts
from .bisection import find_culprits
from .builtin_check import BuiltinCheck
from .suspects import Culprit, Suspect, describe, diff_tactics
from .verdicts import Check, CommandCheck, Verdict, ask_the_user

MOST_BUILDS = 100


@dataclass(frozen=True)
class Attempt:
    """One build. `kernels` go by layer, and `replay` is where its replay file lies now."""

    is_good: bool
    reason: str
    replay: Path
    kernels: dict[str, str]


@dataclass(frozen=True)
class Reduction:
    """What a bisection found: the `culprits`, usually one, that are bad together.

    `is_only_fault` says that the bad build is good once they are swapped for the good one's.
    `replay` is the good build with just the culprits swapped in.
    """

    culprits: list[Culprit]
    is_only_fault: bool
    attempts: list[Attempt]
    replay: Path


class Hunter:
    """Builds a program or a model with differing tactics, to find the one that makes it wrong.

    `check` judges each build. It is None for our own check, "ask", a command as a list, or a
    function of the library's and the replay's paths that says whether they are good. Other
    keywords are those of BuildOptions.
    """

    def __init__(
        self,
        program: object,
        check: Check | Sequence[str] | None = None,
        art_dir: PathLike = DEFAULT_FOLDER,
        artifacts: Sequence[PathLike] = (),
        library: PathLike | None = None,
        replay: PathLike | None = None,
        inputs: PathLike | Mapping[str, np.ndarray] | None = None,
        tolerance: float | None = None,
        timeout: float | str = 60,
        **options: object,
    ) -> None:
        program = program if isinstance(program, Program) else Program(program)
        self._options = BuildOptions.of(None, options)
        self._graph = program.graph_for(self._options)
        seconds = require_seconds(timeout) or 60
        self._check = _as_check(check, seconds)
        if self._check is not None and (inputs is not None or tolerance is not None):
            raise UsageError("Inputs and a tolerance are for our own check, not for another.")
        require_tolerance(tolerance)
        if isinstance(program, Model) and inputs is None:
            inputs = {tensor.name: data for tensor, data in program.samples.items()}
        operators = program.operators if isinstance(program, Model) else self._graph
        given = given_inputs(inputs, operators.inputs, operators.sizing)
        # A plain file of any kind may be at either path: it waits aside, and is put back.
        if library is not None:
            require_library_name(library, None)
        if replay is not None:
            require_replaceable(replay)
        self._builtin_check = lambda linker: BuiltinCheck(
            linker, operators, given, tolerance, seconds
        )
        self._artifacts = Artifacts(art_dir, artifacts)
        self._library = Path(library or Path(art_dir, "program.so"))
        self._replay = Path(replay or Path(art_dir, "replay.jsonl"))
        self.attempts: list[Attempt] = []

    def _start(self, options: BuildOptions) -> TacticCompiler:
        warm_up()
        self._linker = Linker(TacticCompiler(options, self._graph), self._graph)
        self._judge = self._builtin_check(self._linker) if self._check is None else self._check
        return self._linker.compiler

    def _attempt(self, choices: Sequence[Choice]) -> Attempt:
        """Build, judge and file one combination of tactics."""
        compiler = self._linker.compiler
        choices = [replace(c, entry=compiler.blank_entry(c.layer)) for c in choices]
        with machine_errors(), self._artifacts.setting_aside(self._library, self._replay):
            try:
                save_replay(choices, self._replay)
                return self._record(choices, *self._link_and_judge(choices))
            except MachineError:  # A build with no verdict must not be taken for one with.
                self._replay.unlink(missing_ok=True)
                self._library.unlink(missing_ok=True)
                raise

    def _link_and_judge(self, choices: Sequence[Choice]) -> tuple[Verdict, list[Path]]:
        """The verdict, and the build's files. A build that does not link is bad."""
        linked, files = scratch_path(".so"), [self._replay, self._library]
        try:
            self._linker.link(choices, linked, for_users=self._check is not None, whole=True)
        except TuningError as error:
            if blames_machine(str(error)):
                raise MachineError.because(str(error)) from error
            return Verdict(False, str(error)), [self._replay]
        else:
            with drafting_library(self._library) as draft:
                shutil.copyfile(linked, draft)
            if isinstance(self._judge, BuiltinCheck):
                return self._judge(choices, linked), files
            answer = self._judge(self._library, self._replay)
            return (answer if isinstance(answer, Verdict) else Verdict(bool(answer))), files
        finally:
            linked.unlink(missing_ok=True)

    def _record(self, choices: Sequence[Choice], verdict: Verdict, files: list[Path]) -> Attempt:
        if not self._replay.exists():  # The check has moved it.
            save_replay(choices, self._replay)
        replay = self._artifacts.sort(verdict.is_good, files, verdict.output)[0]
        kernels = {choice.layer.name: choice.tactic.kernel for choice in choices}
        self.attempts.append(Attempt(verdict.is_good, verdict.reason, replay, kernels))
        if self._options.verbose:
            why = f" ({verdict.reason})" if verdict.reason else ""
            print(f"{replay}: {VERDICTS[verdict.is_good]}{why}", flush=True)
        return self.attempts[-1]

    def _pools(self, compiler: TacticCompiler) -> list[list[Choice]]:
        """For each layer, the tactics that are not banned, the one that a build would use first."""
        cache, pools = open_cache(compiler), []
        for layer in self._graph.layers:
            entry = cache.lookup(compiler.key(layer)) or compiler.blank_entry(layer)
            listed = list_tactics(compiler, compiler.extract(layer), entry.tactics)
            tactics = [t for t in listed if not t.banned and t.backend in compiler.backends]
            if not tactics:
                raise UsageError(f"Every tactic of the layer {layer.name!r} is banned.")
            usual = entry.tactic or best_usable(tactics)
            tactics.sort(key=lambda tactic: tactic != usual)  # noqa: B023
            pools.append([Choice(layer, entry, tactic) for tactic in tactics])
        return pools

    def build(self, until: str | int = "bad", most: int = MOST_BUILDS) -> list[Attempt]:
        """Build until one is "good" or "bad", but at `most` so often; or `until` many times."""
        if until not in VERDICTS.values():
            if isinstance(until, str):
                raise UsageError(f"until is 'good', 'bad' or a count, not {until!r:.80}.")
            most = until
        most, first = require_count("The number of builds", most, 1), len(self.attempts)
        pools = self._pools(self._start(self._options))
        picks = _combinations([*map(len, pools)], random.Random(self._options.seed))
        for _, pick in zip(range(most), picks, strict=False):
            attempt = self._attempt([pool[n] for pool, n in zip(pools, pick, strict=True)])
            if VERDICTS[attempt.is_good] == until:
                break
        return self.attempts[first:]

    def diff_tactics(self) -> list[Suspect]:
        """Rank the tactics of the bad builds so far, the likeliest culprit first."""
        return diff_tactics(self._artifacts.folder)

    def reduce(self, good: PathLike, bad: PathLike, ban: bool = False) -> Reduction:
        """Bisect between two replays. `ban` bans the culprit in the hunter's `cache`."""
        if require_flag("ban", ban) and self._options.cache is None:
            raise UsageError("To ban a tactic, give the cache to ban it in.")
        compiler, first = self._start(self._options.like_replay(bad)), len(self.attempts)
        cache = open_cache(compiler)
        replays = [*map(TimingCache.existing, (good, bad))]
        if not self._options.ignore_mismatch:
            for replay in replays:
                replay.require_match(compiler.device, MADE_BY)
        ends = [replayed_choices(compiler, self._graph, replay) for replay in replays]
        pairs = [*zip(*ends, strict=True)]
        changes = [n for n, (a, b) in enumerate(pairs) if a.tactic.hash != b.tactic.hash]
        if not changes:
            raise UsageError(f"{good} and {bad} have the same tactics, so none is to blame.")

        @functools.cache
        def mixed(taken: frozenset[int]) -> Attempt:
            """The good build, with the bad one's tactics in the `taken` layers."""
            return self._attempt([b if n in taken else a for n, (a, b) in enumerate(pairs)])

        for path, taken, is_good in ((bad, changes, False), (good, [], True)):
            if (attempt := mixed(frozenset(taken))).is_good != is_good:
                raise TuningError(
                    f"{path} is meant to be {VERDICTS[is_good]}, but it is "
                    f"{VERDICTS[not is_good]} now ({attempt.reason or 'the check said so'})."
                )
        guilty = frozenset(find_culprits(changes, lambda taken: not mixed(taken).is_good))
        is_only_fault = mixed(frozenset(changes) - guilty).is_good
        found = [ends[1][n] for n in sorted(guilty)]
        if ban:  # Of several that are only bad together, one is enough.
            cache.ban_everywhere(compiler.blank_entry(found[-1].layer), found[-1].tactic)
        listed = []
        for choice in found:
            entry = cache.lookup(compiler.key(choice.layer)) or choice.entry
            listed.append(describe(choice.layer.name, entry.key.text, choice.tactic))
        return Reduction(listed, is_only_fault, self.attempts[first:], mixed(guilty).replay)


def _as_check(check: Check | Sequence[str] | None, timeout: float) -> Check | None:
    if isinstance(check, list | tuple):
        return CommandCheck(check, timeout)
    if check is None or callable(check):
        return check
    if check == "ask":
        return ask_the_user
    raise UsageError(f"check is 'ask', a list of words or a function, not {check!r:.80}.")


def _combinations(sizes: Sequence[int], rng: random.Random) -> Iterator[tuple[int, ...]]:
    """Every choice of one index from each pool, once: all zeros first, and each index early."""

    def turns(size: int) -> Iterator[int]:
        yield from [0, *rng.sample(range(1, size), size - 1)]
        while True:
            yield from rng.sample(range(size), size)

    seen: set[tuple[int, ...]] = set()
    for pick in zip(*map(turns, sizes), strict=True):
        if len(seen) == math.prod(sizes):
            return
        if pick not in seen:
            seen.add(pick)
            yield pick
