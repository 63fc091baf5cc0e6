import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.phase import Phase
from langevin_jax.inference.sampling.adaptation.preconditioner import FittedDense
from langevin_jax.inference.sampling.adaptation.trajectory_length import (
    init_trajectory_length,
    update_trajectory_length,
)

LENGTH_PER_STD = CONFIG.trajectory_length.length_per_std


@jax.jit
def run_to_fixed_point(
    progress, chains, *, metric_scale=1.0, non_gaussianity=0.0, step_size=1.0, max_length=np.inf
):
    """Return the principal variance and the length after 100 updates on the same chains."""
    identity = jnp.eye(2)

    def run_update(state, _):
        return update_trajectory_length(
            state,
            progress,
            FittedDense(identity * metric_scale, identity / metric_scale),
            chains,
            is_inlier=jnp.ones(64, bool),
            principal_direction=identity[0],
            non_gaussianity=non_gaussianity,
            step_size=step_size,
            max_length=max_length,
        )

    state, lengths = jax.lax.scan(run_update, init_trajectory_length(np.float32), length=100)
    return state.principal_variance, lengths[-1]


@pytest.mark.parametrize(("std", "metric_scale"), [(1, 1.0), (5, 1.0), (50, 10.0)])
def test_length_is_proportional_to_the_whitened_std(
    make_progress, make_gaussian_chains, std, metric_scale
):
    chains = make_gaussian_chains(np.diag([std**2, 1.0]))
    variance, length = run_to_fixed_point(
        make_progress(Phase.REFINEMENT), chains, metric_scale=metric_scale
    )
    np.testing.assert_allclose(variance, (std / metric_scale) ** 2, rtol=1e-5)
    np.testing.assert_allclose(length, LENGTH_PER_STD * std / metric_scale, rtol=1e-5)


def test_search_corrects_for_overdispersed_chains(make_progress, make_gaussian_chains):
    chains = make_gaussian_chains(np.diag([4.0, 1.0]), dispersion=10)
    # The virial in the denominator has no Bessel correction.
    variance, _ = run_to_fixed_point(make_progress(Phase.SEARCH), chains)
    np.testing.assert_allclose(variance, 4 * 64 / 63, rtol=1e-5)
    variance, _ = run_to_fixed_point(make_progress(Phase.REFINEMENT), chains)
    np.testing.assert_allclose(variance, 400, rtol=1e-5)


@pytest.mark.parametrize(
    ("phase", "options", "expected"),
    [
        (Phase.REFINEMENT, {"non_gaussianity": 1.0}, 1.3 * LENGTH_PER_STD),
        (Phase.REFINEMENT, {"max_length": 0.5}, 0.5),
        (Phase.REFINEMENT, {"step_size": 1e-4}, 1024e-4),
        (Phase.SEARCH, {"step_size": 0.1}, 0.3),
    ],
)
def test_extension_and_upper_bounds(make_progress, make_gaussian_chains, phase, options, expected):
    progress, chains = make_progress(phase, iteration=10), make_gaussian_chains(np.eye(2))
    _, length = run_to_fixed_point(progress, chains, **options)
    np.testing.assert_allclose(length, expected, rtol=1e-5)


@pytest.mark.parametrize("dispersion", [0, 1e25])
def test_degenerate_chains_give_the_default_length(make_progress, make_gaussian_chains, dispersion):
    with np.errstate(over="ignore"):
        chains = make_gaussian_chains(np.eye(2), dispersion)
    _, length = run_to_fixed_point(make_progress(Phase.REFINEMENT), chains)
    np.testing.assert_allclose(length, LENGTH_PER_STD, rtol=1e-5)
