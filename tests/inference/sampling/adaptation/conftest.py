import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax.core.integrator import State
from langevin_jax.inference.sampling.adaptation.phase import Phase, init_phase


@pytest.fixture
def make_progress():
    """A factory for the `PhaseState` at a given phase and iteration."""

    def create_progress(phase, iteration=100, remaining_iterations=20):
        return dataclasses.replace(
            init_phase(64, np.float32),
            iteration=jnp.int32(iteration),
            is_searching=jnp.asarray(phase == Phase.SEARCH),
            remaining_iterations=jnp.int32(remaining_iterations),
        )

    return create_progress


@pytest.fixture
def make_gaussian_chains():
    """A factory for chains on the target N(0, covariance).

    Their sample mean is exactly 0, and their unbiased sample covariance is exactly
    `dispersion**2 * covariance`.
    """

    def create_chains(covariance, dispersion=1.0, chain_count=64):
        normals = np.random.default_rng(0).normal(size=(chain_count, len(covariance)))
        normals = np.linalg.qr(normals - normals.mean(0))[0] * np.sqrt(chain_count - 1)
        positions = dispersion * normals @ np.linalg.cholesky(covariance).T
        gradients = positions @ np.linalg.inv(covariance)
        return State(
            jnp.asarray(positions, np.float32),
            potential=jnp.asarray((positions * gradients).sum(1) / 2, np.float32),
            gradient=jnp.asarray(gradients, np.float32),
        )

    return create_chains
