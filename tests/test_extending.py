"""An integrator, a tracker and a target written as a user would, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.noise import Normal
from langevin_jax.core.pooling import Mean
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.target import Target
from langevin_jax.core.tracker import Tracker

KEY = jax.random.key(0)
CHAINS = 2**15


@pytree_dataclass
class Heun(Integrator):
    def step(self, target, state, noise):
        h, x = self.step_size, state.position
        kick = jnp.sqrt(2 * h * self.temperature) * noise
        guess = x - h * target.gradient(x) + kick
        return State(x - h * (target.gradient(x) + target.gradient(guess)) / 2 + kick), None


@pytree_dataclass
class Peak(Tracker):
    """Each chain's highest position, its mean over chains, and the sum over steps of E x^2."""

    def init(self, chain):
        return chain.position

    def update(self, memory, chain, info):
        return jnp.maximum(memory, chain.position)

    def observe_step(self, chain):
        return Mean(chain.position**2)

    def start(self, setup):
        return jnp.zeros((), setup.structure.dtype)

    def fold(self, carry, pooled, setup):
        return carry + pooled.mean

    def observe(self, memory, chain):
        return Mean(memory)

    def keep(self, memory, chain):
        return memory

    def report(self, carry, pooled, setup):
        return pooled.mean, carry

    def finish(self, records, kept, setup):
        return *records, kept


def test_an_integrator_and_a_tracker():
    target, trackers = lj.Potential(lambda x: x**2 / 2), {"peak": Peak(), "draws": lj.Draws()}
    run = lj.simulate(
        KEY, target, Heun.of(0.5), 0.0, 30, num_chains=CHAINS, record_every=1, trackers=trackers
    )
    exact = 0.75**2 / (1 - 0.625**2)
    assert run.position.var() == pytest.approx(exact, rel=4 * (2 / CHAINS) ** 0.5)
    path = np.pad(np.asarray(run.tracked["draws"], float), [(0, 0), (1, 0)])
    peaks = np.maximum.accumulate(path, 1)[:, 1:]
    expected = peaks.mean(0), (path[:, :-1] ** 2).mean(0).cumsum(), peaks
    for found, wanted in zip(run.tracked["peak"], expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-4)


@pytree_dataclass
class Shaken(Target):
    """A well whose centre is drawn afresh at each step, around the step count."""

    spread: float
    centre: float = 0.0

    def noise(self):
        return Normal()

    def at(self, step, noise):
        return Shaken(self.spread, step + self.spread * noise)

    def potential(self, position):
        return (position - self.centre) ** 2 / 2


def test_a_target_with_noise_of_its_own():
    """A whole step of descent lands on the centre that the last step saw."""
    run = lj.simulate(KEY, Shaken(3.0), lj.ula(1.0, temperature=0.0), 0.0, 8, num_chains=CHAINS)
    assert run.position.mean() == pytest.approx(7, abs=4 * 3 / CHAINS**0.5)
    assert run.position.std() == pytest.approx(3, rel=4 / (2 * CHAINS) ** 0.5)


def test_a_cached_gradient_follows_a_target_that_changes():
    """The first step rests at 0. The second sees the centre at 1, and moves by h^2 / 2."""
    run = lj.simulate(KEY, Shaken(0.0), lj.baoab(0.5, 0.0, temperature=0.0), 0.0, 2, num_chains=1)
    assert run.position[0] == pytest.approx(0.125)
