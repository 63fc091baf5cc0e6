import jax
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.inference import backward_drift, interpolate

KEY = jax.random.key(0)
TARGET = lj.Drift(lambda x: -x)
NORMALS = np.random.default_rng(0).normal(size=100_000)


def test_the_interpolated_process_joins_the_steps():
    run = lj.simulate(KEY, TARGET, lj.ula(0.25), 2.0, 3, num_chains=16)
    following = lj.simulate(None, TARGET, lj.ula(0.25), run.state, 1).position
    start, inside, end = (
        interpolate(None, TARGET, run.state, s).position for s in (0, 0.0625, 0.25)
    )
    np.testing.assert_allclose([start, end], [run.position, following], atol=1e-6)
    np.testing.assert_allclose(inside - (1 - 0.0625) * start, (end - 0.75 * start) / 2, atol=1e-6)


def test_the_backward_drift_of_a_gaussian():
    points, s = np.linspace(-2, 2, 9), 0.2
    found = backward_drift(TARGET, NORMALS, s, points)
    assert np.all(np.abs(found.value + points * (1 - s) / (1 + s**2)) < 4 * found.error)
    assert np.abs(found.value + points).max() > 40 * found.error.max()


def test_too_few_particles_are_refused():
    particles, points = np.split(NORMALS.reshape(-1, 20), [4990])
    with pytest.raises(ValueError, match="low dimensions"):
        backward_drift(TARGET, particles, 0.01, points)
    assert np.isnan(jax.jit(backward_drift)(TARGET, particles, 0.01, points).value).all()
    with pytest.raises(ValueError, match="shapes"):
        backward_drift(TARGET, particles, 0.01, points[:, :2])
