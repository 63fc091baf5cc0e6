import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax import plots

plt.switch_backend("agg")

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
DRAWS = {"mu": 5 + RNG.normal(size=(6, 50)), "w": RNG.normal(size=(6, 50, 2)) * [1, 10]}
NORMAL = lj.Potential(lambda x: jnp.sum(x**2) / 2)


@pytest.fixture(autouse=True)
def render_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_marginals_use_the_given_axes():
    _, given = plt.subplots(1, 2)
    axes = plots.marginals(DRAWS, ["w[1]", "mu"], axes=given)
    assert list(axes) == list(given)
    assert [panel.get_title() for panel in axes] == ["w[1]", "mu"]
    assert axes[1].lines[0].get_xdata()[1] == np.median(DRAWS["mu"])
    heights, edges, _ = axes[0].patches[0].get_data()
    assert 0.99 < heights @ np.diff(edges) <= 1


def test_pairs_and_traces_show_the_draws():
    axes = plots.pairs(DRAWS)
    points = {tuple(point) for point in axes[2, 0].collections[0].get_offsets()}
    assert points == set(zip(DRAWS["mu"].flat, DRAWS["w"][..., 1].flat, strict=True))
    assert (axes[2, 0].get_xlabel(), axes[2, 0].get_ylabel()) == ("mu", "w[1]")
    axes = plots.traces(DRAWS, "w", num_chains=3)
    np.testing.assert_array_equal([x.get_ydata() for x in axes[1].lines], DRAWS["w"][:3, :, 1])


def test_tracked():
    trackers = {"moments": lj.Moments()}
    run = lj.simulate(
        KEY, NORMAL, lj.ula(0.1), jnp.ones(2), 20, num_chains=8, record_every=5, trackers=trackers
    )
    variance = run.tracked["moments"].variance
    line = plots.tracked(run, {"variance": variance}).lines[1]
    assert (line.get_label(), list(line.get_xdata())) == ("variance[1]", [5, 10, 15, 20])
    np.testing.assert_array_equal(line.get_ydata(), variance[:, 1])
    with pytest.raises(ValueError, match="4 records"):
        plots.tracked(run, run.position)


def test_a_certificates_terms_add_up_and_an_estimate_is_called_one():
    found = lj.certify(KEY, NORMAL, 2.0, num_chains=64, step_size=0.1, num_steps=8, record_every=2)
    curves = {line.get_label(): line.get_ydata() for line in plots.certificate(found).lines}
    terms = [values for label, values in curves.items() if label.endswith("term")]
    np.testing.assert_allclose(np.nansum(terms, 0), curves["best estimate"], rtol=1e-4)


def test_slopes():
    steps = np.array([0.4, 0.2, 0.1])
    axes = plots.error_against_step(steps, {"a": -3 * steps**2, "b": 0 * steps}, {"a": steps / 99})
    assert axes.get_legend_handles_labels()[1] == ["a (slope 2.00)", "b"]
    assert plots.error_against_step(steps, steps).get_legend_handles_labels()[1] == [
        "error (slope 1.00)"
    ]


def test_a_density_and_its_particles_share_their_orientation():
    grid = lj.flows.Grid((0, 0), (4, 2), (16, 8))
    values = np.zeros((1, 16, 8))
    values[0, 3, 0] = 1
    (panel,) = plots.density(grid, values, np.array([[[3.5, 0.5]]]), times=[0.5])
    image = panel.images[0]
    assert (image.get_array()[0, 3], image.origin, image.get_extent()) == (1, "lower", [0, 4, 0, 2])
    assert panel.collections[0].get_offsets().tolist() == [[3.5, 0.5]]
    (panel,) = plots.density(
        lj.flows.Grid(0, 2, 8), np.full(8, 0.5), np.array([1.0, 9.0]), times=1.0
    )
    heights, edges, _ = panel.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.marginals(DRAWS, "nu"), "no 'nu'"),
        (lambda: plots.marginals(DRAWS, axes=plt.gca()), "needs 3 axes"),
        (lambda: plots.marginals(np.zeros(5)), "chain, draw"),
        (lambda: plots.traces(np.full((2, 5), np.nan)), "not finite"),
        (lambda: plots.pairs(np.zeros((2, 5, 11))), "names="),
        (lambda: plots.error_against_step([0.1], {"a": [1]}), "two or more"),
        (lambda: plots.error_against_step([0.1, 0.2], {"a": [1]}), "one value for each"),
        (lambda: plots.density(lj.flows.Grid(0, 1, 8), np.ones(9)), "records of shape"),
        (lambda: plots.error_against_step([1, 2], {"a": [1, 2]}, [1, 1]), "standard_errors has"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
