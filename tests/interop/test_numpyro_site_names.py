"""The adapter's density is NumPyro's, whatever the sites are called."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density, potential_energy
from scipy import stats

import langevin_jax as lj

NAMES = ["y_observed", "y_unobserved", "y", "a/y", "a/y_observed", "a/y_unobserved"]


@pytest.mark.parametrize("name", ["event_unobserved", "censored"])
def test_a_masked_factor_keeps_its_mask(name):
    def model(times, is_event):
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        with handlers.mask(mask=is_event):
            numpyro.sample("event_observed", dist.Exponential(rate), obs=times)
        with handlers.mask(mask=~is_event):
            numpyro.factor(name, -rate * times)

    target, _ = lj.from_numpyro(model, (np.array([1.0, 2, 3, 3]), np.arange(4) < 2))
    # The posterior is Gamma(4, 10), with mean 0.4.
    np.testing.assert_allclose(target.gradient({"rate": 0.5})["rate"], 10 - 3 / 0.5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_models_have_numpyros_density(seed):
    generator = np.random.default_rng(seed)
    # Kind 0 is observed, 1 latent, 2 deterministic and 3 a factor. Seed 0 has obs_mask's pattern.
    kinds = generator.integers(4, size=6) if seed else [0, 1, 2, 2, 0, 1]
    masks, scales = generator.random((6, 3)) < 0.5, generator.uniform(0.5, 2, 6)

    def model(data):
        location = numpyro.sample("root", dist.Gamma(2.0, 1.0))
        for name, kind, mask, scale in zip(NAMES, kinds, masks, scales, strict=True):
            with numpyro.plate("row", 3), handlers.mask(mask=mask), handlers.scale(scale=scale):
                if kind == 2:
                    numpyro.deterministic(name, 2 * location)
                elif kind == 3:
                    numpyro.factor(name, -((location - data) ** 2))
                else:
                    observed = None if kind else data
                    location += numpyro.sample(name, dist.Normal(location), obs=observed) / 2

    data = generator.normal(size=3)
    target, start = lj.from_numpyro(model, (data,))
    position = {name: x + generator.random(x.shape, np.float32) for name, x in start.items()}
    expected = -log_density(model, (data,), {}, position)[0]
    np.testing.assert_allclose(target.potential(position), expected, rtol=1e-5)


def test_obs_mask_in_a_scan_gives_unused_entries_their_prior():
    def model(values, is_observed):
        def step(carry, row):
            return carry, numpyro.sample("y", dist.Normal(), obs=row[0], obs_mask=row[1])

        scan(step, None, (values, is_observed))

    target, _ = lj.from_numpyro(model, (np.array([1.0, 9.0]), np.array([True, False])))
    potential = target.potential({"y_unobserved": jnp.array([2.0, 3.0])})
    np.testing.assert_allclose(potential, -stats.norm.logpdf([1, 2, 3]).sum(), rtol=1e-6)


def test_a_negative_affine_scale_as_an_argument():
    def model(scale):
        transform = dist.transforms.AffineTransform(0.0, scale, dist.constraints.positive)
        numpyro.sample("x", dist.TransformedDistribution(dist.Exponential(), transform))

    target, start = lj.from_numpyro(model, kwargs={"scale": -2.0})
    assert start["x"] == -1
    flat, vector = lj.flatten(target, start)
    expected = potential_energy(model, (-2.0,), {}, {"x": vector[0] + 1})
    assert np.isfinite(expected)
    np.testing.assert_allclose(jax.jit(flat.potential)(vector + 1), expected, rtol=1e-6)


def test_a_scope_around_a_scan_is_rejected_and_one_inside_works():
    def step(previous, _):
        return numpyro.sample("x", dist.Normal(previous)), None

    with pytest.raises(ValueError, match=r"'outer/x'.*handlers\.scope"):
        lj.from_numpyro(handlers.scope(lambda: scan(step, 0.0, None, length=3), "outer"))
    target, start = lj.from_numpyro(
        lambda: scan(handlers.scope(step, "inner"), 0.0, None, length=3)
    )
    assert start["inner/x"].shape == (3,)
    np.testing.assert_allclose(target.potential(start), -3 * stats.norm.logpdf(0), rtol=1e-6)
