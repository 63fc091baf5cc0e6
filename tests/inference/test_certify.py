import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax import theory
from langevin_jax.core.pooling import ChainBatch
from langevin_jax.inference.certificates.probe import Probe

KEY = jax.random.key(0)
NORMALS = np.random.default_rng(0).normal(size=(4096, 1))
ONES = lj.Chains(np.ones((4096, 1)))


def well(amplitude):
    return lj.examples.cosine_well(1, amplitude)


def certify(target, start=ONES, step_size=0.01, **options):
    return lj.certify(
        KEY, target, start, step_size=step_size, num_steps=100, record_every=10, **options
    )


@pytest.mark.parametrize(
    ("amplitude", "mean", "variance", "h", "best", "girsanov"),
    [
        (0.0, 1, 0.25, 0.1, 4.9224e-3, 2.5953e-2),
        (0.0, 1, 0.25, 0.01, 3.5264e-5, 2.5093e-3),
        (0.0, 2, 0, 0.01, 1.2227e-4, 2.5192e-3),
        (2.0, 0, 1, 0.02, 3.1804e-3, 4.5164e-2),
        (2.0, 0, 1, 0.01, 7.0992e-4, 2.2541e-2),
        pytest.param(2.0, 1, 0, 0.01, 1.7705e-3, 2.2541e-2, marks=pytest.mark.smoke),
    ],
)
def test_reference_values(amplitude, mean, variance, h, best, girsanov):
    start, at = lj.Chains(mean + variance**0.5 * NORMALS), round(0.1 / h) - 1
    found = certify(well(amplitude), start, h, start_fisher=1 / variance if variance else None)
    assert found.is_certificate
    assert found.times[at] == pytest.approx(1)
    assert abs(found.kl[at] - best) < 4 * found.kl_error[at] < 0.04 * best
    assert found.kl_girsanov[at] == pytest.approx(girsanov, rel=0.01)
    np.testing.assert_allclose(sum(found.terms.values()), found.kl, 1e-5)
    assert np.all(found.kl <= np.minimum(found.kl_mou, found.kl_girsanov))


@pytest.mark.parametrize(("axis", "first", "size", "real"), [(-1, 32, 384, 384), (0, 21, 37, 30)])
def test_group_means_of_any_block(axis, first, size, real):
    drift, signs, product = np.random.default_rng(0).normal(size=(3, size, 2))
    ids, square, slope = first + np.arange(size), np.sum(drift**2, 1), np.mean(product**2, 1)
    rows = np.c_[signs * product, product**2, square, square**2, slope > 1, (slope > 1) * slope]
    probe = Probe(*(np.moveaxis(x, 0, axis) for x in (drift, signs, product)), np.ones(size))
    found = jax.jit(Probe.pool)(probe, ChainBatch(np.uint32(ids), np.arange(size) < real, axis))
    groups = [rows[:real][ids[:real] % 16 == group] for group in range(16)]
    assert found.count.tolist() == list(map(len, groups))
    np.testing.assert_allclose(found.mean, [x.mean(0) for x in groups], 1e-5, 1e-6)


def test_a_start_is_rough_unless_its_fisher_information_is_given():
    start = lj.Chains(NORMALS)
    unknown, given = certify(well(0.0), start), certify(well(0.0), start, start_fisher=1.0)
    assert unknown.kl[-1] > 3 * given.kl[-1]
    assert unknown.terms["girsanov"][-1] > 0 == given.terms["girsanov"][-1]
    assert given.dominant_term == "fisher"


def test_without_a_hessian_constant_only_girsanov_is_left():
    found = certify(well(2.0), hessian_lipschitz=math.inf)
    assert np.all(found.kl == found.kl_girsanov)
    assert np.all(found.kl_mou == math.inf)
    assert found.dominant_term == "girsanov"


