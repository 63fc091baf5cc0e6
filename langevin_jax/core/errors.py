"""Error types and argument validation. Eager calls raise; traced calls return a `status`."""

import contextlib
import contextvars
import enum
import functools
import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from langevin_jax.core.pytree import PyTree, is_numeric


class Status(enum.IntEnum):
    """The value of a result's `status`. Its `check()` turns a failure into an exception."""

    OK = 0
    BAD_SETTING = 1
    BAD_START = 2
    DIVERGED = 3
    ROUNDING = 4
    NOT_CONVERGED = 5
    ASSUMPTION_FAILED = 6


class DivergenceError(RuntimeError):
    """Chains diverged or left the support.

    Attributes:
        chains: Their indices.
        step: The step at which the first failure was detected.
        run: The partial run, with NaN in every value that depends on a failed chain.
    """

    def __init__(self, message: str, chains: Any = (), step: int = 0, run: Any = None) -> None:
        super().__init__(message)
        self.chains, self.step, self.run = chains, step, run


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a call. At a prompt or in a notebook, `sys.last_value` is this exception.

    Attributes:
        state: Pass it as a start to resume.
        result: From `simulate` the partial run, with NaN in the remaining records. From `sample`
            the partial draws, which have passed no convergence check.
    """

    def __init__(self, progress: str = "", state: Any = None, result: Any = None) -> None:
        super().__init__(progress)
        self.state, self.result = state, result

    def __str__(self) -> str:
        return f"Stopped {self.args[0]}. Resume from .state; .result is the partial result."


class CheckpointError(ValueError):
    """A checkpoint is missing or corrupt, or does not match the call."""


class ConvergenceWarning(UserWarning):
    """A call exhausted its budget before its convergence checks passed."""


_is_warning_suppressed = contextvars.ContextVar("is_warning_suppressed", default=False)


@contextlib.contextmanager
def suppress_convergence_warnings() -> Iterator[None]:
    """For this thread only. `warnings.catch_warnings` changes the filters of all threads."""
    token = _is_warning_suppressed.set(True)
    try:
        yield
    finally:
        _is_warning_suppressed.reset(token)


def warn_not_converged(message: str, stacklevel: int) -> None:
    """Issue a `ConvergenceWarning`, except inside `suppress_convergence_warnings`."""
    if not _is_warning_suppressed.get():
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel + 1)


def is_eager() -> bool:
    """Whether the caller is outside every `jit`, `vmap` and `grad`.

    Inspecting the arguments is insufficient: a user's function may close over a tracer.
    """
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current == get_opaque_trace_state())


def is_concrete(*values: Any) -> bool:
    """Whether no leaf of these pytrees is a tracer."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def validate_count(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """Return `value` as a Python integer, or raise if it is not one within the bounds."""
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced; make it a static argument.")
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be between {least} and {most:,}, not {value}.")
    return int(value)


def validate_positive(name: str, value: Any, *, allow_zero: bool = False) -> None:
    """Raise unless `value` is a finite, positive scalar. For a tracer only the shape is checked."""
    if not is_numeric(value) or np.ndim(value) != 0 or np.iscomplexobj(value):
        raise TypeError(f"{name} must be a single number, not {value!r}.")
    if is_concrete(value):
        number = float(value)
        if not (0 < number < np.inf or (allow_zero and number == 0)):
            expected = "non-negative" if allow_zero else "positive"
            raise ValueError(f"{name} must be finite and {expected}, not {number}.")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivatives(tree: PyTree, reason: str) -> PyTree:
    """The identity on `tree`. Differentiating through it raises `TypeError(reason)`."""
    return tree


@without_derivatives.defjvp
def _raise_on_differentiation(reason: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(reason)


def mask_with_nan(condition: ArrayLike, tree: PyTree) -> PyTree:
    """Set float leaves to NaN where `condition`, which matches their leading axes, is false.

    Multiplying by NaN masks the derivatives too; `where` would drop the masked entries from them.
    """
    # 1 or NaN. XLA would recompute a `where` and its operands for each leaf, but not a division.
    indicator = jnp.asarray(condition, np.float32)
    factor = indicator / indicator

    def mask_leaf(leaf: Array) -> Array:
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            return leaf
        trailing = (1,) * (jnp.ndim(leaf) - factor.ndim)
        return leaf * factor.reshape(factor.shape + trailing).astype(jnp.result_type(leaf))

    return jax.tree.map(mask_leaf, tree)


def format_truncated_list(items: Any, max_items: int = 5) -> str:
    """`1, 2, 3, 4, 5 and 20 more`, for messages."""
    shown = ", ".join(str(item) for item in items[:max_items])
    return shown if len(items) <= max_items else f"{shown} and {len(items) - max_items:,} more"
