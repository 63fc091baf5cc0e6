"""Bayesian posteriors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import validate_count, validate_positive
from langevin_jax.targets.constraints import positive
from langevin_jax.targets.examples.example import Example, as_parameter
from langevin_jax.targets.functions import Potential

# Estimated effects of coaching on test scores, and their standard errors (Rubin 1981).
_EFFECTS = (28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0)
_ERRORS = (15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0)
_PRIOR_SCALE = 5.0


def _logistic_potential(weights: Array, data: tuple[Array, Array, float]) -> Array:
    features, labels, prior_scale = data
    logits = features @ weights
    prior = jnp.sum((weights / prior_scale) ** 2) / 2
    return prior + jnp.sum(jax.nn.softplus(logits) - labels * logits)


def _schools_potential(position: dict[str, Array], data: tuple[Array, Array]) -> Array:
    effects, errors = data
    mu, tau, z = position["mu"], position["tau"], position["z"]
    prior = (mu / _PRIOR_SCALE) ** 2 / 2 + jnp.log1p((tau / _PRIOR_SCALE) ** 2)
    return prior + jnp.sum(z**2 + ((effects - mu - tau * z) / errors) ** 2) / 2


def logistic_regression(features: Any, labels: Any, prior_scale: float = 1.0) -> Example:
    """The weights of a logistic regression, with independent N(0, prior_scale^2) priors.

    Args:
        features: Shaped (row, weight). For an intercept, include a column of ones.
        labels: Shaped (row,), each 0 or 1.
        prior_scale: The prior's standard deviation.

    >>> features, labels = synthetic_classification(jax.random.key(0), 200, 3)
    >>> logistic_regression(features, labels).position.shape
    (3,)
    """
    features = as_parameter("features", features, (2,))
    labels = as_parameter("labels", labels, (1,))
    validate_positive("prior_scale", prior_scale)
    prior_scale = float(as_parameter("prior_scale", prior_scale))
    if len(labels) != len(features):
        raise ValueError(f"There are {len(features)} rows of features but {len(labels)} labels.")
    if not np.isin(labels, (0, 1)).all():
        raise ValueError("labels must each be 0 or 1.")
    gram_norm = float(np.linalg.norm(features, 2) ** 2)
    longest_row = float(np.linalg.norm(features, axis=1).max())
    constants = Constants(
        features.shape[1],
        # The second and third derivatives of softplus are at most 1/4 and 1/sqrt(108) in size.
        smoothness=prior_scale**-2 + gram_norm / 4,
        hessian_lipschitz=longest_row * gram_norm / math.sqrt(108),
        drift_at_origin=float(np.linalg.norm((labels - 0.5) @ features)),
        strong_convexity=prior_scale**-2,
    )
    data = (jnp.asarray(features), jnp.asarray(labels), prior_scale)
    return Example(
        Potential(_logistic_potential, data), jnp.zeros(features.shape[1]), constants.completed()
    )


def synthetic_classification(key: Array, num_rows: int, dimension: int) -> tuple[Array, Array]:
    """Standard normal features, and labels from a logistic model whose logits are of order 1."""
    shape = validate_count("num_rows", num_rows), validate_count("dimension", dimension)
    feature_key, weight_key, label_key = jax.random.split(key, 3)
    features = jax.random.normal(feature_key, shape)
    weights = jax.random.normal(weight_key, shape[1:]) * 2 / math.sqrt(dimension)
    labels = jax.random.bernoulli(label_key, jax.nn.sigmoid(features @ weights))
    return features, labels.astype(features.dtype)


def eight_schools() -> Example:
    """The hierarchical model of coaching effects in eight schools (Rubin 1981), non-centred.

    School j's effect is mu + tau z[j], with z[j] ~ N(0, 1), mu ~ N(0, 5^2) and tau half-Cauchy
    of scale 5. The position is a dict of `mu`, `tau` and `z`.

    >>> print(eight_schools().mean["mu"].round(1))
    4.4
    """
    data = (jnp.asarray(_EFFECTS), jnp.asarray(_ERRORS))
    mean, variance, log_normaliser = _schools_moments()
    return Example(
        Potential(_schools_potential, data, constraints={"tau": positive}),
        {"mu": jnp.zeros(()), "tau": jnp.ones(()), "z": jnp.zeros(8)},
        Constants(10),
        mean,
        variance,
        log_normaliser=log_normaliser,
    )


def _schools_moments() -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], float]:
    """Given tau all else is Gaussian, which leaves one integral over log tau."""
    effects, errors, spacing = np.array(_EFFECTS), np.array(_ERRORS), 0.1
    tau = np.exp(np.arange(-35, 12, spacing))
    precision = 1 / (errors**2 + tau[:, None] ** 2)  # of an observed effect, given mu and tau
    mu_variance = 1 / (_PRIOR_SCALE**-2 + precision.sum(1))
    mu_mean = mu_variance * (precision @ effects)
    gain = tau[:, None] * precision
    means = {"mu": mu_mean, "tau": tau, "z": gain * (effects - mu_mean[:, None])}
    z_variance = errors**2 * precision + gain**2 * mu_variance[:, None]
    variances = {"mu": mu_variance, "tau": 0.0, "z": z_variance}

    misfit = precision @ effects**2 - mu_mean**2 / mu_variance
    volume = (2 * np.pi) ** 9 * mu_variance * np.prod(errors**2 * precision, 1)
    mass = np.sqrt(volume * np.exp(-misfit)) * spacing * tau / (1 + (tau / _PRIOR_SCALE) ** 2)
    weight = mass / mass.sum()
    mean = {name: weight @ value for name, value in means.items()}
    variance = {name: weight @ ((means[name] - mean[name]) ** 2 + variances[name]) for name in mean}
    return mean, variance, float(np.log(mass.sum()))
