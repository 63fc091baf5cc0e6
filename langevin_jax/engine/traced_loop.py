"""The loop over chunks under a trace, as a scan."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from langevin_jax.core.errors import without_derivatives
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.base import Backend, BackendReport
from langevin_jax.engine.backends.selection import DIFFERENTIATED, reject_fused
from langevin_jax.engine.chunks import advance_stack, fold_chunk
from langevin_jax.engine.planning.execution_plan import RunOptions
from langevin_jax.engine.run import Run, finalize_run
from langevin_jax.engine.start import SimulationInputs, initialize_run

NO_DERIVATIVE = (
    "A run with a Metropolis step cannot be differentiated: the derivative would miss how the "
    "accept decisions change. Use an unadjusted integrator, such as lj.ula or lj.baoab, or apply "
    "jax.lax.stop_gradient to the arguments of simulate."
)


def run_traced(
    inputs: SimulationInputs, options: RunOptions, num_steps: int, record_every: int, requested: Any
) -> Run:
    """`requested` is the `backend` argument, which decides what a derivative of a kernel does."""
    backend = options.backend
    if not backend.is_fused:
        return scan_chunks(inputs, options, num_steps, record_every)
    leaves, treedef = jax.tree.flatten(inputs)

    def run(leaves: list[Any], candidate: Backend, is_fallback: Array) -> Run:
        changed = dataclasses.replace(options, backend=candidate)
        result = scan_chunks(jax.tree.unflatten(treedef, leaves), changed, num_steps, record_every)
        report = BackendReport(backend.description, is_fallback)
        return dataclasses.replace(result, backend_report=report)

    # `grad` of an enclosing `jit` arrives only after the back end has been chosen.
    run_fused = jax.custom_jvp(lambda leaves: run(leaves, backend, backend.detect_fallback()))

    @functools.partial(run_fused.defjvp, symbolic_zeros=True)
    def differentiate_with_xla(primals: Any, tangents: Any) -> Any:
        fallback = reject_fused(requested, backend.platform, DIFFERENTIATED)
        perturbed = {i: x for i, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)}

        def run_perturbed(values: dict[int, Array]) -> Run:
            leaves = [values.get(index, leaf) for index, leaf in enumerate(primals[0])]
            return run(leaves, fallback, jnp.ones((), bool))

        return jax.jvp(run_perturbed, ({i: primals[0][i] for i in perturbed},), (perturbed,))

    return run_fused(leaves)


@functools.partial(jax.jit, static_argnames=("options", "num_steps", "record_every"))
def scan_chunks(
    inputs: SimulationInputs, options: RunOptions, num_steps: int, record_every: int
) -> Run:
    plan, (stack,), buffers = initialize_run(*inputs, options)
    program = inputs.create_program(plan)
    step_plan = program.plan_steps(
        num_steps, record_every, is_differentiable=not plan.backend.is_fused
    )

    def run_chunk(carry: PyTree, _: None) -> tuple[PyTree, None]:
        stack, buffers, chunk = carry
        stack, output = advance_stack(program, stack, step_plan, chunk)
        return (stack, fold_chunk(program, buffers, (output,), step_plan, chunk), chunk + 1), None

    carry = (stack, buffers, np.int32(0))
    (stack, buffers, _), _ = lax.scan(run_chunk, carry, length=step_plan.num_chunks)
    if program.integrator.has_accept_step:
        stack = stack.replace(state=without_derivatives(stack.state, NO_DERIVATIVE))
    chain_states = plan.layout.join((stack,))
    return finalize_run(
        program, chain_states, buffers, step_plan, options.num_records, step_plan.num_steps
    )
