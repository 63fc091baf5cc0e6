"""Posteriors with known answers: the seven published ones, and ten of other kinds."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy import special

import langevin_jax as lj
from benchmarks.harness import reference_posteriors

NEEDS_FLOAT64 = {"gp_pois_regr"}


class Problem(NamedTuple):
    """`potential` and `parameters` take one flat unconstrained vector."""

    potential: Callable[[Array], Array]
    size: int
    mean: np.ndarray
    sd: np.ndarray
    parameters: Callable[[Array], Array] = lambda vector: vector
    variance_of_square: np.ndarray | None = None

    def values(self, draws: Any) -> np.ndarray:
        """The parameters of draws shaped (chain, draw, size)."""
        return np.asarray(jax.vmap(jax.vmap(self.parameters))(draws), float)

    def is_right(self, values: np.ndarray) -> bool:
        """Every mean within 0.1 standard deviations, and every standard deviation within 15%."""
        mean, sd = values.mean((0, 1)), values.std((0, 1))
        return bool(
            np.all((abs(mean - self.mean) < 0.1 * self.sd) & (abs(sd / self.sd - 1) < 0.15))
        )


def _published(name: str) -> Problem:
    models: Any = reference_posteriors()
    potential, size, constrain = models.POSTERIORS[name]()
    answers = json.loads((models.directory(name) / "reference.json").read_text())["params"]

    def column(field: str) -> Any:
        if all(field in answer for answer in answers.values()):
            return np.concatenate([answers[key][field] for key in sorted(answers)])
        return None

    def parameters(vector: Array) -> Array:
        return ravel_pytree(constrain(vector))[0]

    return Problem(
        potential,
        size,
        column("mean"),
        column("sd"),
        parameters,
        column("var_of_square"),
    )


def published() -> dict[str, Callable[[], Problem]]:
    """Empty where the reference posteriors are absent."""
    models = reference_posteriors()
    names = [] if models is None else models.POSTERIORS
    return {name: functools.partial(_published, name) for name in names}


def _with_moments(
    potential: Callable[[Array], Array], mean: Any, second: Any, fourth: Any
) -> Problem:
    return Problem(
        potential,
        len(second),
        mean + 0 * second,
        np.sqrt(second - mean**2),
        variance_of_square=fourth - second**2,
    )


def _latent_gaussian(
    root: np.ndarray, innovations: Callable[[Array], Array], noise: float
) -> Problem:
    """x = s root z, y = x + noise, with z and log s standard normal; centred, as (x, log s).

    Given s the posterior is Gaussian, so quadrature over s gives its moments.
    """
    size = len(root)
    random = np.random.default_rng(0)
    observed = 0.7 * root @ random.normal(size=size) + noise * random.normal(size=size)
    data = jnp.asarray(observed, float)

    def potential(vector: Array) -> Array:
        x, log_scale = vector[:-1], vector[-1]
        prior = jnp.sum(innovations(x) ** 2) * jnp.exp(-2 * log_scale) / 2 + size * log_scale
        return prior + log_scale**2 / 2 + jnp.sum((data - x) ** 2) / (2 * noise**2)

    spectrum, basis = np.linalg.eigh(root @ root.T)
    grid = np.linspace(-4, 3, 1401)[:, None]
    signal = np.exp(2 * grid) * spectrum
    total, rotated = signal + noise**2, basis.T @ observed
    log_weight = -(np.log(total) + rotated**2 / total).sum(1) / 2 - grid[:, 0] ** 2 / 2
    weight = np.exp(log_weight - log_weight.max())
    weight /= weight.sum()
    mean = np.hstack([(signal / total * rotated) @ basis.T, grid])
    variance = np.hstack([(signal / total * noise**2) @ (basis**2).T, 0 * grid])
    fourth = mean**4 + 6 * mean**2 * variance + 3 * variance**2
    return _with_moments(potential, weight @ mean, weight @ (mean**2 + variance), weight @ fourth)


def hierarchical() -> Problem:
    """60 group effects with an unknown scale."""
    return _latent_gaussian(np.eye(60), lambda x: x, noise=0.5)


def state_space() -> Problem:
    """A random walk of 300 steps with an unknown volatility, seen through noise."""
    return _latent_gaussian(np.tri(300), lambda x: jnp.diff(x, prepend=0.0), noise=1.0)


def heavy_tailed() -> Problem:
    """20 independent Student-t coordinates with 6 degrees of freedom and scales from 0.1 to 10."""
    scales = np.logspace(-1, 1, 20)
    units = jnp.asarray(1 / scales, float)
    return _with_moments(
        lambda x: 3.5 * jnp.sum(jnp.log1p((x * units) ** 2 / 6)),
        0,
        1.5 * scales**2,
        13.5 * scales**4,
    )


def banana() -> Problem:
    """x ~ N(0, 10^2), and y ~ N(0.03 (x^2 - 100), 1)."""
    target = lj.examples.banana(curvature=0.03, scale=10.0).target
    # y = 3 (z^2 - 1) + e, and (z^2 - 1) has second and fourth moments 2 and 60.
    second, fourth = np.array([100.0, 19.0]), np.array([3e4, 81 * 60 + 6 * 18 + 3])
    return _with_moments(target.potential, 0, second, fourth)


def ill_conditioned() -> Problem:
    """A rotated 100-D Gaussian with condition number 1e5."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(100, 100)))[0]
    scales = np.logspace(-1.25, 1.25, 100)
    whitening = jnp.asarray((rotation / scales).T, float)
    variance = ((rotation * scales) ** 2).sum(1)
    return _with_moments(lambda x: jnp.sum((whitening @ x) ** 2) / 2, 0, variance, 3 * variance**2)


