import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax.core.integrator import State
from langevin_jax.engine.sharding import Devices
from langevin_jax.inference.sampling.adaptation.metric import init_metric, update_metric
from langevin_jax.inference.sampling.adaptation.phase import Phase
from langevin_jax.inference.sampling.adaptation.preconditioner import (
    FittedDense,
    FittedLowRank,
    create_identity_metric,
)

COVARIANCE = np.array([[4.0, 0.9, 0.0], [0.9, 1.0, 0.2], [0.0, 0.2, 0.25]])
# The ridge of one fit to 64 samples in 3 dimensions is 3e-4 of the mean variance.
FIT_TOLERANCE = 2e-3


@jax.jit
def run_update(progress, chains, next_fit_iteration=0, outlier_threshold=np.inf):
    state = init_metric(chains.position, Devices.of(None))
    return update_metric(
        dataclasses.replace(state, next_fit_iteration=jnp.int32(next_fit_iteration)),
        progress,
        create_identity_metric(3, 64, np.float32, has_cheap_branches=True),
        chains,
        outlier_threshold=outlier_threshold,
        boundary_hit_rate=jnp.zeros(()),
        gradient_cost=np.inf,
    )


def assert_metric_equals(metric, covariance):
    whitened = metric.inverse @ covariance @ metric.inverse.T
    np.testing.assert_allclose(whitened, np.eye(3), atol=FIT_TOLERANCE)
    np.testing.assert_allclose(metric.inverse @ metric.factor, np.eye(3), atol=1e-5)


@pytest.mark.parametrize("dispersion", [0.2, 1, 100])
def test_fit_recovers_a_gaussian_at_any_dispersion(make_progress, make_gaussian_chains, dispersion):
    chains = make_gaussian_chains(COVARIANCE, dispersion)
    assert_metric_equals(run_update(make_progress(Phase.SEARCH), chains)[1], COVARIANCE)


def test_fit_excludes_outliers(make_progress, make_gaussian_chains):
    chains = make_gaussian_chains(COVARIANCE)
    chains = dataclasses.replace(
        chains, position=chains.position.at[0].set(1e3), potential=chains.potential.at[0].set(1e6)
    )
    _, metric = run_update(make_progress(Phase.SEARCH), chains, outlier_threshold=100.0)
    assert_metric_equals(metric, COVARIANCE)


@pytest.mark.parametrize(("next_fit_iteration", "remaining_iterations"), [(101, 20), (0, 2)])
def test_only_the_history_changes_between_fits(
    make_progress, make_gaussian_chains, next_fit_iteration, remaining_iterations
):
    chains = make_gaussian_chains(COVARIANCE)
    progress = make_progress(Phase.REFINEMENT, 100, remaining_iterations)
    state, metric = run_update(progress, chains, next_fit_iteration)
    chex.assert_trees_all_equal(
        metric, create_identity_metric(3, 64, np.float32, has_cheap_branches=True)
    )
    assert state.next_fit_iteration == next_fit_iteration
    (slot,) = np.flatnonzero(state.history.iterations == 100)
    np.testing.assert_array_equal(state.history.positions[slot], chains.position)


@pytest.mark.parametrize(
    ("phase", "iteration", "expected"),
    [(Phase.SEARCH, 0, 1), (Phase.SEARCH, 80, 91), (Phase.REFINEMENT, 80, 86)],
)
def test_fit_schedule(make_progress, make_gaussian_chains, phase, iteration, expected):
    state, _ = run_update(make_progress(phase, iteration, 10), make_gaussian_chains(COVARIANCE))
    assert state.next_fit_iteration == expected


def test_nonfinite_fit_keeps_the_previous_metric(make_progress, make_gaussian_chains):
    chains = make_gaussian_chains(COVARIANCE)
    state, metric = run_update(make_progress(Phase.SEARCH), chains, outlier_threshold=-1.0)
    chex.assert_trees_all_equal(
        metric, create_identity_metric(3, 64, np.float32, has_cheap_branches=True)
    )
    chex.assert_tree_all_finite(state.principal_direction)


def test_non_gaussianity_separates_a_gaussian_from_a_double_well(
    make_progress, make_gaussian_chains
):
    progress, gaussian = make_progress(Phase.REFINEMENT), make_gaussian_chains(np.eye(3))
    assert run_update(progress, gaussian)[0].non_gaussianity < FIT_TOLERANCE
    noise = gaussian.position
    double_well = State(jnp.sign(noise[::-1]) + 0.1 * noise, gaussian.potential, noise / 0.1)
    assert run_update(progress, double_well)[0].non_gaussianity == 1


def test_principal_direction_has_the_largest_whitened_variance(make_progress, make_gaussian_chains):
    # The chains are overdispersed along axis 1 only, and the fit stays the identity.
    scales, chains = jnp.array([1.0, 5.0, 1.0]), make_gaussian_chains(np.eye(3))
    chains = State(chains.position * scales, chains.potential, chains.gradient * scales)
    state, _ = run_update(make_progress(Phase.SEARCH), chains)
    np.testing.assert_allclose(np.abs(state.principal_direction), [0, 1, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("dimension", "chain_count", "expected"),
    [
        (128, 4, FittedDense),
        (129, 64, FittedLowRank),
        (512, 2048, FittedDense),
        (513, 4096, FittedLowRank),
    ],
)
def test_metric_structure_depends_on_dimension_and_chain_count(dimension, chain_count, expected):
    metric = create_identity_metric(dimension, chain_count, np.float32, has_cheap_branches=True)
    assert type(metric) is expected
