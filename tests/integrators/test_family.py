"""Exact laws of the wider family on linear drifts, and what each scheme is there for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import integrate, linalg, special, stats

import langevin_jax as lj
from langevin_jax import integrators
from langevin_jax.core.integrator import State
from langevin_jax.integrators.moves import apply_force_free_flow, merge_levy_areas

KEY = jax.random.key(0)
HESSIAN, METRIC = np.array([[2.0, 0.7], [0.7, 1.0]]), np.array([[0.8, -0.3], [-0.3, 1.5]])
GAUSSIAN = lj.Potential(lambda x: x @ HESSIAN @ x / 2)
STEP, TEMPERATURE, FRICTION = 0.3, 1.7, 1.3


def linear_step(scheme, target=GAUSSIAN):
    """The Jacobians of (position, momentum) after a step, in the same before it and the noise."""
    flat, origin = lj.flatten(target, jnp.zeros(2))
    state = scheme.init(flat, origin)
    vector, unravel = ravel_pytree((state.position, state.momentum))
    noise, unravel_noise = ravel_pytree(jax.tree.map(lambda _: origin, scheme.noise(2)))

    def step(vector, noise):
        position, momentum = unravel(vector)
        before = scheme.refresh(flat, State(position, momentum=momentum))
        after, _ = scheme.step(flat, before, unravel_noise(noise))
        return ravel_pytree((after.position, after.momentum))[0]

    return map(np.asarray, jax.jit(jax.jacfwd(step, (0, 1)))(vector, noise))


def shark_variance(z):
    decay = 1 - z + z**2 / 2
    return 2 * z * ((1 - z / 2) ** 2 + (z - z**2 / 2) ** 2 / 12) / (1 - decay**2)


def ubu_variance(z):
    """The force-free flow comes from Van Loan's block exponential."""
    drift, source = np.array([[0, 1], [0, -FRICTION]]), np.diag([0, 2 * FRICTION])
    block = linalg.expm(STEP / 2 * np.block([[-drift, source], [0 * drift, drift.T]]))
    flow, noise = block[2:, 2:].T, block[2:, 2:].T @ block[:2, 2:]
    kicked = flow @ np.array([[1, 0], [-z, 1]])
    covariance = linalg.solve_discrete_lyapunov(kicked @ flow, kicked @ noise @ kicked.T + noise)
    return covariance[0, 0] * z / STEP


# The stationary variance over the target's, for z = step size times curvature.
VARIANCES = {
    "leimkuhler_matthews": lambda z: 1,
    "ozaki": lambda z: 1,
    "proximal_ula": lambda z: 1 / (1 + z / 2),
    "shark": shark_variance,
    "obabo": lambda z: 1 / (1 - STEP * z / 4),
    "ubu": ubu_variance,
}


@pytest.mark.parametrize("name", VARIANCES)
def test_a_linear_scheme_has_its_exact_gaussian_covariance(name, x64):
    friction = (FRICTION,) * (name in ("obabo", "ubu"))
    scheme = getattr(integrators, name)(STEP, *friction, temperature=TEMPERATURE, metric=METRIC)
    transition, spread = linear_step(scheme)
    actual = linalg.solve_discrete_lyapunov(transition, spread @ spread.T)[:2, :2]
    curvatures, modes = linalg.eigh(HESSIAN, np.linalg.inv(METRIC))
    variances = [TEMPERATURE * VARIANCES[name](STEP * a) / a for a in curvatures]
    np.testing.assert_allclose(actual, modes * variances @ modes.T, 1e-10)


@pytest.mark.parametrize("name", ["baoab", "obabo", "ubu"])
def test_a_kinetic_scheme_follows_its_equation_from_a_momentum_at_its_temperature(name, x64):
    """The stationary law is the same for every friction, so only the motion can show it."""
    h, factor = 1e-3, np.linalg.cholesky(METRIC)
    scheme = getattr(integrators, name)(h, FRICTION, temperature=TEMPERATURE, metric=METRIC)
    drift = np.block([[0 * factor, factor], [-factor.T @ HESSIAN, -FRICTION * np.eye(2)]])
    transition, _ = linear_step(scheme)
    np.testing.assert_allclose(transition, linalg.expm(h * drift), 0, 2 * h**3)
    flat, x = lj.flatten(GAUSSIAN, jnp.ones(2))
    np.testing.assert_allclose(scheme.init(flat, x, x).momentum, TEMPERATURE**0.5)


