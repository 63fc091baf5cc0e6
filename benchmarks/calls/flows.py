"""`lj.flows`. A large grid has ten times the cells, and a large cloud ten times the points."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.ode import odeint
from jax.scipy.stats import norm

from benchmarks.calls.inputs import LARGE, TARGET, USUAL, Call, Case, ScalarOrSchedule, potential
from langevin_jax import flows
from langevin_jax.flows import Gaussian, Grid
from langevin_jax.flows.cubature import cubature_rule

GROWTH = (USUAL, LARGE)
_GRADIENTS = jax.vmap(jax.grad(potential))


def _on_grid(
    call: Callable[[Grid, Array, Array], Any],
    settings: tuple[ScalarOrSchedule, ...] = (USUAL,),
    plain: Callable[[Grid, Array, Array], Any] | None = None,
    axes: int = 2,
) -> Case:
    """A case for a function of a grid and two densities on it."""

    def build(setting: ScalarOrSchedule) -> Call:
        cells = setting.pick(32, 48, 152) if axes == 2 else setting.pick(64, 512)
        grid = Grid((-7,) * axes, (7,) * axes, cells)
        laws = (Gaussian.of(jnp.full(axes, mean), 0.8 + mean / 4) for mean in (-0.5, 0.5))
        densities = tuple(flows.discretize(law, grid) for law in laws)
        return Call(
            lambda p, q: call(grid, p, q), densities, plain and (lambda p, q: plain(grid, p, q))
        )

    return Case(build, settings, takes_pytrees=False)


def _on_points(
    call: Callable[[Array, Array], Any],
    shape: tuple[int, ...] = (2,),
    settings: tuple[ScalarOrSchedule, ...] = (USUAL,),
    plain: Callable[[Array, Array], Any] | None = None,
    traces: bool = True,
) -> Case:
    """A case for a function of two clouds."""

    def build(setting: ScalarOrSchedule) -> Call:
        clouds = tuple(setting.normal(setting.pick(200, 2000), *shape, seed=i) for i in (0, 1))
        return Call(call, clouds, plain, traces)

    return Case(build, settings, takes_pytrees=False)


def _on_gaussian(
    call: Callable[[Gaussian], Any], plain: Callable[[Gaussian], Any] | None = None
) -> Case:
    def build(setting: ScalarOrSchedule) -> Call:
        return Call(call, (Gaussian.of(setting.normal(setting.pick(2, 8, 25)), 0.5),), plain)

    return Case(build, takes_pytrees=False)


def _sorted_gap(a: Array, b: Array) -> Array:
    return jnp.sqrt(jnp.mean((jnp.sort(a, 0) - jnp.sort(b, 0)) ** 2))


def _sliced_gap(a: Array, b: Array) -> Array:
    directions = jax.random.normal(jax.random.key(0), (a.shape[1], 128), a.dtype)
    directions /= jnp.linalg.norm(directions, axis=0)
    return _sorted_gap(a @ directions, b @ directions)


def _gibbs(grid: Grid, density: Array, _: Array) -> Array:
    energy = jax.vmap(potential)(grid.points_as(density.dtype).reshape(-1, 2))
    return jax.nn.softmax(-energy).reshape(grid.shape) / grid.cell_volume


def _kernel_steps(grid: Grid, density: Array, _: Array, h: float = 0.2) -> Array:
    points = grid.points_as(density.dtype).reshape(-1, 2)
    means = points - h * _GRADIENTS(points)
    rows, columns = (
        norm.pdf(grid.centres(k, density.dtype)[:, None], means[:, k], (2 * h) ** 0.5)
        for k in (0, 1)
    )
    return jax.lax.fori_loop(
        0, 10, lambda _, p: (rows * p.ravel()) @ columns.T * grid.cell_volume, density
    )


def _particle_ode(points: Array, _: Array) -> Array:
    def velocity(x: Array, _: Array) -> Array:
        return -_GRADIENTS(x) - flows.estimate_score(x)

    return odeint(velocity, points, jnp.array([0, 0.5], points.dtype), rtol=1e-3, atol=1e-3)[1]


def _newton(points: Array, _: Array, h: float = 0.5) -> Array:
    def residual(y: Array, x: Array) -> Array:
        return y - x + h * jax.grad(potential)(y)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        jacobians = jax.vmap(jax.jacfwd(residual))(state[0], points)
        move = jnp.linalg.solve(jacobians, jax.vmap(residual)(state[0], points)[..., None])[..., 0]
        return state[0] - move, jnp.abs(move).max() > 1e-4

    return jax.lax.while_loop(lambda state: state[1], step, (points, jnp.array(True)))[0]


def _bures_descent(law: Gaussian, h: float = 0.2) -> tuple[Array, Array]:
    normals, weights = map(jnp.asarray, cubature_rule(law.dimension, None, law.mean.dtype))
    identity = jnp.eye(law.dimension, dtype=law.mean.dtype)

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        mean, covariance = state
        offsets = normals @ jnp.linalg.cholesky(covariance).T
        gradients = weights[:, None] * _GRADIENTS(mean + offsets)
        excess = jnp.linalg.solve(covariance, offsets.T @ gradients - identity)
        push = identity - h * (excess + excess.T) / 2
        return mean - h * gradients.sum(0), push @ covariance @ push

    return jax.lax.fori_loop(0, 20, step, (law.mean, law.covariance))


def _square(x: Array) -> Array:
    return jnp.sum(x**2)


def _lyapunov(points: Array, _: Array) -> Any:
    return flows.check_lyapunov(
        TARGET, _square, 3 * points, growth=1, rate=1, offset=2, laplacian_bound=4
    )


_BOX = Grid((-5, -5), (5, 5), 32)
SOLVERS = {
    "fokker_planck": _on_grid(lambda g, p, _: flows.fokker_planck(TARGET, g, p, 1.0), GROWTH),
    "kl_flow": _on_grid(lambda g, p, _: flows.kl_flow(TARGET, g, p, 1.0)),
    "chi_square_flow": _on_grid(lambda g, p, _: flows.chi_square_flow(TARGET, g, p, 0.01), axes=1),
    "ula_law": _on_grid(
        lambda g, p, _: flows.ula_law(TARGET, g, p, 0.2, 10), GROWTH, _kernel_steps
    ),
    "jko_entropic": _on_grid(lambda g, p, _: flows.jko_entropic(TARGET, g, p, 0.5, 2)),
    "stationary_density": _on_grid(
        lambda g, *_: flows.stationary_density(TARGET, g), GROWTH, _gibbs
    ),
    "spectral_gap": _on_grid(lambda g, *_: flows.spectral_gap(TARGET, g), GROWTH),
    "mean_exit_time": _on_grid(
        lambda g, *_: flows.mean_exit_time(TARGET, Grid((-2, -2), (2, 2), g.shape)), GROWTH
    ),
    "jko_quantiles": _on_points(lambda x, _: flows.jko_quantiles(TARGET, jnp.sort(x), 0.2, 5), ()),
    "particle_flow": _on_points(
        lambda x, _: flows.particle_flow(TARGET, x, 0.5), plain=_particle_ode
    ),
    "estimate_score": _on_points(lambda x, _: flows.estimate_score(x), settings=GROWTH),
    "proximal_map": _on_points(lambda x, _: flows.proximal_map(TARGET, x, 0.5), plain=_newton),
    "check_lyapunov": _on_points(_lyapunov),
    "gaussian_flow": _on_gaussian(lambda law: flows.gaussian_flow(TARGET, law, 1.0)),
    "gaussian_steps": _on_gaussian(
        lambda law: flows.gaussian_steps(TARGET, law, 0.2, 20), _bures_descent
    ),
    "jko_gaussian": _on_gaussian(
        lambda law: flows.jko_gaussian(Gaussian.of(0 * law.mean), law, 0.2, 20)
    ),
    "gaussian_vi": Case(lambda s: Call(lambda x: flows.gaussian_vi(TARGET, x), (s.position(),))),
}
MEASURES = {
    "kl": _on_grid(
        lambda g, p, q: flows.kl(p, q, g),
        GROWTH,
        lambda g, p, q: g.integrate(jax.scipy.special.rel_entr(p, q)),
    ),
    "chi_square": _on_grid(
        lambda g, p, q: flows.chi_square(p, q, g),
        plain=lambda g, p, q: g.integrate((p - q) ** 2 / q),
    ),
    "total_variation": _on_grid(
        lambda g, p, q: flows.total_variation(p, q, g),
        plain=lambda g, p, q: g.integrate(jnp.abs(p - q)) / 2,
    ),
    "relative_fisher": _on_grid(lambda g, p, q: flows.relative_fisher(p, q, g)),
    "fisher_information": _on_grid(lambda g, p, _: flows.fisher_information(p, g)),
    "wasserstein1": _on_grid(lambda g, p, q: flows.wasserstein1(p, q, g), axes=1),
    "wasserstein2": _on_grid(lambda g, p, q: flows.wasserstein2(p, q, g), axes=1),
    "wasserstein_gradient": _on_grid(lambda g, p, _: flows.wasserstein_gradient(_square, g, p)),
    "to_quantiles, from_quantiles": _on_grid(
        lambda g, p, _: flows.from_quantiles(flows.to_quantiles(p, g, 256), g), axes=1
    ),
    "discretize": _on_grid(lambda g, p, _: flows.discretize(Gaussian.of(g.mean(p)), g)),
    "wasserstein_1d": _on_points(flows.wasserstein_1d, (), GROWTH, _sorted_gap),
    "sliced_wasserstein": _on_points(
        lambda a, b: flows.sliced_wasserstein(jax.random.key(0), a, b), plain=_sliced_gap
    ),
    "histogram": _on_points(
        lambda x, _: flows.histogram(x, _BOX),
        settings=GROWTH,
        plain=lambda x, _: jnp.histogramdd(x, 32, [(-5, 5)] * 2, density=True)[0],
    ),
    "goodness_of_fit": _on_points(
        lambda x, _: flows.goodness_of_fit(x, Gaussian.of(jnp.zeros(2)), _BOX)
    ),
}
