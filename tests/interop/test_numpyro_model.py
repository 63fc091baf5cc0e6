import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import potential_energy
from scipy import stats

import langevin_jax as lj
from benchmarks.adapter import nuts_draws, z_scores
from benchmarks.numpyro_models import cases
from tests.compilations import record_compilations

KEY = jax.random.key(0)
CASES = cases()


@functools.cache
def posterior_of(name):
    return lj.sample(KEY, *lj.from_numpyro(CASES[name].model, CASES[name].args))


def test_agrees_with_numpyros_nuts():
    """`python -m benchmarks.adapter --agreement` does this for all five models."""
    posterior, reference = posterior_of("hierarchical"), nuts_draws(CASES["hierarchical"], 6000)
    assert posterior.converged
    assert posterior.draws.keys() == reference.keys()
    # Of 54 scores, the chance that one is above 4 is 0.3%.
    assert z_scores(posterior.draws, reference).max() < 4
    shifted = {k: x + 0.2 * np.std(x, (0, 1)) for k, x in jax.device_get(posterior.draws).items()}
    assert z_scores(shifted, reference).max() > 4


@pytest.mark.parametrize("name", CASES)
def test_densities_are_numpyros_and_the_hand_written_ones(name):
    case = CASES[name]
    target, start = lj.from_numpyro(case.model, case.args)
    flat, origin = lj.flatten(target, start)

    def theirs(vector):
        return potential_energy(case.model, case.jax_args, {}, flat.structure.unflatten(vector))

    @jax.jit
    def compare(vector):
        position = flat.position(vector)
        gap = target.potential(position) - case.hand_written().potential(position)
        return flat.value_and_gradient(vector), jax.value_and_grad(theirs)(vector), gap

    vectors = 0.3 * np.random.default_rng(0).normal(size=(4, origin.size))
    ours, wanted, gaps = zip(*map(compare, vectors), strict=True)
    for got, want in zip(jax.tree.leaves(ours), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)
    assert np.ptp(gaps) < 2e-3


def test_a_scan_does_not_index_its_whole_series_at_each_step():
    target, start = lj.from_numpyro(CASES["scan"].model, CASES["scan"].args)
    program = str(jax.make_jaxpr(target.gradient)(start))
    assert "scan" in program
    assert "dynamic_update_slice" not in program


def tangled(floor):
    """Supports that depend on data and on earlier sites, inside a scan and a scope too."""
    top = numpyro.sample("top", dist.TruncatedNormal(3.0, 1.0, low=floor))
    with numpyro.handlers.scope(prefix="inner"), numpyro.plate("pair", 2):
        numpyro.sample("below", dist.Uniform(0, top))

    def step(previous, _):
        return numpyro.sample("falling", dist.Uniform(0, previous)), None

    def step_back(following, _):
        return numpyro.sample("rising", dist.Uniform(0, following)), None

    scan(step, top, None, length=3)
    scan(step_back, top, None, length=3, reverse=True)
    with numpyro.handlers.reparam(config={"shifted": LocScaleReparam(0)}):
        numpyro.sample("shifted", dist.Normal(top, 2))


# From 0.23, NumPyro warns at every reversed scan that its stacking order has changed.
allows_reversed_scan = pytest.mark.filterwarnings(r"ignore:scan\(reverse=True\) stacks:UserWarning")


@allows_reversed_scan
def test_a_reversed_scan_is_in_iteration_order():
    def model():
        def step(upper, mean):
            x = numpyro.sample("x", dist.Uniform(0, upper))
            numpyro.factor("error", -((x - mean) ** 2))
            return x, None

        scan(step, 8.0, jnp.array([1.0, 2.0, 4.0]), reverse=True)

    target, start = lj.from_numpyro(model)
    np.testing.assert_allclose(start["x"], [4, 2, 1])
    np.testing.assert_allclose(target.potential(start), np.log(8 * 4 * 2), rtol=1e-6)


@pytest.mark.smoke
@allows_reversed_scan
def test_dependent_supports_match_numpyros_potential():
    target, start = lj.from_numpyro(tangled, (jnp.array(2.0),))
    flat, origin = lj.flatten(target, start)
    vector = jnp.linspace(-1, 1, origin.size)

    def theirs(vector):
        return potential_energy(tangled, (2.0,), {}, flat.structure.unflatten(vector))

    value, gradient = jax.jit(flat.value_and_gradient)(vector)
    wanted_value, wanted_gradient = jax.jit(jax.value_and_grad(theirs))(vector)
    np.testing.assert_allclose(value, wanted_value, rtol=1e-5)
    np.testing.assert_allclose(gradient, wanted_gradient, atol=1e-4)
    np.testing.assert_allclose(origin, 0, atol=1e-5)
    position = flat.position(vector)
    np.testing.assert_allclose(flat.vector(position), vector, atol=1e-4)
    assert target.derived(position).keys() == {"shifted"}
    assert np.isnan(target.unconstrain(position | {"top": jnp.array(1.0)})["top"])


@allows_reversed_scan
def test_a_scan_of_an_unknown_form_is_left_to_numpyro(monkeypatch):
    target, start = lj.from_numpyro(tangled, (2.0,))
    expected = target.potential(start)
    monkeypatch.setattr("langevin_jax.interop.numpyro_sites._SCAN_ARGUMENTS", [])
    unseen, _ = lj.from_numpyro(functools.partial(tangled), (2.0,))
    assert "dynamic_slice" in str(jax.make_jaxpr(unseen.potential)(start))
    np.testing.assert_allclose(unseen.potential(start), expected, rtol=1e-6)


