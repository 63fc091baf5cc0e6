import jax
import jax.numpy as jnp
import numpy as np
import pytest

from langevin_jax.core.errors import Status
from langevin_jax.numerics.proximal import proximal
from langevin_jax.numerics.roots import NotConvergedError


def wells(x):
    return jnp.sum((x**2 - 1) ** 2)


@pytest.mark.parametrize(("size", "symmetric"), [(3, False), (30, False), (30, True)])
def test_linear_drift_and_its_derivative(x64, size, symmetric):
    random = np.random.default_rng(0)
    root, skew = random.normal(size=(2, size, size))
    matrix = root @ root.T + (0 if symmetric else skew - skew.T)
    point = random.normal(size=size)
    potential = (lambda y: y @ matrix @ y / 2) if symmetric else None

    def total(point, step_size):
        solution = proximal(lambda y: matrix @ y, point, step_size, potential=potential)
        return jnp.sum(solution.position), solution.position

    (by_point, by_step), position = jax.jit(jax.grad(total, (0, 1), has_aux=True))(point, 2.0)
    inverse = np.linalg.inv(np.eye(size) + 2 * matrix)
    np.testing.assert_allclose(position, inverse @ point, atol=1e-10)
    np.testing.assert_allclose(by_point, inverse.sum(0), atol=1e-9)
    assert by_step == pytest.approx(-inverse.sum(0) @ matrix @ inverse @ point)


@pytest.mark.parametrize("size", [1, 20])
def test_far_and_nonconvex_problems_reach_a_minimum_in_float32(size):
    random = np.random.default_rng(1)
    points = random.normal(size=(300, size)) * 10 ** random.uniform(-2, 3, (300, 1))

    @jax.jit
    def solve(step_size):
        def one(x):
            return proximal(jax.grad(wells), x, step_size, potential=lambda y: wells(y) + 1e3)

        return jax.vmap(one)(jnp.asarray(points))

    for step_size in (1e-3, 0.1, 10.0):
        y = np.asarray(solve(step_size).check().position, np.float64)
        curvature = 1 + step_size * (12 * y**2 - 4)
        error = (y - points + step_size * 4 * y * (y**2 - 1)) / curvature
        assert np.all(curvature > 0)
        assert np.all(np.abs(error) <= 1e-5 * np.abs(y).max(axis=1, keepdims=True))


def test_a_problem_without_a_solution_is_reported():
    solution = proximal(lambda y: y**2 + 1, jnp.zeros(1), 1.0)
    assert solution.status == Status.NOT_CONVERGED
    assert np.isnan(solution.position).all()
    with pytest.raises(NotConvergedError, match="1 of 1 points"):
        solution.check()
