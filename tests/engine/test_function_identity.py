"""A checkpoint or a state is not resumed with other functions."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.core.traced_function import trace_function

KEY = jax.random.key(0)
NORMAL = lj.Potential(lambda x: x**2 / 2)


def make_wall(bound):
    return lj.Potential(lambda x: jnp.where(x < bound, x**2 / 2, jnp.inf))


def run_tracker(tracker, start=0.0, **options):
    trackers = {"tracker": tracker}
    return lj.simulate(
        KEY, NORMAL, lj.ula(0.1), start, 4, num_chains=8, trackers=trackers, **options
    )


def get_digest(function):
    return trace_function(function, np.ones(3, np.float32)).program.digest


def test_a_checkpoint_rejects_a_changed_literal(tmp_path):
    def run_wall(bound, **options):
        checkpoint = lj.Checkpoint(tmp_path, **options)
        target = make_wall(bound)
        return lj.simulate(KEY, target, lj.mala(0.1), 0.0, 4, num_chains=8, checkpoint=checkpoint)

    expected = run_wall(5.0).position
    with pytest.raises(lj.CheckpointError, match=r"functions of its target.*verify_functions"):
        run_wall(4.0)
    np.testing.assert_array_equal(run_wall(5.0).position, expected)
    np.testing.assert_array_equal(run_wall(4.0, verify_functions=False).position, expected)


def test_a_checkpoint_rejects_a_changed_tracker_function(tmp_path):
    run_tracker(lj.TimeAverage(lambda x: x), checkpoint=lj.Checkpoint(tmp_path))
    with pytest.raises(lj.CheckpointError, match="functions of its trackers"):
        run_tracker(lj.TimeAverage(lambda x: x**2), checkpoint=lj.Checkpoint(tmp_path))


def test_a_state_rejects_a_changed_tracker_function(tmp_path):
    def make_tracker(weights, power=1):
        return lj.TimeAverage(lambda x: weights * x**power)

    weights = np.float32([1, 2])
    state = run_tracker(make_tracker(weights)).state
    lj.checkpoints.save(tmp_path, state)
    expected = run_tracker(make_tracker(weights.copy()), state).tracked["tracker"].mean
    for start in (state, lj.checkpoints.load(tmp_path, 0.0)):
        with pytest.raises(ValueError, match="'tracker' has another function"):
            run_tracker(make_tracker(weights, 2), start)
        with pytest.raises(ValueError, match="'tracker' has another function"):
            run_tracker(make_tracker(weights[::-1]), start)
        actual = run_tracker(make_tracker(weights), start).tracked["tracker"].mean
        np.testing.assert_array_equal(actual, expected)
    with pytest.raises(ValueError, match="'tracker' has another function"):
        jax.jit(lambda x: run_tracker(make_tracker(weights, 2), x))(state)
    unverified = lj.checkpoints.load(tmp_path, 0.0, verify_functions=False)
    rewritten = lj.TimeAverage(lambda x: x * weights + 0)
    np.testing.assert_allclose(run_tracker(rewritten, unverified).tracked["tracker"].mean, expected)


def test_a_stateless_tracker_may_change_its_function():
    run = run_tracker(lj.Draws(lambda x: x**2), run_tracker(lj.Draws(lambda x: x)).state)
    np.testing.assert_allclose(run.tracked["tracker"][:, 0], run.position**2, rtol=1e-6)


def test_the_digest_depends_only_on_the_computation():
    def write_ref(x, value):
        ref = jax.new_ref(x)
        ref[0] = value
        return ref[...]

    functions = [
        lambda x: x**2,
        lambda x: x**3,
        lambda x: x[0],
        lambda x: x[1],
        lambda x: jnp.searchsorted(x, x, "left"),
        lambda x: jnp.searchsorted(x, x, "right"),
        lambda x: jnp.einsum("i,j->ij", x, 2 * x),
        lambda x: jnp.einsum("i,j->ji", x, 2 * x),
        lambda x: jax.lax.fori_loop(0, 3, lambda _, y: 2 * y, x),
        lambda x: jax.lax.fori_loop(0, 3, lambda _, y: 3 * y, x),
        lambda x: write_ref(x, 1.0),
        lambda x: write_ref(x, 2.0),
    ]
    assert len(set(map(get_digest, functions))) == len(functions)
    assert get_digest(lambda x: (jnp.sin(x), jax.jit(lambda y: y**2)(x))[1]) == get_digest(
        functions[0]
    )


def test_the_digest_is_equal_in_another_process():
    source = "lambda x: jnp.where(x < 5, jax.nn.softplus(x), jnp.sort(x)) @ jnp.cumsum(x)"
    script = (
        "import jax, jax.numpy as jnp\n"
        "from langevin_jax.core.traced_function import trace_function\n"
        f"print(trace_function({source}, jnp.ones(3)).program.digest)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert output.stdout.decode().strip() == get_digest(eval(source))