def test_missing_values_constants_and_new_data():
    runs = []

    def model(y, is_seen, ceiling):
        runs.append(None)
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("share", dist.Uniform(0, ceiling))
        with numpyro.handlers.scope(prefix="scope"), numpyro.plate("pair", 2):
            numpyro.deterministic("signed", jnp.stack([mean, -mean]))
        numpyro.deterministic("tree", {"twice": 2 * mean})
        numpyro.deterministic("is_positive", mean > 0)
        numpyro.deterministic("<b>two</b>", 2.0)
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(mean), obs=y, obs_mask=is_seen)

    def fit(y, ceiling):
        return lj.sample(KEY, *lj.from_numpyro(model, (y, np.arange(4) < 3, ceiling)))

    fit(np.zeros(4), 1.0)
    assert len(runs) <= 6  # twice in from_numpyro, and once for each method of the target
    with record_compilations() as compilations:
        posterior = fit(np.array([1.0, 2.0, 1.0, 50.0]), 5.0)
    assert not compilations

    found = posterior.diagnostics
    assert posterior.converged
    for name, truth in {"mean": 1, "share": 2.5, "is_positive": stats.norm.cdf(2)}.items():
        assert abs(found.mean[name] - truth) < 4 * found.mcse_mean[name]
    assert abs(found.sd["y"][3] / 1.25**0.5 - 1) < 4 / (2 * 2000) ** 0.5
    assert (np.asarray(posterior.draws["y"])[..., :3] == [1, 2, 1]).all()
    assert repr(posterior).splitlines()[1].split()[1:] == [*"20222", *"----"]
    page = posterior._repr_html_()
    assert "&lt;b&gt;two" in page
    assert "<b>" not in page
    assert "Converged" in page
    exported = posterior.to_arviz().posterior
    assert exported["scope.signed"].dims == ("chain", "draw", "scope.pair")
    np.testing.assert_array_equal(exported["tree.twice"], 2 * exported["mean"])


def test_draws_work_in_predictive():
    case, posterior = CASES["hierarchical"], posterior_of("hierarchical")
    count, group, _ = case.args
    predicted = Predictive(case.model, posterior.draws, batch_ndims=2)(KEY, count, group)
    draws = jax.device_get(posterior.draws)
    noise = (np.asarray(predicted["y"]) - draws["theta"][..., group]) / draws["sigma"][..., None]
    assert abs(noise.var() - 1) < 4 * (2 / noise.size) ** 0.5


def test_deterministic_sites_under_a_trace_and_left_out():
    case = CASES["hierarchical"]

    def draws(y):
        return lj.sample(KEY, *lj.from_numpyro(case.model, case.args[:2], {"y": y})).draws

    assert jax.eval_shape(draws, case.args[2])["theta"].shape == (64, 96, 12)
    target, start = lj.from_numpyro(case.model, (np.int64(12), *case.args[1:]), deterministic=False)
    assert target.derived(start) == {}


def test_plates_name_arvizs_dimensions():
    data = posterior_of("hierarchical").to_arviz(coords={"group": list("abcdefghijkl")})
    assert data.posterior["theta"].dims == data.posterior["z"].dims == ("chain", "draw", "group")
    wanted = posterior_of("hierarchical").draws["theta"][..., 2]
    np.testing.assert_array_equal(data.posterior["theta"].sel(group="c"), wanted)


def test_float64(x64):
    target, start = lj.from_numpyro(CASES["simplex"].model, CASES["simplex"].args)
    flat, vector = lj.flatten(target, start)
    assert jax.eval_shape(flat.gradient, vector).dtype == np.float64


def discrete():
    numpyro.sample("label", dist.Bernoulli(0.5))


def subsampled():
    with numpyro.plate("row", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


def counts_in_numpy(group):
    numpyro.sample("x", dist.Normal().expand([len(np.unique(group))]))


def huge():
    numpyro.deterministic("wide", jnp.full(10**9, numpyro.sample("x", dist.Normal())))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((discrete,), ValueError, "'label' is discrete"),
        ((subsampled,), ValueError, "'row' subsamples"),
        ((lambda: None,), ValueError, "no latent sites"),
        ((lambda: numpyro.sample("v", dist.ProjectedNormal(jnp.ones(2))),), ValueError, "'v'"),
        ((counts_in_numpy, (np.arange(3),)), TypeError, "functools.partial"),
        ((counts_in_numpy, np.arange(3)), TypeError, "tuple"),
        ((counts_in_numpy, (pd.DataFrame({"a": [1]}),)), TypeError, r"args\[0\] is a data frame"),
        ((counts_in_numpy, (), {"group": np.array(["a"])}), TypeError, r"kwargs\['group'\] holds"),
        ((huge,), MemoryError, "deterministic=False"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        lj.sample(KEY, *lj.from_numpyro(*arguments))


def test_a_start_must_have_the_latent_sites():
    target, _ = lj.from_numpyro(functools.partial(counts_in_numpy, group=np.arange(3)))
    with pytest.raises(ValueError, match=r"latent sites, \['x'\]"):
        lj.sample(KEY, target, {"y": jnp.zeros(3)})
