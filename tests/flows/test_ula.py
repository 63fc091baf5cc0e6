import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.interpolate import CubicSpline

import langevin_jax as lj
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid, GridError, PointMass
from langevin_jax.flows.kicks import through_nodes

LINE = Grid(-10, 10, 400)


def cosine_well(x, depth):
    return jnp.sum(x**2 / 2 + depth * jnp.cos(x))


def test_reference_bias_at_stationarity(x64, optimised):
    target = lj.Potential(cosine_well, 2.0)
    chain = flows.ula_law(target, LINE, Gaussian.of(0.0), 0.01, 1500)[0]
    assert LINE.covariance(chain)[0, 0] == pytest.approx(3.30167515, rel=1e-7)
    gibbs = flows.stationary_density(target, LINE)
    assert flows.kl(chain, gibbs, LINE) == pytest.approx(2.294302e-5, rel=1e-6)


@pytest.mark.parametrize("dimension", [2, 3])
def test_linear_drift_in_more_dimensions(x64, dimension):
    matrix = np.array([[1.0, 0.5, 0.0], [-0.5, 1.2, 0.2], [0.1, 0.0, 1.0]])[:dimension, :dimension]
    grid, mean = Grid(-5.4, 5.4, (27, 28, 29)[:dimension]), np.array([0.7, -0.4, 0.1])[:dimension]
    target = lj.Drift(lambda x: -matrix @ x)
    laws = flows.ula_law(target, grid, PointMass(mean), 0.4, 3, record_every=1, temperature=0.6)
    step, covariance = np.eye(dimension) - 0.4 * matrix, np.zeros((dimension, dimension))
    for law in np.asarray(laws):
        mean, covariance = step @ mean, step @ covariance @ step.T + 0.48 * np.eye(dimension)
        exact = jax.jit(Gaussian.density)(Gaussian(mean, covariance), grid.points)
        np.testing.assert_allclose(law, exact, atol=1e-9)


@pytest.mark.parametrize("grid", [Grid(-10, 10, 80), Grid(-28, 28, 520)])
def test_derivative_in_the_step_size_and_refusals(grid):
    target = lj.Potential(lambda x: x**2 / 2)

    def variance(step_size):
        return grid.covariance(flows.ula_law(target, grid, PointMass(0.0), step_size, 40))[0, 0, 0]

    assert jax.jit(jax.grad(variance))(0.5) == pytest.approx(0.5 / 0.75**2, rel=1e-4)
    with pytest.raises(GridError, match=r"at most sqrt\(2hT\) / 1.5 = 0.0943"):
        variance(0.01)
    with pytest.raises(GridError, match="diverges"):
        variance(2.5)
    cube = Grid(-9, 9, (81, 81, 81))
    with pytest.raises(ValueError, match="limit"):
        flows.ula_law(lj.Potential(cosine_well, 2.0), cube, PointMass([0, 0, 0]), 0.1, 1)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((60, 75), "float32"), ((26, 32), "float64"), ((10, 11, 12), "float32")]
)
def test_nodes_spread_masses_as_the_whole_kernel_does(shape, dtype, x64, optimised):
    """With the narrowest kick and a wide one, and with sources near the box and far beyond it."""
    grid, rng = Grid((-3, -2, 1)[: len(shape)], 4, shape), np.random.default_rng(0)
    means = rng.uniform(-5, 6, (grid.size, len(shape))).astype(dtype)
    means[:2] = [[1e30], [-1e30]]
    masses = np.where(np.arange(grid.size) % 50 < 2, rng.random(grid.size), 0).astype(dtype)
    spread = jax.jit(lambda means, kick, masses: through_nodes(grid, means, kick, masses))
    for kick in np.array([1.5 * max(grid.spacing), 1.0], dtype):
        factors = [
            stats.norm.pdf(np.asarray(x)[:, None], mean, kick)
            for x, mean in zip(grid.axes, means[masses > 0].T.astype(float), strict=True)
        ]
        letters = "ijk"[: len(shape)]
        formula = f"{'s,'.join(letters)}s,s->{letters}"
        exact = np.einsum(formula, *factors, masses[masses > 0]) * grid.cell_volume
        tolerance = 30 * np.finfo(dtype).eps * exact.max()
        np.testing.assert_allclose(spread(means, kick, masses), exact, 0, tolerance)


@pytest.mark.parametrize(
    ("dtype", "reach", "error"), [("float32", 11, 1e-3), ("float64", 35, 1e-10)]
)
def test_nodes_keep_the_far_tails(dtype, reach, error, x64):
    """A tail that is cut would make the KL from a wider law infinite."""
    grid, source = Grid(-reach, reach, 10 * reach), np.array([[0.3]], dtype)
    masses = through_nodes(grid, source, np.ones((), dtype), np.ones(1, dtype))
    exact = stats.norm.pdf(np.asarray(grid.axes[0]), source[0]) * grid.cell_volume
    np.testing.assert_allclose(masses, exact, error)


def test_memory_grows_no_faster_than_the_cells():
    def workspace(cells):
        def law(density):
            return flows.ula_law(lj.Potential(cosine_well, 2.0), grid, density, 0.2, 3)

        grid = Grid(-7, 7, (cells, cells))
        program = jax.jit(law).lower(jax.ShapeDtypeStruct(grid.shape, "float32")).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert workspace(1000) < 1.1 * 16 * workspace(250)


def test_a_million_chains_follow_the_law_of_ula_and_not_the_diffusions(optimised):
    target, grid, count = lj.Potential(cosine_well, 2.0), Grid(-7, 7, 70), 10**6
    run = lj.simulate(
        jax.random.key(0), target, lj.ula(0.1), jnp.ones(1), num_chains=count, num_steps=10
    )
    chain = flows.ula_law(target, grid, PointMass(1.0), 0.1, 10)[0]
    diffusion = flows.fokker_planck(target, grid, PointMass(1.0), 1.0, order=8)
    match = flows.goodness_of_fit(run.position, chain, grid)
    assert 1e-3 < match.p_value < 1 - 1e-3

    mismatch = flows.goodness_of_fit(run.position, diffusion, grid)
    assert mismatch.p_value < 1e-30
    # The mean log likelihood ratio of the chains estimates KL(ULA, diffusion).
    inside = np.asarray(diffusion) > 1e-7
    x, p, q = (np.asarray(values)[inside] for values in (grid.axes[0], chain, diffusion))
    ratios = CubicSpline(x, np.log(p / q))(np.asarray(run.position)[:, 0])
    predicted, error = float(flows.kl(chain, diffusion, grid)), ratios.std() / count**0.5
    assert predicted > 25 * error
    assert ratios.mean() == pytest.approx(predicted, abs=4 * error)
