import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import langevin_jax as lj
from langevin_jax.core.user_data import parse_data

KEY = jax.random.key(0)
COUNTS = np.full(10, 3 * 10**9)
TIMES = 1.8e9 + np.linspace(0, 6, 10)


def compute_potential(x, data):
    return jnp.sum((data - x) ** 2) / 2


def find_minimum(target):
    descent = lj.ula(0.2, temperature=0)
    return lj.simulate(KEY, target, descent, 0.0, 100, num_chains=1).position[0]


@pytest.mark.parametrize(
    "values", [COUNTS, TIMES, list(TIMES), pd.Series(TIMES), np.full(10, 1e40)]
)
def test_every_entry_point_rejects_corrupted_values(values):
    def model(y):
        numpyro.sample("x", dist.Normal(y))

    with pytest.raises(ValueError, match=r"data\['y'\].*x64"):
        lj.Potential(compute_potential, {"y": values})
    with pytest.raises(ValueError, match=r"data\['y'\].*x64"):
        lj.Minibatch(compute_potential, None, {"y": values}, 2)
    with pytest.raises(ValueError, match=r"args\[0\].*x64"):
        lj.from_numpyro(model, (values,))
    with pytest.raises(ValueError, match=r"chain_data.*x64"):
        lj.simulate(KEY, lj.Potential(compute_potential), lj.ula(0.1), 0.0, 1, chain_data=values)


def test_a_corrupted_column_is_named():
    with pytest.raises(ValueError, match=r"data\[:, 1\]"):
        parse_data(np.stack([np.ones(10), np.append(TIMES[1:], np.nan)], 1), "data")
    with pytest.raises(ValueError, match=r"data\['time'\]"):
        parse_data(pd.DataFrame({"time": TIMES}), "data")


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda time: time - 1.8e9, 1.8e9 + 3.13),
        (lambda time: time - 1.8e9, np.full(3, 1.8e9 + 3.13)),
        (lambda time: -1.8e9 + time, 1_800_000_000 + np.arange(3)),
        (lambda times: times[1] - times[0], (1.8e9, 1.8e9 + 3.13)),
    ],
)
def test_an_offset_that_cancels_after_rounding_is_rejected(function, data):
    with pytest.raises(ValueError, match=r"subtracts an offset.*x64"):
        find_minimum(lj.Potential(lambda x, data: compute_potential(x, function(data)), data))


@pytest.mark.parametrize(
    ("function", "data"),
    [
        (lambda time: time - 1_800_000_000, np.array([1_800_000_003])),
        (lambda time: time - 1e5, 1e5 + 3),
        (lambda count: (count - 1.0) / 1e9, 3e9 + 1),
    ],
)
def test_an_accurate_difference_is_accepted(function, data):
    target = lj.Potential(lambda x, data: compute_potential(x, function(data)), data)
    np.testing.assert_allclose(find_minimum(target), 3, rtol=1e-5)


def test_x64_keeps_the_values(x64):
    target = lj.Potential(lambda x, t: compute_potential(x, jnp.mean(t - 1.8e9)), TIMES)
    np.testing.assert_allclose(find_minimum(target), 3, rtol=1e-6)


def test_ordinary_64_bit_data_is_accepted():
    normal = np.random.default_rng(0).normal(size=(100, 3))
    arrays = [
        *(normal, 1e4 + normal / 10, 1e13 * np.exp(normal), np.exp(-200 * normal**2)),
        *(np.array([0.1 + 0.2, 0.3]), np.array([np.nan, np.inf]), np.array([-np.inf, 1.0])),
        *(np.array([2**31 - 1, -(2**31)]), np.zeros((0, 2)), np.float64(1e10 / 3)),
    ]
    for actual, expected in zip(parse_data(arrays, "data"), arrays, strict=True):
        assert actual is expected


def test_a_list_of_numbers_is_one_array():
    values = np.linspace(0, 2, 5000)
    for data in (values.tolist(), tuple(values), list(range(5000)), [[1, 2.5], [3, 4]]):
        assert len(jax.tree.leaves(lj.Potential(compute_potential, data))) == 1
    target = lj.Potential(lambda x, y: compute_potential(x, y) / len(y), values.tolist())
    np.testing.assert_allclose(find_minimum(target), 1, rtol=1e-4)


@pytest.mark.parametrize("data", [[3, 4], (3, 0.5), [], ["a", 1.0]])
def test_shapes_and_short_tuples_are_not_converted(data):
    assert parse_data(data, "data") == data


def test_a_data_frame_is_its_columns():
    frame = pd.DataFrame({"y": [1.0, 2.0], "weight": [3, 1], "label": ["a", "b"]})

    def compute_weighted(x, data):
        return jnp.sum(data.weight * (data["y"] - x) ** 2) / 2 - x * data[["y", "weight"]][0, 1]

    np.testing.assert_allclose(find_minimum(lj.Potential(compute_weighted, frame)), 2, rtol=1e-5)
    rows = lj.Minibatch(lambda x, row: -row["weight"] * (row["y"] - x) ** 2 / 2, None, frame, 1)
    np.testing.assert_allclose(find_minimum(rows.full), 1.25, rtol=1e-5)
    with pytest.raises(TypeError, match="'label' is not numeric"):
        find_minimum(lj.Potential(lambda x, data: data["label"], frame))
