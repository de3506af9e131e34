"""How long kernels are timed, and who wins, on a made-up machine whose speed jumps about."""

import numpy as np
import pytest

from measure import timing


class Machine:
    """A clock that kernels advance. Now and then they get half as slow again, or recover."""

    def __init__(self, seed, noise):
        self.rng, self.noise, self.now, self.pace = np.random.default_rng(seed), noise, 0.0, 1.0

    def perf_counter(self):
        return self.now

    def run(self, seconds):
        if self.noise and self.rng.random() < 0.05:
            self.pace = 2.5 - self.pace
        taken = seconds * self.pace * (1 + self.noise * self.rng.exponential())
        self.now += taken
        return taken


class Kernel(timing.Timer):
    def __init__(self, machine, seconds):
        self.machine, self.seconds, self.calls = machine, seconds, 0

    def once(self, arguments):
        self.calls += 1
        return self.machine.run(self.seconds)

    def sample(self, arguments, expected, warms=False):
        return self.once(arguments)


@pytest.fixture
def machine_of(monkeypatch):
    def make(seed=0, noise=0.0):
        monkeypatch.setattr(timing, "time", machine := Machine(seed, noise))
        return machine

    return make


@pytest.mark.parametrize(("behind", "calls"), [(1.5, 1), (1.1, 2), (1.0, 3)])
def test_a_kernel_that_is_further_behind_gets_fewer_turns(machine_of, behind, calls):
    machine = machine_of()
    kernel, probe = Kernel(machine, 2e-3 * behind), Kernel(machine, 2e-3)
    assert kernel.typical([], kernel.seconds, 2e-3, probe) == pytest.approx((kernel.seconds, 2e-3))
    assert kernel.calls == probe.calls == calls


def test_a_trials_ratio_to_the_probe_outlasts_jumps_of_speed(machine_of):
    errors = []
    for seed in range(200):
        machine = machine_of(seed, 0.01)
        seconds, beside = Kernel(machine, 1e-3).typical([], 1e-3, 1e-3, Kernel(machine, 1e-3))
        errors.append(abs(seconds / beside - 1))
    assert np.quantile(errors, 0.9) < 0.02


def test_a_race_finds_the_fastest_and_spends_its_turns_on_the_leaders(machine_of):
    truth = 1e-3 * (1 + 0.02 * np.arange(24))[::-1]
    for seed in range(4):
        machine = machine_of(seed, 0.03)
        kernels = [Kernel(machine, seconds) for seconds in truth]
        costs = timing.race(kernels, [], 1.0)
        assert np.argmin(costs) == 23 and costs[22] / costs[23] == pytest.approx(1.02, abs=0.01)
        assert kernels[23].calls > 4 * kernels[0].calls and machine.now < 1.05


@pytest.mark.parametrize("truth", [[1e-3], [1e-3, 1.3e-3], [0.1, 0.4, 0.2]])
def test_a_race_on_a_calm_machine_gives_the_true_times(machine_of, truth):
    machine = machine_of()
    costs = timing.race([Kernel(machine, seconds) for seconds in truth], [], 1.0)
    assert costs == pytest.approx(truth, rel=0.005)
