"""`sample` on the fused back end. Calls with one function and shape share a compiled program."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from jax.sharding import Mesh
from scipy import stats

import langevin_jax as lj
from benchmarks import kills
from benchmarks.numpyro_models import cases
from benchmarks.problems import published
from langevin_jax.engine.io import checkpointer, progress
from langevin_jax.inference.sampling import fused_rounds
from tests.backends import count_kernel_builds
from tests.inference.sampling.test_sample import assert_moments_match

KEY = jax.random.key(0)
START = np.zeros(3, np.float32)
SCALES = np.float32([0.1, 1, 10])


def compute_potential(x, data):
    center, sign = data
    return sign * jnp.sum(((x - center) / SCALES) ** 2) / 2


def run_sampler(center=1.0, sign=1.0, start=START, key=KEY, backend="fused", **options):
    target = lj.Potential(compute_potential, (jnp.float32(center), jnp.float32(sign)))
    return lj.sample(key, target, start, num_chains=64, backend=backend, **options)


@pytest.fixture(scope="module")
def posterior():
    """It compiles the eager program of `run_sampler` so that a launch makes only a few draws."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_rounds, "BATCH_WORK", fused_rounds.BATCH_WORK / 2**12)
        yield run_sampler()


def test_draws_have_the_target_moments(posterior):
    assert posterior.backend.startswith("fused")
    assert_moments_match(posterior, 1, SCALES)
    expected = jax.vmap(jax.vmap(lambda x: compute_potential(x, (1, 1))))(posterior.draws)
    np.testing.assert_allclose(posterior.potentials, expected, rtol=1e-4, atol=1e-5)
    assert 0.6 < posterior.acceptance_rate.mean() < 1


@pytest.mark.usefixtures("posterior")
def test_new_data_and_keys_build_no_kernel():
    build_count = count_kernel_builds()
    assert_moments_match(run_sampler(center=-20, key=jax.random.key(1)), -20, SCALES)
    assert count_kernel_builds() == build_count


@pytest.mark.usefixtures("posterior")
def test_a_bad_start_and_a_runaway_raise():
    with pytest.raises(ValueError, match="not finite at the start"):
        run_sampler(center=np.nan)
    with pytest.raises(lj.DivergenceError, match=r"lj\.LogDensity"):
        run_sampler(sign=-1)


def shorten_trajectories(state):
    """The same chains with a kernel that mixes too slowly to converge in one round."""
    kernel = state.kernel
    kernel = kernel.replace(step_size=0.3 * kernel.step_size, duration=0.3 * kernel.duration)
    return dataclasses.replace(state, kernel=kernel)


def test_a_small_budget_is_not_exceeded(posterior):
    with pytest.warns(lj.ConvergenceWarning, match="max_steps"):
        result = run_sampler(start=shorten_trajectories(posterior.state), max_steps=200)
    assert result.num_steps <= 200
    assert np.isfinite(result.draws).all()


def test_later_rounds_thin_the_draws(posterior):
    result = run_sampler(start=shorten_trajectories(posterior.state))
    assert result.state.thinning > posterior.state.thinning
    assert_moments_match(result, 1, SCALES)
    # The draws of all rounds have the same thinning, and none is duplicated.
    squared_jumps = np.mean(np.diff(result.draws / SCALES, axis=1) ** 2, (0, 2))
    assert squared_jumps.min() > 0.4 * squared_jumps.mean()


def test_later_rounds_give_the_draws_of_xla(posterior):
    # The minimum thinning depends on the back end's cost of a gradient, so start above it.
    start = dataclasses.replace(shorten_trajectories(posterior.state), thinning=jnp.int32(4))
    actual, expected = (run_sampler(start=start, backend=x) for x in ("fused", "xla"))
    assert actual.state.thinning == expected.state.thinning > start.thinning
    assert actual.num_steps == expected.num_steps
    # Rounding can change an accept decision, after which that chain differs for a few draws.
    is_close = np.abs(actual.draws - expected.draws) < 1e-3 * SCALES
    assert is_close.all((1, 2)).mean() > 0.9


def test_pauses_change_no_bit(posterior, tmp_path, monkeypatch):
    options = {"checkpoint": lj.Checkpoint(tmp_path / "saves", 0), "stream_to": tmp_path / "x.zarr"}
    save = checkpointer.Checkpointer.save
    conditions = [
        lambda state: state.step > 0 and state.draw_count == 0,
        lambda state: 0 < state.draw_count < state.num_draws,
        lambda state: state.draw_count == state.num_draws,
    ]

    def save_and_exit(self, state):
        if conditions[0](state):
            save(self, state)
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(progress, "FIRST_SLICE_STEPS", 8)
        patch.setattr(progress, "MAX_SLICE_STEPS", 20)
        patch.setattr(checkpointer.Checkpointer, "save", save_and_exit)
        while conditions:
            with pytest.raises(SystemExit):
                run_sampler(**options)
            del conditions[0]
    chex.assert_trees_all_equal(run_sampler(**options), posterior)
    np.testing.assert_array_equal(xarray.open_zarr(options["stream_to"])["x"], posterior.draws)


def test_each_entry_of_a_vmap_under_jit_has_its_own_outcome():
    centers, signs = np.float32([1, -20, np.nan, 0]), np.float32([1, 1, 1, -1])
    batch = jax.jit(jax.vmap(run_sampler))(centers, signs)
    assert batch.backend.startswith("fused")
    assert batch.status.tolist() == [0, 0, lj.Status.BAD_START, lj.Status.DIVERGED]
    assert np.isnan(batch.draws[2:]).all()
    for index in range(2):
        assert_moments_match(batch[index], centers[index], SCALES)


def test_a_mesh_that_does_not_divide_the_chains():
    result = run_sampler(mesh=Mesh(jax.devices("cpu")[:3], "chains"))
    assert result.backend.startswith("fused")
    assert len(result.draws.sharding.device_set) == 3
    assert_moments_match(result, 1, SCALES)


@pytest.mark.usefixtures("posteriors")
def test_matches_a_published_posterior():
    problem = published()["garch11"]()
    target = lj.Potential(problem.potential)
    result = lj.sample(KEY, target, np.zeros(problem.size), backend="fused")
    assert result.converged
    assert problem.is_right(problem.values(result.draws))


def test_matches_the_conjugate_posterior_of_a_numpyro_model():
    case = cases()["simplex"]
    result = lj.sample(KEY, *lj.from_numpyro(case.model, case.args), backend="fused")
    expected = stats.dirichlet(2 + case.args[0].sum(0))
    result = dataclasses.replace(result, draws=result.draws["shares"])
    assert_moments_match(result, expected.mean(), np.sqrt(expected.var()))


@pytest.mark.usefixtures("compiled_as_usual")
def test_a_killed_call_resumes_to_the_uninterrupted_result(tmp_path):
    call = functools.partial(kills.run_sample, backend="fused")
    outcomes = kills.kill_and_resume(call, tmp_path, 2)
    assert [outcome.is_identical for outcome in outcomes] == [True] * 2
    assert outcomes[-1].step > 0