def test_estimated_constants_are_no_certificate():
    found = certify(well(2.0).target)
    assert found.constants.smoothness == pytest.approx(3, rel=0.01)
    assert found.constants.hessian_lipschitz == pytest.approx(2, rel=0.01)
    assert not found.is_certificate
    assert "not a certificate" in repr(found)
    assert found.kl[-1] == pytest.approx(float(certify(well(2.0)).kl[-1]), rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smoothness": 2.0}, "smoothness is given as 2, but"),
        ({"hessian_lipschitz": 1.9}, "hessian_lipschitz is given as 1.9"),
        ({"start_fisher": 100.0}, "start_fisher .* at least inf"),
        ({"start_fisher": 0.7, "start": lj.Chains(NORMALS)}, "start_fisher is given as 0.7"),
        ({"start_kl": 1.0}, "from a point it is infinite"),
        ({"log_sobolev": 0.01}, "needs start_kl"),
        ({"smoothness": -1.0}, "smoothness must be finite"),
        ({"start_fisher": [1.0, 1.0]}, "vector of 1"),
        ({"start": jnp.ones(1)}, "give num_chains"),
        ({"start": jnp.ones(2), "num_chains": 32}, "dimension 2"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        certify(well(2.0), **options)


def test_one_steep_chain_refutes_the_smoothness():
    # Only the last chain starts at the steepest point, and it is not among the scouts.
    start = lj.Chains(np.append(np.zeros(4095), math.pi)[:, None])
    with pytest.raises(ValueError, match=r"smoothness is given as 2.9, .* at least (3|2\.99)"):
        certify(well(2.0), start, 1e-4, smoothness=2.9)


def test_a_failure_of_the_scouts_is_reported_for_all_chains():
    with pytest.raises(lj.DivergenceError) as caught:
        certify(well(2.0), step_size=1e9)
    assert len(caught.value.chains) == len(caught.value.run.failed) > 64


def test_a_jump_in_the_drift_refutes_the_smoothness():
    target = lj.Potential(lambda x: jnp.abs(x).sum())
    with pytest.raises(ValueError, match="smoothness is given as 1"):
        certify(target, smoothness=1.0, hessian_lipschitz=0.0)


def test_an_example_with_no_smoothness_is_refused():
    with pytest.raises(ValueError, match=r"lj\.bias"):
        certify(lj.examples.quartic_well())


def test_a_traced_non_reversible_pytree(x64):
    matrix, h, steps = np.array([[1.0, 2.0], [-2.0, 2.0]]), 0.02, 50
    known = lj.examples.linear_drift(matrix).constants
    target = lj.Drift(lambda x: {"a": -x["a"] - 2 * x["b"], "b": 2 * x["a"] - 2 * x["b"]})
    first, limit = theory.Gaussian.of([1.0, 0.0]), theory.stationary_law(matrix)
    normals = np.random.default_rng(0).normal(size=(2, 1024))
    start, start_kl = lj.Chains({"a": 1 + normals[0], "b": normals[1]}), lj.flows.kl(first, limit)

    def run(smoothness, step_size):
        options = {"smoothness": smoothness, "start_fisher": np.ones(2), "start_kl": start_kl}
        return lj.certify(
            KEY, target, start, step_size=step_size, num_steps=steps, constants=known, **options
        )

    batch = jax.jit(jax.vmap(run))(np.array([1, 0.9, 1]) * known.smoothness, np.array([h, h, 1e9]))
    assert batch.status.tolist() == [0, lj.Status.ASSUMPTION_FAILED, lj.Status.DIVERGED]
    assert np.isnan(batch.kl[1:]).all()
    with pytest.raises(lj.DivergenceError):
        batch.check()
    with pytest.raises(ValueError, match="smoothness"):
        jax.tree.map(lambda x: x[:2], batch).check()

    found = jax.tree.map(lambda x: x[0], batch).check()
    laws = theory.ula_law(matrix, first, h, np.arange(steps + 1))
    statistics, last = theory.linear_statistics(matrix, laws), jax.tree.map(lambda x: x[-1], laws)
    each = theory.best_step(known, h, statistics)[:-1]
    # The weight recursion with exact means. The rotation keeps it 40% above the truth.
    weights, slopes, twist = [np.ones(2)], -matrix.diagonal(), 2.0**2
    for _ in range(steps):
        grown = weights[-1] * ((1 + h * slopes) ** 2 + h**2 * twist) + 2 * h
        weights.append(grown / (1 + weights[-1] * h * twist / 2))
    fisher = np.sum(1 / np.array(weights), 1)
    tracked = theory.best_step(known, h, replace(statistics, fisher_information=fisher))[:-1]
    assert found.kl.dtype == np.float64
    assert statistics.fisher_information[-1] < found.fisher_information[0]
    assert found.fisher_information[0] == pytest.approx(fisher[-1], rel=0.01)
    assert lj.flows.kl(last, theory.diffusion_law(matrix, first, 1.0)) < each.sum() < found.kl[0]
    assert abs(found.kl[0] - tracked.sum()) < 4 * found.kl_error[0] < 0.1 * found.kl[0]
    fading = np.exp(-known.log_sobolev * h * np.arange(steps, -1, -1))
    recursion = fading @ np.append(start_kl, 2 * each)
    assert lj.flows.kl(last, limit) < recursion < found.kl_to_target[0] < 1.05 * recursion
    assert lj.flows.wasserstein2(last, limit) < found.wasserstein_to_target[0]
    assert lj.flows.total_variation(last, limit) < found.total_variation_to_target[0] < 1
