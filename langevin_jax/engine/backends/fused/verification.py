"""Deciding whether a program gets a kernel: support, estimated speed, and agreement with XLA."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from langevin_jax.core.errors import is_concrete
from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.backends.base import Backend
from langevin_jax.engine.backends.fused.backend import FusedBackend, lower_segments
from langevin_jax.engine.backends.fused.cost_model import Gpu
from langevin_jax.engine.backends.fused.graph import UnsupportedProgramError
from langevin_jax.engine.backends.xla.backend import XlaBackend
from langevin_jax.engine.planning.platform import Platform
from langevin_jax.engine.planning.step_plan import Loop, Segment
from langevin_jax.engine.step import NO_FAILURE_STEP

if TYPE_CHECKING:
    from langevin_jax.engine.backends.selection import Probe

STEP_COUNT = 3
"""Enough for both halves of a pair of noise values, and for a second pair."""
RELATIVE_TOLERANCE = 2e-3
POSITION_ULPS = 16
"""The rounding error allowed in a position, in units in the last place."""
MIN_AGREEING_FRACTION = 0.6
"""Of the chains. Rounding can change an accept decision, and an unstable step amplifies it."""
EXAMPLE_SCALES = ((0.05, 0.05), (1e-5, 0.05), (0.05, 3.0), (1e-5, 3.0), (3.0, 3.0))
"""Of the numbers that replace traced (scalars, arrays). Later ones are tried if a step is unstable,
or if the numbers are outside the target's support."""
_LOOP = Loop(segments=1, capacity=STEP_COUNT, is_dynamic=True)
_COLUMNS: Any = [np.array([x], np.int32) for x in (0, STEP_COUNT, 0)] + [np.array([True])]
_SEGMENTS = Segment(*_COLUMNS)


class Rejection(NamedTuple):
    """Why a program gets no kernel.

    Attributes:
        reason: For `run.backend`.
        is_fault: The generator or the launch is to blame.
        is_inconclusive: The comparison had no finite values, so other inputs may pass it.
    """

    reason: str
    is_fault: bool = False
    is_inconclusive: bool = False


def evaluate_kernel(
    platform: Platform, probe: "Probe", chain_count: int, is_forced: bool
) -> Backend | Rejection:
    """The fused back end for `chain_count` chains on each device, unless it should not be used."""
    host_backend = FusedBackend(platform, "fused: built for the host")
    outcomes: list[Backend | Rejection] = []

    def choose_backend(program: Any, block: Any) -> Backend | Rejection:
        graph = lower_segments(program, block, jax.tree.map(jnp.asarray, _SEGMENTS)).block
        if platform.is_cpu:
            return host_backend
        gpu = Gpu(platform.architecture, platform.core_count)
        kernel = gpu.select_kernel(graph, chain_count)
        xla_cycles = gpu.estimate_xla_cycles(graph, chain_count)
        if not is_forced and xla_cycles < gpu.estimate_cycles(kernel, chain_count):
            return Rejection("its matrix products or arrays are large enough for XLA to be faster")
        threads = f"{kernel.group_size} thread{'s' * (kernel.group_size > 1)}"
        description = f"fused: {threads} per chain on sm_{gpu.architecture}"
        return FusedBackend(platform, description, kernel.group_size)

    def trace_probe(inputs: PyTree) -> None:
        program, block = probe.build(inputs, host_backend, *probe.static_arguments)
        try:
            outcomes.append(choose_backend(program, block))
        except UnsupportedProgramError as error:
            outcomes.append(Rejection(f"the program is not supported, as {error}"))
        except Exception as error:
            # An error in the user's own code is raised again when XLA traces the same step.
            if is_forced:
                raise
            outcomes.append(_reject_error("generating the kernel", error))

    jax.eval_shape(trace_probe, jax.tree.map(_get_plain_type, probe.inputs))
    if is_forced or isinstance(outcomes[0], Rejection):
        return outcomes[0]
    return find_mismatch(outcomes[0], probe) or outcomes[0]


