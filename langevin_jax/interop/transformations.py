"""SGLD as optax gradient transformations, for a training loop that already exists."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from langevin_jax.core.errors import is_concrete, validate_positive
from langevin_jax.core.integrator import Integrator, ScalarOrSchedule
from langevin_jax.core.metric import DiagonalMetric, Metric
from langevin_jax.core.noise import Normal, Streams, derive_key_words, validate_key
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.integrators.overdamped import euler_move, ula

if TYPE_CHECKING:
    import optax

MEMORY_SHARE = 0.25
"""A diminishing average remembers about this share of the steps so far."""


class LangevinState(NamedTuple):
    count: Array  # type: ignore[assignment]  # optax's name for it hides tuple.count
    key: Array
    mean_square: PyTree


def sgld(
    key: Array, step_size: ScalarOrSchedule, *, num_rows: float, temperature: ScalarOrSchedule = 1.0
) -> "optax.GradientTransformationExtraArgs":
    """Stochastic-gradient Langevin dynamics: the update -h N g + sqrt(2 h T) xi.

    It replaces the optimiser, so it comes last in an `optax.chain`. Parameters are then draws
    from exp(-N loss / T), up to a bias of order h. Source: Welling and Teh 2011.

    Args:
        key: A JAX key. It is kept in the state, so a restored state goes on with the same noise.
        step_size: h, a number or a schedule. It is plain SGD's learning rate divided by N.
        num_rows: N, the rows of the whole data set, for a loss that is the batch's mean negative
            log likelihood plus the negative log prior over N. For a loss that is U itself, give 1.
        temperature: T, a number or a schedule.

    >>> import jax, jax.numpy as jnp
    >>> sampler = sgld(jax.random.key(0), 0.01, num_rows=50, temperature=0)
    >>> weights = {"w": jnp.ones(2)}
    >>> updates, state = sampler.update(weights, sampler.init(weights))
    >>> updates["w"].tolist()
    [-0.5, -0.5]
    """
    return _transformation(key, step_size, num_rows, temperature)


def preconditioned_sgld(
    key: Array,
    step_size: ScalarOrSchedule,
    *,
    num_rows: float,
    temperature: ScalarOrSchedule = 1.0,
    decay: float = 0.99,
    floor: float = 1e-5,
    diminishing: bool = True,
) -> "optax.GradientTransformationExtraArgs":
    """`sgld` with RMSProp's metric M = 1 / (floor + the root mean square of recent gradients).

    Source: Li, Chen, Carlson and Carin 2016.

    Args:
        key: As for `sgld`.
        step_size: As for `sgld`.
        num_rows: As for `sgld`.
        temperature: As for `sgld`.
        decay: Of the running mean square.
        floor: It keeps the metric finite where gradients vanish.
        diminishing: Lengthen the mean square's memory as the run goes on, to a quarter of it.
            The published method does not. Its metric then follows the position with no divergence
            term, which leaves a bias that grows as the step size falls.
    """
    validate_positive("floor", floor)
    validate_positive("decay", decay, allow_zero=True)
    if is_concrete(decay) and decay >= 1:
        raise ValueError(f"decay must be below 1, not {decay}.")

    adaptation = _Adaptation(1.0 - decay, floor * 1.0, bool(diminishing))
    return _transformation(key, step_size, num_rows, temperature, adaptation)


@pytree_dataclass
class _Adaptation:
    least_weight: Any
    floor: Any
    diminishing: bool = static()

    def update(self, mean_square: Array, gradient: Array, count: Array) -> tuple[Array, Metric]:
        steps = count.astype(gradient.dtype) + 1
        weight = jnp.maximum(1 / steps, self.least_weight)
        if self.diminishing:
            weight = jnp.minimum(weight, 1 / (MEMORY_SHARE * steps))
        mean_square += weight * (gradient**2 - mean_square)
        return mean_square, DiagonalMetric(jax.lax.rsqrt(self.floor + jnp.sqrt(mean_square)))


def _require_floats(name: str, tree: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.result_type(leaf) not in (jnp.float32, jnp.float64):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} has dtype {jnp.result_type(leaf)}. A "
                f"Langevin step's noise needs {name} in float32 or float64."
            )


def _transformation(
    key: Array,
    step_size: ScalarOrSchedule,
    num_rows: float,
    temperature: ScalarOrSchedule,
    adaptation: _Adaptation | None = None,
) -> "optax.GradientTransformationExtraArgs":
    import optax

    validate_key(key)
    validate_positive("num_rows", num_rows)
    scheme = ula(step_size, temperature=temperature)

    def init(params: PyTree) -> LangevinState:
        _require_floats("params", params)
        squares = adaptation and jax.tree.map(jnp.zeros_like, params)
        return LangevinState(jnp.zeros((), jnp.int32), derive_key_words(key), squares)

    def update(
        updates: PyTree, state: LangevinState, params: Any = None, **extra_args: Any
    ) -> PyTree:
        _require_floats("gradients", updates)
        return _update(scheme, num_rows * 1.0, adaptation, updates, state)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _update(
    scheme: Integrator,
    num_rows: Any,
    adaptation: _Adaptation | None,
    gradients: PyTree,
    state: LangevinState,
) -> tuple[PyTree, LangevinState]:
    leaves, treedef = jax.tree.flatten_with_path(gradients)
    squares, updates = jax.tree.leaves(state.mean_square), []
    for index, (path, gradient) in enumerate(leaves):
        now = scheme.astype(gradient.dtype).at(state.count, gradient.dtype)
        if adaptation:
            squares[index], metric = adaptation.update(squares[index], gradient, state.count)
            now = now.replace(metric=metric)
        # Unlike its index, a leaf's path is unique among the groups of `optax.partition`.
        label = jax.tree_util.keystr(path)
        stream = Streams.of(state.key, {label: Normal(gradient.shape)}, gradient.dtype)
        normal = stream.draw_one(state.count, jnp.zeros((), jnp.uint32))[label]
        updates.append(euler_move(now, jnp.zeros_like(gradient), num_rows * gradient, normal))
    mean_square = adaptation and jax.tree.unflatten(treedef, squares)
    state = LangevinState(state.count + 1, state.key, mean_square)
    return jax.tree.unflatten(treedef, updates), state