def test_the_randomised_midpoint_has_its_exact_gaussian_variance(x64):
    scheme, (flat, _) = integrators.randomised_midpoint(STEP), lj.flatten(GAUSSIAN, jnp.zeros(2))
    curvatures, modes = np.linalg.eigh(HESSIAN)

    def step(inputs, fraction):
        x, normal, bridge = inputs[:, None] * modes[:, 0]
        return (
            scheme.step(flat, State(x), (normal, bridge, fraction, 1.0))[0].position @ modes[:, 0]
        )

    fractions, weights = np.polynomial.legendre.leggauss(3)
    slopes = jax.jit(jax.vmap(jax.grad(step), (None, 0)))(np.zeros(3), (fractions + 1) / 2)
    decay, *noise = weights / 2 @ slopes**2
    z = STEP * curvatures[0]
    expected = (2 - 2 * z + z**2) / (2 - 2 * z + z**2 - z**3 / 3) / curvatures[0]
    assert sum(noise) / (1 - decay) == pytest.approx(expected, 1e-12)


def test_ozaki_is_exact_for_a_stiff_drift_that_is_no_gradient(x64):
    matrix = np.array([[1.0, 30.0], [-30.0, 1e4]])
    transition, spread = linear_step(integrators.ozaki(0.7), lj.Drift(lambda x: -matrix @ x))
    np.testing.assert_allclose(transition, linalg.expm(-0.7 * matrix), atol=1e-9)
    settled = linalg.solve_continuous_lyapunov(matrix, 2 * np.eye(2))
    np.testing.assert_allclose(
        spread @ spread.T, settled - transition @ settled @ transition.T, 1e-8
    )


@pytest.mark.parametrize("turns", [0, 2], ids=["LAPACK's factor", "its own"])
def test_ozaki_and_its_derivative_are_exact_at_any_stiffness(turns, x64, monkeypatch):
    """The Hessians are zero, singular, indefinite and stiff, so each needs its own doublings."""
    monkeypatch.setattr("langevin_jax.integrators.linearisation.MOST_COLUMN_TURNS", turns)
    curvatures = np.array([[0, 0], [0, 0.1], [-0.12, 0.12], [-3, 2], [1e-3, 1e5], [1, 1e7]])
    axes, start, normal = np.linalg.eigh(HESSIAN)[1], np.array([0.3, -1.0]), np.array([0.5, 2.0])

    def step(step_size, curvatures):
        target = lj.Potential(lambda x: curvatures @ (x @ axes) ** 2 / 2)
        flat, x = lj.flatten(target, start)
        return integrators.ozaki(step_size).step(flat, State(x), normal)[0].position

    def exact(h, curvatures):
        covariance = axes * (2 * h * special.exprel(-2 * h * curvatures)) @ axes.T
        mean = axes * np.exp(-h * curvatures) @ axes.T @ start
        return mean + np.linalg.cholesky(covariance) @ normal

    both = jax.jit(jax.vmap(lambda c: (step(1.0, c), jax.jacrev(step)(1.0, c))))
    positions, slopes = map(np.asarray, both(curvatures))
    for c, position, slope in zip(curvatures[:-1], positions, slopes, strict=False):
        np.testing.assert_allclose(position, exact(1.0, c), 2e-14 * (1 + c.max()))
        np.testing.assert_allclose(slope, (exact(1 + 1e-5, c) - exact(1 - 1e-5, c)) / 2e-5, 1e-5)
    assert np.isnan(positions[-1]).all()


@jax.jit
def force_free_covariances(friction):
    """Of (position, momentum) after unit time: in one move, and in two on the same noise."""
    scheme, rest = integrators.ubu(1.0, friction), State(jnp.zeros(()), momentum=jnp.zeros(()))

    def whole(z):
        end = apply_force_free_flow(scheme, rest, 1.0, merge_levy_areas(z[:2], z[2:], friction / 2))
        return jnp.stack([end.position, end.momentum])

    def halves(z):
        end = apply_force_free_flow(
            scheme, apply_force_free_flow(scheme, rest, 0.5, z[:2]), 0.5, z[2:]
        )
        return jnp.stack([end.position, end.momentum])

    return jax.jacfwd(whole)(jnp.zeros(4)), jax.jacfwd(halves)(jnp.zeros(4))