def find_mismatch(backend: Backend, probe: "Probe") -> Rejection | None:
    """Run a few steps of a few chains on both back ends, until one set of inputs is conclusive."""
    has_x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
    build = jax.jit(lambda inputs: probe.build(inputs, backend, *probe.static_arguments))

    @functools.partial(jax.jit, static_argnums=0)
    def advance(candidate: Backend, program: Any, block: Any, segments: Segment) -> Any:
        block, output = candidate.run_segments(program, block, segments, _LOOP)
        records = jax.tree.map(lambda x: x[0], output.per_chain)
        per_chain = (
            block.state.position,
            block.state,
            block.tracker_states,
            block.failed_at,
            records,
        )
        return jax.tree.leaves(per_chain), jax.tree.leaves((output.at_steps, output.at_records))

    def run_steps(candidate: Backend, program: Any, block: Any) -> Any:
        with jax.enable_x64(has_x64), jax.default_device(backend.platform.device):
            return jax.device_get(advance(candidate, program, block, _SEGMENTS))

    rejection = Rejection(
        "its kernel could not be checked, as no test value was finite", False, True
    )
    for scales in EXAMPLE_SCALES[: 1 if is_concrete(probe.inputs) else None]:
        make_example = functools.partial(_make_example, np.random.default_rng(0), scales)
        # Both start from one state, so that only the steps are compared.
        program, block = build(jax.tree.map(make_example, probe.inputs))
        with ThreadPoolExecutor(1) as executor:
            reference = executor.submit(
                run_steps, XlaBackend(backend.platform, "xla"), program, block
            )
            try:
                actual, actual_pooled = run_steps(backend, program, block)
            except Exception as error:  # NVRTC, XLA and the driver each have their own types.
                return _reject_error("the generated kernel", error)
            expected, expected_pooled = reference.result()
        agrees = np.all(list(map(_compare_chains, actual, expected)), 0)
        agrees &= _compare_displacements(actual[0], expected[0], np.asarray(block.state.position))
        if agrees.all() and not all(map(_compare_statistics, actual_pooled, expected_pooled)):
            rejection = Rejection("the generated kernel differs from XLA in its statistics", True)
            continue
        is_finite = np.isfinite(expected[0]).all(1) & (
            np.asarray(block.failed_at) == NO_FAILURE_STEP
        )
        if count := is_finite.sum():
            if agrees[is_finite].mean() >= MIN_AGREEING_FRACTION:
                return None
            differing = f"{count - agrees[is_finite].sum()} of {count} chains"
            rejection = Rejection(f"the generated kernel differs from XLA in {differing}", True)
    return rejection


def _reject_error(subject: str, error: Exception) -> Rejection:
    summary = str(error).strip().partition("\n")[0]
    return Rejection(f"{subject} failed ({type(error).__name__}: {summary})", True)


def _compare_statistics(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether most entries agree. Rounding can move a chain between the bins of a histogram."""
    scale = 1 + np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    is_close = np.isclose(actual, expected, 0, RELATIVE_TOLERANCE * scale) | ~np.isfinite(expected)
    return bool(is_close.sum() >= MIN_AGREEING_FRACTION * is_close.size)


def _compare_chains(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each chain, whether the arrays agree relative to the chain's largest entry."""
    actual, expected = (x.reshape(len(x), -1).astype(float) for x in (actual, expected))
    is_finite = np.isfinite(expected)
    scale = 1 + np.max(np.abs(expected), 1, keepdims=True, where=is_finite, initial=0)
    with np.errstate(invalid="ignore"):
        is_close = np.abs(actual - expected) <= RELATIVE_TOLERANCE * scale
    return np.where(is_finite, is_close, ~np.isfinite(actual)).all(1)


def _compare_displacements(
    actual: np.ndarray, expected: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """For each chain, whether the positions agree relative to the largest displacement.

    At a small step size, a wrong gradient changes a position by a tiny fraction of its value.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        displacement = np.abs(expected - start).max(1, keepdims=True)
        rounding = POSITION_ULPS * np.spacing(np.abs(expected).max(1, keepdims=True))
        return ~(np.abs(actual - expected) > RELATIVE_TOLERANCE * displacement + rounding).any(1)


def _get_plain_type(leaf: Any) -> jax.ShapeDtypeStruct:
    """With no sharding, since a probe runs on one device."""
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _make_example(generator: np.random.Generator, scales: tuple[float, float], leaf: Any) -> Any:
    """The leaf's value on the host or, for a tracer, positive random numbers of its type."""
    if not isinstance(leaf, jax.Array | jax.core.Tracer):
        return leaf
    if not isinstance(leaf, jax.core.Tracer) and leaf.is_fully_addressable:
        return jax.device_get(leaf)
    if jax.dtypes.issubdtype(leaf.dtype, np.floating):
        return np.asarray(scales[leaf.ndim > 0] * generator.uniform(0.4, 2, leaf.shape)).astype(
            leaf.dtype
        )
    return np.ones(leaf.shape, leaf.dtype)
