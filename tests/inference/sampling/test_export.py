import dataclasses

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import langevin_jax as lj

plt.switch_backend("agg")


@pytest.fixture(scope="module")
def posterior():
    target = lj.Potential(lambda x: (x["mu"] ** 2 + jnp.sum(x["layer/w"] ** 2)) / 2)
    start = {"mu": 0.0, "layer/w": jnp.zeros((1, 2))}
    return lj.sample(jax.random.key(0), target, start, num_chains=8, num_draws=200)


@pytest.mark.smoke
def test_arviz_agrees_with_the_summary_and_plots(posterior):
    data = posterior.to_arviz(dims={"layer/w": ["out", "in"]}, coords={"in": ["a", "b"]})
    assert data.posterior["layer.w"].dims == ("chain", "draw", "out", "in")
    table, summary = az.summary(data, round_to=6), posterior.summary()
    assert list(table.index) == ["layer.w[0, a]", "layer.w[0, b]", "mu"]
    np.testing.assert_allclose(table["mean"], summary["mean"], atol=1e-5)
    np.testing.assert_allclose(table["ess_bulk"], summary["ess_bulk"], rtol=0.02)
    stats = data.sample_stats
    squares = data.posterior["mu"] ** 2 + (data.posterior["layer.w"] ** 2).sum(["out", "in"])
    np.testing.assert_allclose(stats["lp"], -squares / 2, rtol=1e-4)
    assert stats["diverging"].dtype == bool
    assert 0.5 < stats["acceptance_rate"].mean() < 1
    az.plot_trace(data, var_names=["mu"])
    assert plt.gcf().axes
    plt.close("all")


def test_more_chains_than_draws_is_accepted(posterior):
    draws, potentials, divergences = jax.tree.map(
        lambda x: x[:, :4], (posterior.draws, posterior.potentials, posterior.divergences)
    )
    truncated = dataclasses.replace(
        posterior, draws=draws, potentials=potentials, divergences=divergences
    )
    assert truncated.to_arviz().posterior["mu"].shape == (8, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"nu": []}}, "nu"),
        ({"dims": {"layer.w": ["in"]}}, "2 names"),
        ({"coords": {"in": [1, 2]}}, "the axes are"),
    ],
)
def test_invalid_dims_and_coords_raise(posterior, options, message):
    with pytest.raises(ValueError, match=message):
        posterior.to_arviz(**options)
