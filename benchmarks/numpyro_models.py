"""Five NumPyro models of different kinds, each beside the same density written by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

import langevin_jax as lj


class Case(NamedTuple):
    model: Callable[..., None]
    args: tuple[Any, ...]
    by_hand: Callable[[Any, Any], Array]
    constraints: dict[str, Any]

    @property
    def jax_args(self) -> tuple[Any, ...]:
        return tuple(x if isinstance(x, int) else jnp.asarray(x) for x in self.args)

    def hand_written(self) -> lj.LogDensity:
        return lj.LogDensity(self.by_hand, self.args, constraints=self.constraints)


def normal(value: Array, mean: Any = 0.0, scale: Any = 1.0) -> Array:
    return -(((value - mean) / scale) ** 2) / 2 - jnp.log(scale)


def hierarchical(num_groups: int, group: Array, y: Array | None = None) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("group", num_groups):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
    with numpyro.plate("row", len(group)):
        numpyro.sample("y", dist.Normal(theta[group], sigma), obs=y)


def hierarchical_by_hand(x: Any, data: Any) -> Array:
    _, group, y = data
    prior = normal(x["mu"], 0, 5) + normal(x["tau"], 0, 2) + normal(x["sigma"], 0, 2)
    theta = x["mu"] + x["tau"] * x["z"]
    return prior + normal(x["z"]).sum() + normal(y, theta[group], x["sigma"]).sum()


def simplex(counts: Array) -> None:
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.full(counts.shape[1], 2.0)))
    with numpyro.plate("row", len(counts)):
        numpyro.sample("counts", dist.Multinomial(20, shares), obs=counts)


def simplex_by_hand(x: Any, data: Any) -> Array:
    return jnp.log(x["shares"]).sum() + jnp.sum(data[0] * jnp.log(x["shares"]))


def correlation(y: Array) -> None:
    scales = numpyro.sample("scales", dist.HalfNormal(2).expand(y.shape[1:]))
    factor = numpyro.sample("factor", dist.LKJCholesky(y.shape[1], 2.0))
    numpyro.deterministic("correlation", factor @ factor.T)
    law = dist.MultivariateNormal(scale_tril=scales[:, None] * factor)
    numpyro.sample("y", law, obs=y)


def correlation_by_hand(x: Any, data: Any) -> Array:
    (y,), size = data, len(x["scales"])
    prior = jnp.sum((size + 1 - jnp.arange(size)) * jnp.log(jnp.diag(x["factor"])))
    factor = x["scales"][:, None] * x["factor"]
    white = jax.scipy.linalg.solve_triangular(factor, y.T, lower=True)
    likelihood = normal(white).sum() - len(y) * jnp.log(jnp.diag(factor)).sum()
    return prior + normal(x["scales"], 0, 2).sum() + likelihood


def state_space(y: Array) -> None:
    decay = numpyro.sample("decay", dist.Uniform(-1, 1))

    def step(previous: Array, observed: Array) -> tuple[Array, None]:
        state = numpyro.sample("state", dist.Normal(decay * previous, 1))
        numpyro.sample("y", dist.Normal(state, 0.5), obs=observed)
        return state, None

    scan(step, jnp.zeros(()), y)


def state_space_by_hand(x: Any, data: Any) -> Array:
    def step(previous: Array, row: Any) -> tuple[Array, Array]:
        state, observed = row
        return state, normal(state, x["decay"] * previous) + normal(observed, state, 0.5)

    return jax.lax.scan(step, jnp.zeros(()), (x["state"], data[0]))[1].sum()


def masked(features: Array, y: Array) -> None:
    weights = numpyro.sample("weights", dist.Normal().expand(features.shape[1:]))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(features @ weights, sigma).mask(~jnp.isnan(y)), obs=y)


def masked_by_hand(x: Any, data: Any) -> Array:
    features, y = data
    terms = normal(jnp.where(jnp.isnan(y), 0, y), features @ x["weights"], x["sigma"])
    prior = normal(x["weights"]).sum() + normal(x["sigma"], 0, 2)
    return prior + jnp.where(jnp.isnan(y), 0, terms).sum()


def cases(seed: int = 0) -> dict[str, Case]:
    rng = np.random.default_rng(seed)
    group = np.arange(48) % 12
    grouped = rng.normal(size=12)[group] + 1.5 * rng.normal(size=48)
    counts = rng.multinomial(20, [0.4, 0.3, 0.15, 0.1, 0.05], size=8)
    correlated = rng.normal(size=(40, 3)) @ np.array([[1, 0.6, -0.3], [0, 0.8, 0.5], [0, 0, 1.2]])
    series = np.convolve(rng.normal(size=20), 0.7 ** np.arange(20))[:20]
    features = rng.normal(size=(200, 5))
    gaps = np.where(rng.random(200) < 0.3, np.nan, features.sum(1) + rng.normal(size=200))
    onto = dist.transforms.CorrCholeskyTransform()
    cholesky = lj.Bijection(onto, onto.inv, lambda x: onto.log_abs_det_jacobian(x, onto(x)))
    positive = lj.positive
    return {
        "hierarchical": Case(
            hierarchical,
            (12, group, grouped),
            hierarchical_by_hand,
            {"tau": positive, "sigma": positive},
        ),
        "simplex": Case(simplex, (counts,), simplex_by_hand, {"shares": lj.simplex}),
        "correlation": Case(
            correlation,
            (correlated,),
            correlation_by_hand,
            {"scales": positive, "factor": cholesky},
        ),
        "scan": Case(state_space, (series,), state_space_by_hand, {"decay": lj.interval(-1, 1)}),
        "masked": Case(masked, (features, gaps), masked_by_hand, {"sigma": positive}),
    }
