import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax.inference.sampling.adaptation.config import CONFIG
from langevin_jax.inference.sampling.adaptation.phase import Phase
from langevin_jax.inference.sampling.adaptation.step_size import init_step_size, update_step_size
from langevin_jax.integrators.trajectories import TrajectoryInfo

CHAIN_COUNT = 64
STEP_SIZE = 0.1
IS_FIRST_CHAIN = np.arange(CHAIN_COUNT) == 0


@jax.jit
def run_update(
    progress,
    probability,
    *,
    state=None,
    step_size=STEP_SIZE,
    divergent=False,
    left_support=False,
    is_inlier=True,
    non_gaussianity=0.0,
    max_step_size=np.inf,
):
    probability, divergent, left_support, is_inlier = (
        jnp.broadcast_to(x, CHAIN_COUNT) for x in (probability, divergent, left_support, is_inlier)
    )
    return update_step_size(
        state or init_step_size(CHAIN_COUNT, np.float32),
        progress,
        step_size,
        jnp.ones(CHAIN_COUNT),
        TrajectoryInfo(None, probability, None, None, divergent, left_support, None, None),
        is_inlier=is_inlier,
        non_gaussianity=non_gaussianity,
        max_step_size=max_step_size,
    )


@pytest.mark.parametrize(
    ("phase", "non_gaussianity", "expected_acceptance"),
    [(Phase.SEARCH, 0.0, 0.7), (Phase.REFINEMENT, 0.0, 0.8), (Phase.REFINEMENT, 1.0, 0.88)],
)
@pytest.mark.parametrize("initial_step_size", [0.01, 1.0])
def test_converges_to_the_target_acceptance_rate(
    make_progress, phase, non_gaussianity, expected_acceptance, initial_step_size
):
    progress, step_size = make_progress(phase), np.float32(initial_step_size)
    for _ in range(100):
        probability = np.exp(-((step_size / 0.3) ** 2))
        _, step_size, _ = run_update(
            progress, probability, step_size=step_size, non_gaussianity=non_gaussianity
        )
    assert probability == pytest.approx(expected_acceptance, abs=1e-4)


def test_search_ignores_the_placeholder_info_at_iteration_0(make_progress):
    _, step_size, scales = run_update(make_progress(Phase.SEARCH, iteration=0), 0.0)
    assert step_size == pytest.approx(STEP_SIZE)
    np.testing.assert_array_equal(scales, 1)


@pytest.mark.parametrize(
    ("left_support", "log_change"),
    [(False, CONFIG.step_size.rejection_log_change), (True, CONFIG.step_size.boundary_log_change)],
)
def test_search_shrinks_only_the_rejected_chain(make_progress, left_support, log_change):
    _, step_size, scales = run_update(
        make_progress(Phase.SEARCH),
        np.where(IS_FIRST_CHAIN, 0, 0.7),
        left_support=IS_FIRST_CHAIN & left_support,
    )
    expected = STEP_SIZE * np.exp(IS_FIRST_CHAIN * log_change)
    np.testing.assert_allclose(step_size * scales, expected, rtol=1e-5)


def test_step_size_respects_its_upper_bounds(make_progress):
    _, step_size, _ = run_update(make_progress(Phase.SEARCH), 1.0, step_size=1.3)
    assert step_size == pytest.approx(CONFIG.step_size.max_search_step_size)
    _, step_size, _ = run_update(make_progress(Phase.REFINEMENT), 1.0, max_step_size=0.05)
    assert step_size == pytest.approx(0.05)


@pytest.mark.parametrize(
    "flags", [{"left_support": IS_FIRST_CHAIN}, {"is_inlier": ~IS_FIRST_CHAIN}]
)
def test_refinement_excludes_boundary_hits_and_outliers(make_progress, flags):
    progress, probability = make_progress(Phase.REFINEMENT), np.where(IS_FIRST_CHAIN, 0, 0.8)
    assert run_update(progress, probability, **flags)[1] == pytest.approx(STEP_SIZE)
    assert run_update(progress, probability)[1] < 0.999 * STEP_SIZE


def test_divergence_shrinks_the_step_more_than_a_rejection(make_progress):
    progress, probability = make_progress(Phase.REFINEMENT), np.where(IS_FIRST_CHAIN, 0, 0.8)
    after_divergence = run_update(progress, probability, divergent=IS_FIRST_CHAIN)[1]
    assert after_divergence < run_update(progress, probability)[1]


def test_gain_is_halved_in_the_final_iterations(make_progress):
    early, final = (
        run_update(make_progress(Phase.REFINEMENT, remaining_iterations=count), 1.0)[1] / STEP_SIZE
        for count in (5, 4)
    )
    assert final**2 == pytest.approx(float(early), rel=1e-5)


def test_refinement_shrinks_the_scale_of_a_stuck_chain(make_progress):
    state = dataclasses.replace(
        init_step_size(CHAIN_COUNT, np.float32), acceptance_rates=np.where(IS_FIRST_CHAIN, 0.1, 0.8)
    )
    state, _, scales = run_update(make_progress(Phase.REFINEMENT), 0.0, state=state)
    np.testing.assert_array_equal(scales, np.where(IS_FIRST_CHAIN, 0.5, 1))
    np.testing.assert_allclose(state.acceptance_rates[:2], [0.07, 0.56], rtol=1e-6)
