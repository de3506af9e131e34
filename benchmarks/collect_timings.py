"""Time schedules of random operators, and append them to a file. Run it again to add more.

The schedules are the best under randomly wrong estimates, so they are the close and varied rivals
that a cost model must tell apart. They are not checked.
"""

import argparse
import itertools
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import recordings
import tvm
from random_operators import FAMILIES, draw_shape

import searchpolicy as sp
from cost_models.features import Features
from measure import compiler, host
from measure.devices import LocalCpu
from measure.timing import Timer
from searchpolicy.codegen.build import trial_module
from searchpolicy.cost.models import Scores
from searchpolicy.ir.schedule.steps import steps_text
from searchpolicy.ir.target import Target
from searchpolicy.support.errors import last_line

_TURNS, _ROUND, _LEARNING_ROUNDS = 6, 6, 8
_DOUBT = 0.9  # Of the logarithm of each count's cost.
_HOPELESS = 4  # A schedule that takes this many times the best gets one turn.
_PARAMS = {"evolutionary_search_population": 640, "evolutionary_search_num_iters": 3}


class Doubting(sp.XGBModel):
    """Scores as if each kind of event cost a random multiple of what the estimate says."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self._rng, self._factors = rng, {}

    def doubt(self, kind) -> None:
        self._factors = {name: self._rng.lognormal(0, _DOUBT) for name in sorted(kind.counts)}

    def scores(self, task, features):
        factors = np.array([[self._factors.get(name, 1.0)] for name in features.kind.names])
        doubted = Features(features.kind, features.values * factors)
        return Scores(*super().scores(task, features) * (features.seconds / doubted.seconds))


def in_turns(timers: list[Timer], arguments: list, turns: int, rng) -> np.ndarray:
    """Seconds by [schedule, turn]. Each timed call follows one that fills the caches."""
    samples = np.array([[timer.once(arguments)] * turns for timer in timers])
    for turn in range(turns):
        known = samples.min(axis=1)
        for n in rng.permutation(len(timers)):
            if not turn or known[n] < _HOPELESS * known.min():
                samples[n, turn:] = [timers[n].once(arguments) for _ in range(2)][1]
    return samples


def built(task: sp.SearchTask, state, cpu: LocalCpu, stem: Path) -> Timer:
    func = trial_module(task.generator_of(state), state)
    module = compiler.compile_function(func, task.target.config, checks_arguments=False)
    return Timer(cpu.load(str(compiler.save_loadable(module, stem, None))), cpu, limit=60)


def record(recording: recordings.Recording, count: int, cpu: LocalCpu, folder: str, rng) -> None:
    task, model, timers = recording.task(), Doubting(rng), {}
    arguments = [
        tvm.runtime.tensor(rng.random(t.shape, np.float32).astype(t.dtype))
        for t in task.compute_dag.definition.arguments
    ]
    spaces, best = sp.SketchPolicy(task, seed=0).spaces, []

    def picks(model, params: dict, count: int) -> list:
        policy = sp.SketchPolicy(task, model, params, int(rng.integers(2**30)))
        policy.spaces = spaces
        policy.preload(best)
        return policy.first_picks(count)

    analytic, shipped = picks(sp.AnalyticModel(), {}, 2), picks(model, {}, _ROUND - 2)
    states = dict.fromkeys([*analytic, *shipped])
    for number in range(2 * count // _ROUND):
        if number:
            is_random = number % 3 == 1
            params = _PARAMS | {"eps_greedy": is_random / _ROUND}
            states = picks(model, params, _ROUND if is_random else 2 * _ROUND)
        for state in [s for s in states if s not in timers][: min(_ROUND, count - len(timers))]:
            try:
                timers[state] = built(task, state, cpu, Path(folder, uuid.uuid4().hex))
            except RuntimeError as error:
                steps = steps_text(state.transform_steps).decode()
                print(f"{recording.family} {recording.shape}: {last_line(error)}\n  [{steps}]")
        if len(timers) >= count:
            break
        model.doubt(task.generators[0].feature_set)
        if number % _LEARNING_ROUNDS == _LEARNING_ROUNDS - 1:  # A long search follows its trials.
            seconds = in_turns([*timers.values()], arguments, 2, rng).min(axis=1)
            inputs = [sp.MeasureInput(task, state) for state in timers]
            results = [sp.MeasureResult([cost], 0, "", 0, 0) for cost in seconds]
            model.update(inputs, results)
            best = [(inputs[n], results[n]) for n in np.argsort(seconds)[:8]]
    samples = in_turns([*timers.values()], arguments, _TURNS, rng)
    if analytic[0] in timers and shipped[0] in timers:
        recording.first_picks = [[*timers].index(states[0]) for states in (analytic, shipped)]
    recording.steps = [[step.to_json() for step in state.transform_steps] for state in timers]
    recording.microseconds = [[float(f"{1e6 * s:.4g}") for s in row] for row in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default=recordings.TIMINGS)
    parser.add_argument("--seconds", type=float, default=100, help="start no operator after these")
    parser.add_argument("--schedules", type=int, default=24, help="of each operator")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=[*FAMILIES])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--vector-bytes", type=int, help="to use narrower vectors than the CPU's")
    args = parser.parse_args()
    known = recordings.read(args.file) if args.file.exists() else []
    end, cpu, target = time.monotonic() + args.seconds, LocalCpu(args.threads), Target("llvm")
    width = sp.HardwareParams(vector_unit_bytes=args.vector_bytes, target=target).vector_unit_bytes
    machine = (target.text, args.threads, width, [*host.cache_sizes()])
    for seed in itertools.count(max((old.seed for old in known), default=-1) + 1):
        if (start := time.monotonic()) > end:
            break
        rng, name = np.random.default_rng(seed), args.families[seed % len(args.families)]
        shape = draw_shape(FAMILIES[name], args.threads, rng)
        recording = recordings.Recording(seed, name, shape, *machine)
        with tempfile.TemporaryDirectory() as folder:
            record(recording, args.schedules, cpu, folder, rng)
        recordings.append(args.file, recording)
        times = recordings.typical(np.array(recording.microseconds))
        speeds = np.round(times.min() / times[recording.first_picks], 2)
        print(f"{name} {shape}: {time.monotonic() - start:.0f} s, first picks {speeds}", flush=True)


if __name__ == "__main__":
    main()
