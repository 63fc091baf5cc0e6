"""Running rounds until the draws pass their checks: on the host loop, or in a traced loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from langevin_jax.core.errors import (
    Interrupted,
    Status,
    is_eager,
    mask_with_nan,
    without_derivatives,
)
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import Target
from langevin_jax.diagnostics import Diagnostics, diagnose
from langevin_jax.engine.backends.base import Backend, BackendReport
from langevin_jax.engine.backends.xla.threads import jit_for_platform
from langevin_jax.engine.host_loop import HostState
from langevin_jax.engine.planning.execution_plan import RunOptions
from langevin_jax.inference.sampling.convergence.verdict import (
    check_convergence,
    choose_superchain_count,
    prepare_next_round,
    should_run_next_round,
)
from langevin_jax.inference.sampling.derived import add_derived_draws
from langevin_jax.inference.sampling.draw_buffer import DrawBuffer
from langevin_jax.inference.sampling.ensemble import Ensemble
from langevin_jax.inference.sampling.fused_rounds import advance_fused_round
from langevin_jax.inference.sampling.posterior import Posterior
from langevin_jax.inference.sampling.rounds import (
    RoundResult,
    RoundState,
    advance_round,
    finalize_round,
    start_round,
)
from langevin_jax.inference.sampling.sampler import Sampler

NO_DERIVATIVE = (
    "sample cannot be differentiated: the derivative would miss how its accept decisions and its "
    "tuning change. Use lj.simulate with an unadjusted integrator, such as lj.ula, or apply "
    "jax.lax.stop_gradient to the arguments of sample."
)


class SamplingInputs(NamedTuple):
    """The traced arguments of `sample`."""

    key: Array
    target: Target
    target_ess: Any
    max_steps: Any
    start: Any


@functools.partial(jax.jit, static_argnames=("options", "num_draws"))
def initialize_rounds(
    inputs: SamplingInputs, options: RunOptions, num_draws: int
) -> tuple[RoundState, DrawBuffer]:
    sampler = Sampler.create(inputs.key, inputs.target, inputs.start, options)
    return RoundState.create(sampler), DrawBuffer.empty(sampler.ensemble, num_draws)


def get_round_function(backend: Backend) -> Callable[..., tuple[RoundState, DrawBuffer]]:
    return advance_fused_round if backend.is_fused else advance_round


_start_round = jax.jit(start_round, donate_argnames="draw_buffer")
_finalize_round = jax.jit(finalize_round)
_get_state = jax.jit(Sampler.get_state)


class EagerSampling(HostState):
    """A call of `sample`. `step` counts the gradient evaluations of each chain.

    Attributes:
        draw_count: The draws of the current round so far.
        round_index: Changes whenever the draws in `draw_buffer` are replaced.
        posterior: The result, once the call has finished.
    """

    def __init__(self, inputs: SamplingInputs, options: RunOptions, num_draws: int) -> None:
        self.inputs, self.options, self.num_draws = inputs, options, num_draws
        self.round_state, self.draw_buffer = initialize_rounds(inputs, options, num_draws)
        self.draw_count = self.round_index = 0
        self.posterior: Posterior | None = None
        self._previous_round_draws: PyTree = None
        self._start_round(self.round_state.sampler)

    @property
    def ensemble(self) -> Ensemble:
        return self.round_state.sampler.ensemble

    def advance(self, stop_step: int) -> None:
        """Run the round up to `stop_step`, or check it if it is complete."""
        if self.draw_count == self.num_draws:
            self._check_round()
            return
        backend = self.options.backend
        advance = jit_for_platform(get_round_function(backend), backend.platform, (2,))
        self.round_state, self.draw_buffer = advance(
            self.inputs.target,
            self.round_state,
            self.draw_buffer,
            self.inputs.max_steps,
            np.int32(stop_step),
        )
        self.read_counts()

    def read_counts(self) -> None:
        counts = self.round_state.draw_count, self.round_state.sampler.gradient_count
        self.draw_count, self.step = map(int, jax.device_get(counts))
        self.description = (
            f"{self.draw_count} of {self.num_draws} draws" if self.draw_count else "warm-up"
        )

    def build_result(self) -> Posterior:
        """The posterior. If the call was interrupted, raise `Interrupted` with the draws so far."""
        if self.posterior is not None:
            return self.posterior
        target, draws = self.inputs.target, self._previous_round_draws
        if draws is None:
            result, state, _ = _finalize_round(target, self.round_state, self.draw_buffer)
            draws = jax.tree.map(lambda x: np.asarray(x)[:, : self.draw_count], result.draws)
        else:  # A complete round is more useful than part of the next.
            state = _get_state(self.round_state.sampler, target)
        raise Interrupted(f"after {self.step:,} gradients per chain", state, draws)

    def _start_round(self, sampler: Sampler) -> None:
        self.round_state, self.draw_buffer = _start_round(
            self.round_state, self.draw_buffer, sampler, self.inputs.max_steps
        )

    def _check_round(self) -> None:
        inputs, sampler = self.inputs, self.round_state.sampler
        with self.allow_interrupt():
            if self.options.backend.platform.is_cpu:
                # NumPy computes the diagnostics, so the check is several programs.
                finalized = _finalize_round(inputs.target, self.round_state, self.draw_buffer)
                self._previous_round_draws, posterior = finalized[0].draws, None
                next_sampler = _screen_slowest_coordinates(inputs, sampler, finalized[0])
                if next_sampler is None:
                    posterior, should_continue, next_sampler = _build_posterior(
                        inputs, sampler, finalized
                    )
            else:
                posterior, should_continue, next_sampler = _check_round_on_device(
                    inputs, self.round_state, self.draw_buffer
                )
                self._previous_round_draws = posterior.draws
            if (
                posterior is not None
                and not self.options.devices.allreduce_max(bool(should_continue))[0]
            ):
                self.posterior = add_derived_draws(inputs.target, posterior)
        self.is_finished = self.posterior is not None
        if not self.should_stop:
            self._start_round(next_sampler)
            self.round_index += 1
            self.read_counts()


@functools.partial(jax.jit, static_argnames=("options", "num_draws"))
def sample_traced(inputs: SamplingInputs, options: RunOptions, num_draws: int) -> Posterior:
    @jax.jit  # It is traced once, for its shapes and for the loop.
    def run_round(round_state: RoundState, draw_buffer: DrawBuffer, sampler: Sampler) -> PyTree:
        started = start_round(round_state, draw_buffer, sampler, inputs.max_steps)
        round_state, draw_buffer = get_round_function(options.backend)(
            inputs.target, *started, inputs.max_steps
        )
        posterior, should_continue, sampler = _check_round_on_device(
            inputs, round_state, draw_buffer
        )
        return posterior, (round_state, draw_buffer, sampler), should_continue

    inputs = without_derivatives(inputs, NO_DERIVATIVE)
    round_state, draw_buffer = initialize_rounds(inputs, options, num_draws)
    initial = round_state, draw_buffer, round_state.sampler
    placeholder = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_round, *initial)[0])
    posterior, _, _ = lax.while_loop(
        lambda carry: carry[2],
        lambda carry: run_round(*carry[1]),
        (placeholder, initial, jnp.ones((), bool)),
    )
    is_usable = posterior.converged | (posterior.status == Status.NOT_CONVERGED)
    draws, diagnostics = mask_with_nan(is_usable, (posterior.draws, posterior.diagnostics))
    report = posterior.backend_report
    if options.backend.is_fused:
        report = BackendReport(report.description, options.backend.detect_fallback())
    posterior = dataclasses.replace(
        posterior, draws=draws, diagnostics=diagnostics, backend_report=report
    )
    return without_derivatives(posterior, NO_DERIVATIVE)


@jax.jit
def _check_round_on_device(
    inputs: SamplingInputs, round_state: RoundState, draw_buffer: DrawBuffer
) -> tuple[Posterior, Array, Sampler]:
    finalized = finalize_round(inputs.target, round_state, draw_buffer)
    return _build_posterior(inputs, round_state.sampler, finalized)


@jax.jit
def _decide_next_round(
    sampler: Sampler,
    result: RoundResult,
    diagnostics: Diagnostics,
    target_ess: Array,
    max_steps: Array,
) -> PyTree:
    verdict = check_convergence(result, diagnostics, sampler, target_ess)
    return (
        verdict,
        should_run_next_round(sampler, result, verdict, max_steps),
        prepare_next_round(sampler, verdict),
    )


def _diagnose_round(
    inputs: SamplingInputs, sampler: Sampler, result: RoundResult, draws: PyTree
) -> PyTree:
    """The diagnostics of `draws`, the verdict, whether to run another round, and its sampler."""
    diagnostics = diagnose(draws, choose_superchain_count(len(result.potentials)))
    xp, size = np if is_eager() else jnp, Structure.of(result.draws, batch_axes=2).size

    def flatten_diagnostic(tree: PyTree) -> Any:
        """A subset of coordinates is tiled to the full size, so that one program is compiled."""
        return xp.resize(xp.concatenate(jax.tree.leaves(tree), axis=None), size)

    vectors = {
        name: flatten_diagnostic(tree)
        for name, tree in vars(diagnostics).items()
        if tree is not None
    }
    return diagnostics, *_decide_next_round(
        sampler, result, Diagnostics(**vectors), inputs.target_ess, inputs.max_steps
    )


def _build_posterior(
    inputs: SamplingInputs, sampler: Sampler, finalized: PyTree
) -> tuple[Posterior, Array, Sampler]:
    """The posterior, whether to run another round, and that round's sampler."""
    result, state, (invalid_proposals, failed_at) = finalized
    diagnostics, verdict, should_continue, next_sampler = _diagnose_round(
        inputs, sampler, result, result.draws
    )
    posterior = Posterior(
        result.draws,
        diagnostics,
        verdict,
        result.potentials,
        result.divergences,
        result.acceptance_rate,
        state,
        sampler.gradient_count,
        invalid_proposals,
        failed_at,
        sampler.ensemble.plan.free_structure,
        BackendReport(sampler.ensemble.plan.backend.description),
    )
    return posterior, should_continue, next_sampler


def _screen_slowest_coordinates(
    inputs: SamplingInputs, sampler: Sampler, result: RoundResult
) -> Sampler | None:
    """The next round's sampler, if the slowest coordinates alone show that one is needed."""
    if result.slowest_coordinates is None:
        return None
    # The ESS is about 2 * chains / variance. If that is well above the target, skip the screening.
    variance = np.asarray(result.stationarity.between_chain_variance).max()
    if 2 * len(result.potentials) > 1.5 * float(inputs.target_ess) * variance:
        return None
    _, _, should_continue, next_sampler = _diagnose_round(
        inputs, sampler, result, result.slowest_coordinates
    )
    return (
        next_sampler if sampler.ensemble.devices.allreduce_max(bool(should_continue))[0] else None
    )