@pytest.mark.smoke
@pytest.mark.parametrize("friction", [0.0, 1e-12, 1e-4, 0.1, 1.99, 2.01, 50.0, 1e6, 1e12])
def test_the_force_free_move_is_accurate_in_float32_at_any_friction(friction):
    whole, halves = (np.asarray(x, float) for x in force_free_covariances(np.float32(friction)))
    if friction <= 50:
        rate = friction or 1e-300
        spread = integrate.quad(lambda s: (np.expm1(-rate * s) / rate) ** 2, 0, 1, epsabs=0)[0]
    else:
        spread = (1 - 1.5 / friction) / friction**2
    expected = [2 * friction * spread, -np.expm1(-2 * friction)]
    np.testing.assert_allclose((whole**2).sum(1), expected, 3e-6)
    scale = np.abs(halves).max(1, keepdims=True)
    assert (np.abs(whole - halves) <= 3e-6 * scale).all()


@pytest.mark.parametrize("name", ["baoab", "obabo", "ubu"])
def test_with_no_friction_the_slope_is_right_in_the_step_and_not_finite_in_the_friction(name, x64):
    flat, x = lj.flatten(GAUSSIAN, jnp.ones(2))

    def end(step_size, friction):
        scheme = getattr(integrators, name)(step_size, friction)
        noise = jax.tree.map(lambda _: x, scheme.noise(2))
        return scheme.step(flat, scheme.init(flat, x, x), noise)[0].position.sum()

    both = jax.jit(jax.value_and_grad(end, (0, 1)))
    in_step, in_friction = both(STEP, 0.0)[1]
    difference = (both(STEP + 1e-6, 0.0)[0] - both(STEP - 1e-6, 0.0)[0]) / 2e-6
    assert in_step == pytest.approx(float(difference), 1e-7)
    assert not np.isfinite(in_friction)  # The noise grows as its root.


def test_taming_saves_a_quartic_on_which_ula_blows_up():
    quartic = lj.Potential(lambda x: x**4)
    with pytest.raises(lj.DivergenceError, match=r"4,096 of 4,096 chains.* by step \d"):
        lj.simulate(KEY, quartic, lj.ula(0.1), 10.0, 100, num_chains=4096)
    run = lj.simulate(KEY, quartic, integrators.tamed_ula(0.1), 10.0, 100, num_chains=4096)
    assert abs(run.position.mean()) < 4 * (0.5 / 4096) ** 0.5
    assert abs(run.position).max() < 4
    run = lj.simulate(KEY, quartic, integrators.tamed_ula(0.001), run.state, 5000)
    assert run.position.var() == pytest.approx(0.337989, abs=4 * 0.37 / 4096**0.5)


@pytest.mark.parametrize("coordinatewise", [False, True])
def test_taming_moves_by_one_where_the_gradient_squared_overflows(coordinatewise):
    flat, x = lj.flatten(lj.Drift(lambda x: jnp.array([3e30, 4e30])), jnp.zeros(2))
    scheme = integrators.tamed_ula(0.1, coordinatewise=coordinatewise)
    moved = scheme.step(flat, State(x), x)[0].position
    np.testing.assert_allclose(moved, [1, 1] if coordinatewise else [0.6, 0.8], 1e-6)


def test_the_proximal_step_stays_inside_a_barrier():
    flat, x = lj.flatten(lj.Potential(lambda x: x - jnp.log(x)), 0.1)
    moved, _ = jax.jit(integrators.proximal_ula(0.5).step)(flat, State(x), jnp.array([-3.0]))
    assert moved.position[0] == pytest.approx(max(np.roots([1, 0.5 + 2.9, -0.5])), 1e-5)


def dense_diffusion(x):
    shear = 0.8 * jnp.tanh(x[0] - x[1])
    return jnp.array([[1 + x[1] ** 2, shear], [shear, 1.5 + jnp.sin(x[0] * x[1]) / 2]])


