"""Before "auto" uses a new kernel, it compares a few steps with XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj
from langevin_jax.engine.backends.fused import verification
from langevin_jax.engine.backends.fused.kernel import ENTRY_POINT, Kernel
from langevin_jax.engine.backends.fused.runtime.launch import Launch
from tests import test_contract as contract

pytestmark = pytest.mark.usefixtures("auto_selects_kernels")

KEY = jax.random.key(0)
START = np.float32([0.5, -1, 2])


def simulate(backend="auto", step_size=0.1, start=START):
    target = lj.Potential(lambda x: jnp.sum(x**2 / 2 + jnp.cos(x)))
    return lj.simulate(KEY, target, lj.ula(step_size), start, 7, num_chains=20, backend=backend)


@pytest.fixture
def verdicts(monkeypatch):
    """The result of each comparison: None, or a `Rejection`."""
    results, find_mismatch = [], verification.find_mismatch

    def record_verdict(*arguments):
        results.append(find_mismatch(*arguments))
        return results[-1]

    monkeypatch.setattr(verification, "find_mismatch", record_verdict)
    return results


def edit_kernel_source(monkeypatch, edit):
    """Apply `edit` to the body of each kernel, and leave the headers unchanged."""
    format_source = Kernel.format_source

    def format_edited_source(*arguments):
        headers, name, body = format_source(*arguments).rpartition(f" {ENTRY_POINT}(")
        assert edit(body) != body
        return headers + name + edit(body)

    monkeypatch.setattr(Kernel, "format_source", format_edited_source)


def replace_sine(body):
    """The target's gradient is the only use of the sine."""
    return body.replace("sinf(", "cosf(").replace("sin(", "cos(")


def assert_falls_back_and_warns_once(reason, **options):
    with pytest.warns(RuntimeWarning, match=f"Using XLA: .*{reason}") as warnings:
        first = simulate(**options)
    assert len(warnings) == 1
    assert warnings[0].filename == __file__
    second = simulate(**options)  # The suite turns a second warning into an error.
    assert first.backend == second.backend
    assert first.backend.startswith("xla: the generated kernel")
    np.testing.assert_allclose(second.position, simulate("xla", **options).position, atol=1e-6)


@pytest.mark.smoke
def test_a_right_kernel_is_checked_once(verdicts):
    assert simulate().backend.startswith("fused")
    assert simulate(step_size=1e-4, start=2 * START).backend.startswith("fused")
    assert verdicts == [None]


@pytest.mark.parametrize("step_size", [1e-7, 0.1])
def test_a_right_kernel_passes_at_small_and_large_step_sizes(step_size, verdicts):
    jax.eval_shape(lambda: simulate(step_size=step_size, start=100 * START))
    assert verdicts == [None]


def test_a_right_kernel_passes_when_the_inputs_are_tracers(verdicts):
    def simulate_constrained(step_size, start, data):
        return contract.simulate(lj.mala(step_size), start, data=data, trackers={"x": lj.Draws()})

    batched = jax.vmap(simulate_constrained, (0, None, None))
    jax.eval_shape(batched, np.float32([0.1, 0.2]), contract.start(), contract.DATA)
    assert verdicts == [None]


def test_the_kernel_of_sample_passes(verdicts):
    target = lj.Potential(lambda x: jnp.sum(x**4))
    posterior = jax.eval_shape(lambda: lj.sample(KEY, target, START))
    assert posterior.backend.startswith("fused")
    assert verdicts == [None]


@pytest.mark.parametrize("step_size", [0.1, 1e-4])
def test_a_wrong_gradient_is_detected(step_size, monkeypatch):
    edit_kernel_source(monkeypatch, replace_sine)
    assert_falls_back_and_warns_once(r"differs from XLA in \d+ of 16 chains", step_size=step_size)


def test_a_wrong_gradient_is_detected_when_the_inputs_are_tracers(monkeypatch):
    edit_kernel_source(monkeypatch, replace_sine)
    with pytest.warns(RuntimeWarning, match="differs from XLA"):
        run = jax.eval_shape(lambda *arguments: simulate("auto", *arguments), 0.1, START)
    assert run.backend.startswith("xla: the generated kernel differs")


def test_a_kernel_that_does_not_compile(monkeypatch):
    edit_kernel_source(monkeypatch, lambda body: f"undeclared_type {body}")
    assert_falls_back_and_warns_once(r"failed \(RuntimeError")


def test_a_launch_that_fails_at_run_time(monkeypatch):
    def fail_launch(*_):
        raise RuntimeError("too many resources requested for launch")

    monkeypatch.setattr(
        Launch,
        "__call__",
        lambda self, *inputs: jax.pure_callback(fail_launch, self.output_types, *inputs),
    )
    assert_falls_back_and_warns_once("failed")


def test_a_wrong_kernel_is_found_when_a_traced_start_has_constraints(monkeypatch, verdicts):
    """Random numbers in place of the start would violate them, and both back ends give NaN."""
    edit_kernel_source(monkeypatch, replace_sine)
    target = lj.Potential(lambda x: jnp.sum(jnp.cos(x)), constraints=lj.interval(2, 3))

    def run(start):
        return lj.simulate(KEY, target, lj.ula(0.1), start, 7, num_chains=20)

    with pytest.warns(RuntimeWarning, match="differs from XLA"):
        jax.eval_shape(run, START)
    assert len(verdicts) == 1


def test_steps_that_diverge_verify_nothing(verdicts):
    with pytest.raises(lj.DivergenceError) as error:
        simulate(step_size=1e30)
    assert "could not be checked" in error.value.run.backend
    assert simulate().backend.startswith("fused")
    assert verdicts[1] is None


def test_a_wrong_kernel_is_found_when_small_numbers_are_outside_the_support(monkeypatch):
    edit_kernel_source(monkeypatch, replace_sine)
    target = lj.Potential(lambda x: jnp.sum((x - 1) ** 2.5 + 9 * jnp.cos(x)))
    with pytest.warns(RuntimeWarning, match="differs from XLA"):
        jax.eval_shape(lambda x: lj.simulate(KEY, target, lj.ula(0.01), x, 7, num_chains=20), START)


def test_a_right_kernel_passes_on_a_stiff_target_with_a_traced_step_size(verdicts):
    target = lj.Potential(lambda x: jnp.sum(x**2 / 2 - 30 * jnp.cos(30 * x)))
    jax.eval_shape(lambda h: lj.simulate(KEY, target, lj.ula(h), START, 7, num_chains=20), 1e-5)
    assert verdicts == [None]


def test_an_error_in_the_generator_falls_back(monkeypatch):
    def raise_error(*arguments):
        raise RecursionError("too deep")

    monkeypatch.setattr(verification, "lower_segments", raise_error)
    with pytest.warns(RuntimeWarning, match="generating the kernel failed .RecursionError"):
        assert simulate().backend.startswith("xla")
