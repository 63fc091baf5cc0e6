import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.integrate import quad_vec

from langevin_jax.targets import examples

pytestmark = pytest.mark.usefixtures("x64")

FEATURES = np.random.default_rng(0).normal(size=(12, 2))
DENSITIES = {
    "diagonal": lambda: examples.gaussian(mean=[1.0, -2.0], variance=[0.5, 3.0]),
    "dense": lambda: examples.gaussian(mean=1.0, covariance=[[2.0, -0.9], [-0.9, 1.0]]),
    "cosine": lambda: examples.cosine_well(2),
    "ripple": lambda: examples.cosine_well(2, -0.2, 2.0),
    "quartic": lambda: examples.quartic_well(2),
    "mixture": lambda: examples.mixture(2, 2.0),
    "funnel": lambda: examples.funnel(2, 0.5),
    "banana": lambda: examples.banana(0.1, 2.0),
    "student": lambda: examples.student_t(2, 12.0),
}
DRIFTS = DENSITIES | {
    "linear": lambda: examples.linear_drift(mean=[1.0, 0.5]),
    "logistic": lambda: examples.logistic_regression(FEATURES, FEATURES[:, 0] > 0.3, 2.0),
}


@jax.jit
def potentials(target, points):
    return jax.vmap(target.potential)(points)


@jax.jit
def drifts_and_jacobians(target, points):
    return jax.vmap(lambda x: (target.drift(x), jax.jacfwd(target.drift)(x)))(points)


@pytest.mark.parametrize("name", DENSITIES)
def test_moments_match_the_potential_summed_on_a_grid(name):
    example = DENSITIES[name]()
    axis = np.linspace(-30, 30, 601)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    mass = np.exp(-np.asarray(potentials(example.target, points))) * 0.1**2
    covariance = np.diag(example.variance) if example.covariance is None else example.covariance
    assert np.log(mass.sum()) == pytest.approx(example.log_normaliser, abs=1e-6)
    np.testing.assert_allclose(np.average(points, 0, mass), example.mean, atol=1e-6)
    np.testing.assert_allclose(np.cov(points.T, aweights=mass, ddof=0), covariance, atol=1e-6)
    np.testing.assert_allclose(np.diag(covariance), example.variance)


@pytest.mark.parametrize("name", DRIFTS)
def test_constants_hold_and_are_not_slack(name):
    example = DRIFTS[name]()
    known, random = example.constants, np.random.default_rng(1)
    x = random.normal(size=(4000, 2)) * random.choice([0.3, 2.0, 5.0], (4000, 1))
    x[0] = 0
    nudge = 1e-5 * random.normal(size=x.shape)
    drift, jacobian = map(np.asarray, drifts_and_jacobians(example.target, x))
    change = np.asarray(drifts_and_jacobians(example.target, x + nudge)[1]) - jacobian
    assert np.linalg.norm(drift[0]) == pytest.approx(known.drift_at_origin)
    assert np.allclose(jacobian, jacobian.mT) == known.is_gradient
    if known.smoothness is not None:
        seen = np.linalg.norm(jacobian, 2, (1, 2)).max()
        assert 0.95 * known.smoothness <= seen <= known.smoothness + 1e-9
        seen = (np.linalg.norm(change, 2, (1, 2)) / np.linalg.norm(nudge, axis=1)).max()
        share = 0.3 if name == "logistic" else 0.95  # its constant assumes the worst of each row
        assert share * known.hessian_lipschitz <= seen <= known.hessian_lipschitz + 1e-6
    if known.dissipativity is not None:
        excess = ((drift + known.dissipativity * x) * x).sum(1)
        assert excess.max() <= known.dissipativity_offset + 1e-9
    if known.strong_convexity is not None:
        assert np.linalg.eigvalsh(-jacobian).min() >= known.strong_convexity - 1e-9
    if known.poincare is not None and example.variance is not None:
        assert known.log_sobolev <= known.poincare <= 1 / example.variance.max() + 1e-9


@pytest.mark.smoke
def test_wells_match_reference_values():
    cosine, quartic = examples.cosine_well(), examples.quartic_well()
    found = [cosine.log_normaliser, *cosine.variance, quartic.log_normaliser, *quartic.variance]
    assert found == pytest.approx([0.28750834, 3.30453994, 0.67992624, 0.83274549], abs=1e-8)
    assert cosine.constants.poincare <= 0.20402773


def test_linear_drift_has_a_stationary_law_only_when_stable():
    np.testing.assert_allclose(
        examples.linear_drift().covariance, [[7 / 9, 1 / 9], [1 / 9, 11 / 18]]
    )
    rotation = examples.linear_drift([[0.0, 1.0], [-1.0, 0.0]])
    assert rotation.variance is None
    assert rotation.constants.dissipativity is None


def test_eight_schools_moments_match_its_potential():
    example = examples.eight_schools()
    _, unravel = ravel_pytree(example.position)

    @jax.jit
    def quadratic(tau):  # given tau, the potential is quadratic in the rest
        def potential(rest):
            return example.target.potential(unravel(jnp.insert(rest, 1, tau)))

        return *jax.value_and_grad(potential)(jnp.zeros(9)), jax.hessian(potential)(jnp.zeros(9))

    def integrand(tau):
        value, slope, hessian = map(np.asarray, quadratic(tau))
        covariance = np.linalg.inv(hessian)
        mean = -covariance @ slope
        mass = np.exp(-value - slope @ mean / 2) * np.linalg.det(2 * np.pi * covariance) ** 0.5
        square = mean**2 + np.diag(covariance)
        return mass * np.r_[1, np.insert(mean, 1, tau), np.insert(square, 1, tau**2)]

    total = quad_vec(integrand, 0.0, 2000.0)[0]
    mean, square = np.split(total[1:] / total[0], 2)
    assert example.log_normaliser == pytest.approx(np.log(total[0]))
    np.testing.assert_allclose(ravel_pytree(example.mean)[0], mean, rtol=1e-6)
    np.testing.assert_allclose(ravel_pytree(example.variance)[0], square - mean**2, rtol=1e-6)


def test_examples_of_one_shape_share_a_program():
    first, second = examples.cosine_well(3), examples.cosine_well(3, 1, 5)
    assert jax.tree.structure(first.target) == jax.tree.structure(second.target)
    assert jax.tree.leaves(second.target) == [1.0, 5.0]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: examples.gaussian(3, mean=[0.0, 1.0]), "disagree"),
        (lambda: examples.gaussian(variance=[1.0, 0.0]), "positive"),
        (lambda: examples.gaussian(covariance=[[1.0, 2.0], [2.0, 1.0]]), "positive"),
        (lambda: examples.gaussian(covariance=[[1.0, 0.5], [0.0, 1.0]]), "symmetric"),
        (lambda: examples.linear_drift(np.ones((2, 3))), "square"),
        (lambda: examples.cosine_well(1, np.nan), "finite"),
        (lambda: examples.cosine_well(1, 1.0, 1e9), "too rough"),
        (lambda: examples.funnel(1), "dimension"),
        (lambda: examples.logistic_regression(FEATURES, -np.ones(12)), "0 or 1"),
        (lambda: examples.logistic_regression(FEATURES, np.ones(3)), "rows"),
    ],
)
def test_bad_parameters_are_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
