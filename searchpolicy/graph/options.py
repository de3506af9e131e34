"""BuildOptions: how a program or a model is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from searchpolicy.records.cache.timing_cache import TimingCache
from searchpolicy.support.errors import UsageError, require_count, require_flag, suggestion
from searchpolicy.support.files import PathLike, path_text
from searchpolicy.trials.runners.base import ProgramRunner
from searchpolicy.tuning.budget import require_seconds

ON_MISS = ("tune", "default", "error")


class OwnLog(str):
    """The path of a log that a build keeps for itself, as the user named none."""


@dataclass(frozen=True)
class BuildOptions:
    """How a program is built. docs/programs.md describes each option."""

    target: object = None
    threads: int | None = None
    cache: TimingCache | PathLike | None = None
    editable: bool = False
    on_miss: str = "tune"
    retune: bool = False
    ignore_mismatch: bool = False
    replay: PathLike | None = None
    log: PathLike | None = None
    time_budget: float | str | None = None
    trials: int | None = None
    seed: int | None = None
    backends: Sequence[object] = ()
    runner: ProgramRunner | str | None = "local"
    workers: int | None = None
    dump_dir: PathLike | None = None
    instruments: Sequence[object] = ()
    verbose: int = 1
    cluster: object = None

    def __post_init__(self) -> None:
        if self.on_miss not in ON_MISS:
            hint = suggestion(str(self.on_miss), ON_MISS)
            raise UsageError(f"on_miss cannot be {self.on_miss!r:.80}. {hint}")
        for name, least in (("threads", 1), ("trials", 1), ("workers", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)
        require_count("verbose", self.verbose, 0)
        for name in ("editable", "retune", "ignore_mismatch"):
            require_flag(name, getattr(self, name))
        for name in ("backends", "instruments"):
            if not isinstance(getattr(self, name), list | tuple):
                raise UsageError(f"{name} is a list, not {getattr(self, name)!r:.80}.")
        for path in (self.log, self.dump_dir, self.replay):
            if path is not None:
                path_text(path)
        if self.replay and (self.cache is not None or self.retune):
            raise UsageError("A replay decides every tactic, so it takes no cache and no retuning.")
        if self.retune and self.on_miss != "tune":
            raise UsageError(f"Retuning tunes every layer, so a miss cannot be {self.on_miss!r}.")
        object.__setattr__(self, "time_budget", require_seconds(self.time_budget))

    @staticmethod
    def of(options: BuildOptions | None, changes: Mapping[str, object]) -> BuildOptions:
        if not isinstance(options, BuildOptions | None):
            raise UsageError(f"Give a BuildOptions or keywords, not {options!r:.80}.")
        names = [field.name for field in fields(BuildOptions)]
        for name in changes:
            if name not in names:
                raise UsageError(f"There is no option {name!r}. {suggestion(name, names)}")
        return replace(options or BuildOptions(), **changes)  # type: ignore[arg-type]

    @property
    def searches(self) -> bool:
        return bool(self.time_budget or self.trials)

    @property
    def recalls(self) -> bool:
        """Whether earlier tuning may be used, as nothing that the user gave says what to build."""
        given = (self.cache, self.replay, self.seed)
        is_open = all(each is None for each in given) and isinstance(self.log, OwnLog | None)
        return is_open and self.on_miss != "error"

    def for_one_layer(self) -> BuildOptions:
        """A copy with nothing that dumps, instruments, starts workers or searches."""
        quiet = replace(self, dump_dir=None, instruments=(), workers=1, verbose=0)
        return replace(quiet, time_budget=None, trials=None)

    def like_replay(self, replay: PathLike | None = None) -> BuildOptions:
        """These options, with a replay's target and threads where they leave those open."""
        replay = replay or self.replay
        if not (replay and (entries := TimingCache.existing(replay).entries)):
            return self
        target, threads = (
            self.target or entries[0].key.target,
            self.threads or entries[0].key.threads,
        )
        return replace(self, target=target, threads=threads or None)
