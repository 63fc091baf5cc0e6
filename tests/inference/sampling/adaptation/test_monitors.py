"""The components that decide the phase, limit the trajectory length and detect failures."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax import Status
from langevin_jax.engine.sharding import Devices
from langevin_jax.inference.sampling.adaptation.boundary import init_boundary, update_boundary
from langevin_jax.inference.sampling.adaptation.chain_statistics import estimate_median
from langevin_jax.inference.sampling.adaptation.failure import init_failure, update_failure
from langevin_jax.inference.sampling.adaptation.outliers import restart_outliers
from langevin_jax.inference.sampling.adaptation.phase import Phase, init_phase, update_phase

ALL_INLIERS = np.ones(64, bool)


@jax.jit
def get_phase_sequence(chains, is_inlier=ALL_INLIERS, potential_drift=0.0, boundary_hit_rate=0.0):
    def run_update(state, _):
        potential = chains.potential + potential_drift * state.iteration
        next_state = update_phase(
            state,
            dataclasses.replace(chains, potential=potential),
            is_inlier=is_inlier,
            median_potential=estimate_median(potential),
            boundary_hit_rate=boundary_hit_rate,
        )
        return next_state, state.phase

    return jax.lax.scan(run_update, init_phase(64, np.float32), length=40)[1]


def test_stationary_chains_pass_through_each_phase(make_gaussian_chains):
    phases = get_phase_sequence(make_gaussian_chains(np.eye(4)))
    assert phases.tolist() == [Phase.SEARCH] * 4 + [Phase.REFINEMENT] * 10 + [Phase.SAMPLING] * 26


def test_an_outlier_extends_the_search(make_gaussian_chains):
    phases = get_phase_sequence(make_gaussian_chains(np.eye(4)), is_inlier=np.arange(64) > 0)
    assert (phases == Phase.SEARCH).sum() == 15


@pytest.mark.parametrize(("dispersion", "potential_drift"), [(2, 0.0), (0.5, 0.0), (1, -3.0)])
def test_nonstationary_chains_stay_in_the_search(make_gaussian_chains, dispersion, potential_drift):
    chains = make_gaussian_chains(np.eye(4), dispersion)
    assert (get_phase_sequence(chains, potential_drift=potential_drift) == Phase.SEARCH).all()


def test_a_low_virial_passes_with_a_support_boundary(make_gaussian_chains):
    chains = make_gaussian_chains(np.eye(4), dispersion=0.5)
    assert get_phase_sequence(chains, boundary_hit_rate=0.1)[-1] == Phase.SAMPLING


def test_boundary_limit_shrinks_with_frequent_hits_and_then_grows():
    def run_update(state, hit_count):
        left_support = jnp.arange(64) < hit_count
        return update_boundary(state, 2.0, left_support=left_support, is_inlier=ALL_INLIERS)

    assert run_update(init_boundary(np.float32), 16).max_trajectory_length == np.inf
    state = run_update(init_boundary(np.float32), 64)
    np.testing.assert_allclose([state.max_trajectory_length, state.hit_rate], [0.8, 0.2], rtol=1e-6)
    np.testing.assert_allclose(run_update(state, 0).max_trajectory_length, 0.88, rtol=1e-6)


@pytest.mark.parametrize(
    ("position", "potential", "expected"),
    [
        (1.0, 1e4, Status.OK),
        (1.0, 1e8, Status.ROUNDING),
        (1e18, 1.0, Status.DIVERGED),
        (1.0, -1e8, Status.DIVERGED),
    ],
)
def test_failure_status_after_31_iterations(make_progress, position, potential, expected):
    state, potential = init_failure(np.float32), jnp.float32(potential)
    progress = dataclasses.replace(make_progress(Phase.SEARCH), smoothed_potential=potential)
    for _ in range(31):
        state = update_failure(state, progress, jnp.full((64, 2), position), potential)
    assert state.status == expected


@pytest.mark.parametrize("should_restart", [False, True])
def test_outliers_restart_from_inliers(should_restart):
    indices = np.arange(200)
    is_inlier = indices % 5 > 0
    sources = restart_outliers(jnp.asarray(indices), is_inlier, should_restart, Devices.of(None))
    np.testing.assert_array_equal(sources[is_inlier], indices[is_inlier])
    assert is_inlier[sources].all() if should_restart else (sources == indices).all()
