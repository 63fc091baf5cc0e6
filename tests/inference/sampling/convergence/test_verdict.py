"""Each check must detect its own defect in otherwise exact draws of a standard normal."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax import Status
from langevin_jax.diagnostics import diagnose
from langevin_jax.inference.sampling.convergence.stationarity import measure_stationarity
from langevin_jax.inference.sampling.convergence.verdict import (
    check_convergence,
    choose_superchain_count,
)
from langevin_jax.inference.sampling.draw_buffer import GradientSums
from langevin_jax.inference.sampling.rounds import RoundResult
from langevin_jax.inference.sampling.transition_counts import TransitionCounts


def compute_verdict(draws, divergence_count=0):
    chain_count, draw_count = draws.shape[:2]
    positions = jnp.asarray(draws.swapaxes(0, 1), jnp.float32)
    zeros = jnp.zeros(chain_count, int)
    sums = GradientSums(draw_count, 0, positions.sum(0), (positions**2).sum(0))
    result = RoundResult(
        draws=draws,
        potentials=draws[..., 0],
        divergences=None,
        acceptance_rate=None,
        transition_counts=TransitionCounts(zeros, zeros + divergence_count, zeros, zeros, zeros),
        stationarity=measure_stationarity(positions, sums),
        slowest_coordinates=None,
        trajectory_count=draw_count,
        gradient_count=0,
    )
    adaptation = types.SimpleNamespace(status=Status.OK)
    sampler = types.SimpleNamespace(thinning=jnp.int32(1), adaptation=adaptation)
    diagnostics = diagnose(draws, choose_superchain_count(chain_count))
    return check_convergence(result, diagnostics, sampler, 2000)


def draw_normals(seed=0, shape=(64, 96, 3)):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("shape", [(64, 96, 3), (4, 1504, 3), (2048, 32, 3)])
def test_stationary_chains_pass_at_any_chain_count(shape):
    def draw_autocorrelated(seed):
        draws = draw_normals(seed, shape)
        for index in range(1, shape[1]):
            draws[:, index] = 0.3 * draws[:, index - 1] + 0.91**0.5 * draws[:, index]
        return draws

    assert (
        sum(compute_verdict(draw_autocorrelated(seed)).status != Status.OK for seed in range(20))
        <= 1
    )


def test_a_stuck_chain_fails():
    draws = draw_normals()
    draws[5, :, 1] = 0.1
    assert compute_verdict(draws).few_draws.tolist() == [False, True, False]


def test_chains_with_another_std_fail():
    draws = draw_normals()
    draws[:16, :, 2] *= 0.3
    assert compute_verdict(draws).chains_differ.tolist() == [False, False, True]


def test_a_shared_drift_fails():
    draws = draw_normals()
    draws[..., 0] += np.linspace(-0.25, 0.25, 96)
    assert compute_verdict(draws).drifts.tolist() == [True, False, False]


def test_a_missing_tail_fails_though_the_chains_agree():
    draws = draw_normals()
    draws[..., 1] = np.where(draws[..., 1] > 1.3, draws[..., 1] - 1.3, draws[..., 1])
    verdict = compute_verdict(draws)
    assert verdict.breaks_stein.tolist() == [False, True, False]
    assert not verdict.chains_differ.any()
    assert verdict.status == Status.NOT_CONVERGED


def test_one_long_excursion_in_a_tail_fails():
    draws = draw_normals()
    draws[9, 40:50, 2] = 14
    verdict = compute_verdict(draws)
    assert verdict.lingers.tolist() == [False, False, True]
    assert not verdict.few_draws.any()


def test_divergences_fail():
    assert compute_verdict(draw_normals(), divergence_count=1).status == Status.NOT_CONVERGED