@pytest.mark.parametrize(
    "diffusion", [lambda x: 1 + x @ x, lambda x: 1 + (x + x[::-1] / 2) ** 2, dense_diffusion]
)
def test_the_position_dependent_drift_carries_no_current(diffusion, x64):
    """drift times density is T div(D density), by finite differences."""
    scheme = integrators.position_dependent_ula(
        1.0, diffusion, temperature=TEMPERATURE, metric=METRIC
    )
    flat, x = lj.flatten(GAUSSIAN, np.array([0.4, -0.9]))
    factor = np.linalg.cholesky(METRIC)

    def matrix(y):
        value = np.asarray(diffusion(np.asarray(y)))
        return TEMPERATURE * factor @ (value if value.ndim == 2 else value * np.eye(2)) @ factor.T

    def weighted(y):
        return matrix(y) * np.exp((x @ HESSIAN @ x - y @ HESSIAN @ y) / (2 * TEMPERATURE))

    def move(normal):
        return (scheme.step(flat, State(x), normal)[0].position - x,) * 2

    spread, drift = jax.jit(jax.jacfwd(move, has_aux=True))(np.zeros(2))
    expected = sum((weighted(x + 1e-5 * e) - weighted(x - 1e-5 * e)) @ e / 2e-5 for e in np.eye(2))
    np.testing.assert_allclose(drift, expected, 1e-7)
    np.testing.assert_allclose(spread @ spread.T, 2 * matrix(x), 1e-12)


SKEWED = lj.Potential(lambda x: jnp.sum(jnp.exp(x) - 2 * x))  # the logarithms of Gamma(2) numbers
ADJUSTED = {
    "mala": lj.mala(0.6, metric=METRIC),
    "malt": lj.malt(0.9, 2.0),
    "position_dependent_mala": integrators.position_dependent_mala(0.3, dense_diffusion),
    "replica_exchange": integrators.replica_exchange(lj.malt(0.9, 2.0), 3.0, 2, adaptation_steps=9),
}


def skewed_p_value(scheme, steps=60):
    starts = np.log(np.random.default_rng(0).gamma(2, size=(2**13, 2)))
    ends = np.asarray(lj.simulate(KEY, SKEWED, scheme, lj.Chains(starts), steps).position, float)
    assert abs(np.corrcoef(starts[:, 0], ends[:, 0])[0, 1]) < 0.1
    return stats.kstest(np.exp(ends).ravel(), stats.gamma(2).cdf).pvalue


@pytest.mark.parametrize("name", ADJUSTED)
def test_an_adjusted_scheme_leaves_a_skewed_target_invariant(name):
    assert skewed_p_value(ADJUSTED[name]) > 1e-3


def test_the_skewed_target_shows_up_an_unadjusted_scheme():
    assert skewed_p_value(lj.ula(0.15)) < 1e-4


def test_a_start_where_the_diffusion_is_negative_is_not_finite():
    flat, x = lj.flatten(GAUSSIAN, jnp.ones(2))
    state = jax.jit(integrators.position_dependent_mala(0.1, lambda x: -x).init)(flat, x)
    assert jnp.isnan(state.potential)


def test_a_kinetic_scheme_bounces_off_the_walls_of_its_box():
    scheme = integrators.projected(integrators.ubu(0.1), lambda x: jnp.clip(x, 0, 1))
    run = lj.simulate(KEY, lj.Potential(lambda x: 2 * x), scheme, 5.0, 100, num_chains=2**13)
    assert stats.kstest(run.position, stats.truncexpon(2, scale=0.5).cdf).pvalue > 1e-3


def test_a_projection_does_not_hide_an_infinite_gradient():
    flat, x = lj.flatten(lj.Drift(lambda x: 1 / x), 0.0)
    scheme = integrators.projected(lj.ula(0.1), lambda x: jnp.clip(x, 0, 1))
    assert jnp.isnan(scheme.step(flat, State(x), x)[0].position).all()


def run(scheme, size=2, target=None):
    target = target or lj.Potential(jnp.sum)
    return lj.simulate(KEY, target, scheme, jnp.ones(size), 1, num_chains=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(integrators.ozaki(0.1), 257), "dense matrices"),
        (lambda: integrators.ubu(0.1, -1.0), "friction"),
        (lambda: integrators.position_dependent_ula(0.1, 2.0), "use metric="),
        (lambda: run(integrators.position_dependent_ula(0.1, lambda x: x[:1])), "one number"),
        (lambda: integrators.projected(lj.mala(0.1), jnp.abs), "Metropolis"),
        (lambda: integrators.projected(lj.ula(0.1, metric=2.0), jnp.abs), "Euclidean"),
        (lambda: run(integrators.projected(lj.ula(0.1), jnp.sum)), "project returned"),
        (
            lambda: run(
                integrators.projected(lj.ula(0.1), jnp.abs),
                target=lj.Potential(jnp.sum, constraints=lj.positive),
            ),
            "not both",
        ),
        (lambda: integrators.coupled(integrators.coupled(lj.ula(0.1))), "for one chain"),
        (lambda: integrators.coupled(0.1), "such as lj.ula"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