def field() -> Problem:
    """A free field of squared mass 0.05 on a periodic 40 x 50 lattice."""

    def potential(vector: Array) -> Array:
        x = vector.reshape(40, 50)
        links = sum(jnp.sum((jnp.roll(x, 1, axis) - x) ** 2) for axis in (0, 1))
        return (links + 0.05 * jnp.sum(x**2)) / 2

    rows, columns = (4 * np.sin(np.pi * np.arange(n) / n) ** 2 for n in (40, 50))
    variance = np.full(2000, np.mean(1 / (0.05 + rows[:, None] + columns)))
    return _with_moments(potential, 0, variance, 3 * variance**2)


def many_groups() -> Problem:
    """As `hierarchical`, with 150 groups that are each measured better."""
    return _latent_gaussian(np.eye(150), lambda x: x, noise=0.3)


def autoregression() -> Problem:
    """100 steps of x' = 0.8 x + innovation, with an unknown volatility, seen through noise."""
    root = np.linalg.inv(np.eye(100) - 0.8 * np.eye(100, k=-1))
    return _latent_gaussian(root, lambda x: x - 0.8 * jnp.pad(x[:-1], (1, 0)), noise=0.7)


def factor_model() -> Problem:
    """A 400-D Gaussian: five strong common factors, and noise of scales from 0.3 to 3."""
    random = np.random.default_rng(0)
    loadings, noise = random.normal(size=(400, 5)), np.geomspace(0.3, 3, 400) ** 2
    inner = np.linalg.cholesky(np.eye(5) + loadings.T / noise @ loadings)
    shared = jnp.asarray(np.linalg.solve(inner, loadings.T / noise), float)
    units, variance = jnp.asarray(1 / noise, float), noise + (loadings**2).sum(1)
    return _with_moments(
        lambda x: (jnp.sum(units * x**2) - jnp.sum((shared @ x) ** 2)) / 2,
        0,
        variance,
        3 * variance**2,
    )


def skewed() -> Problem:
    """The logarithms of 40 independent Gamma variables with shapes from 1 to 30."""
    shapes = np.geomspace(1, 30, 40)
    k1, k2, k3, k4 = (special.polygamma(order, shapes) for order in range(4))
    fourth = k4 + 4 * k3 * k1 + 3 * k2**2 + 6 * k2 * k1**2 + k1**4
    counts = jnp.asarray(shapes, float)
    return _with_moments(lambda x: jnp.sum(jnp.exp(x) - counts * x), k1, k2 + k1**2, fourth)


OTHERS: dict[str, Callable[[], Problem]] = {
    build.__name__: build
    for build in (hierarchical, heavy_tailed, banana, ill_conditioned, state_space, field)
}
HELD_OUT: dict[str, Callable[[], Problem]] = {
    build.__name__: build for build in (many_groups, autoregression, factor_model, skewed)
}
"""No default of `sample` was chosen with these in view."""
