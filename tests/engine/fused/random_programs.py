"""Random programs of one chain: a Hypothesis strategy, and their interpreter in JAX.

An instruction is an operation, a seed and two nested bodies. The seed chooses operands and
parameters that suit the shapes at hand, so every list of instructions is a valid program.

Integer programs wrap around and must match exactly. Float programs are smooth and bounded, and take
all indices and predicates from a separate integer input, so rounding cannot change a decision.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from langevin_jax.engine.backends.fused.tasks import MAX_UNROLL

CONTROL_COUNT = 16
MAX_SIZE = 10_000
SMALL_SHAPES = [(), (1,), (2,), (5,), (3, 4), (2, 3, 2), (7, 1), (31,), (6, 6), (33,), (5, 13)]


class Instruction(NamedTuple):
    operation: str
    seed: int
    bodies: tuple = ()


class Program(NamedTuple):
    shapes: list
    instructions: list


class Scope:
    """The operands of one instruction, and the source of its random choices."""

    def __init__(self, values, controls, instruction):
        self.values, self.controls, self.bodies = values, controls, instruction.bodies
        self.rng = np.random.default_rng([instruction.seed, len(values)])
        self.dtype = values[0].dtype
        self.is_float = self.dtype.kind == "f"

    def draw_integer(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def choose_value(self):
        """Recent values are more likely, so that dependency chains are long."""
        return self.values[-1 - (int(self.rng.geometric(0.4)) - 1) % len(self.values)]

    def choose_axis(self):
        x = jnp.atleast_1d(self.choose_value())
        return x, self.draw_integer(0, x.ndim - 1)

    def choose_operand(self, shape):
        """A value of the chain, or data that all chains share, with a given shape."""
        if self.rng.random() < 0.25:
            data = self.rng.uniform(-1, 1, shape) * (1 if self.is_float else 9)
            return jnp.asarray(np.asarray(data, self.dtype))
        return resize_array(self.choose_value(), shape)

    def draw_indices(self, shape, limit):
        """Shared or chain-dependent indices in [-1, `limit`], so some are out of bounds."""
        offsets = np.asarray(self.rng.integers(0, limit + 2, shape), np.int32)
        if self.rng.random() < 0.6:
            offsets = offsets + self.controls[self.draw_integer(0, CONTROL_COUNT - 1)]
        return lax.rem(offsets, np.int32(limit + 2)) - 1

    def run_body(self, position, arguments, types, shift=0):
        """The last values of a nested body, resized to `types`. It may return its arguments."""
        values = run_instructions(
            self.bodies[position], [*self.values, *arguments], self.controls + shift
        )
        rng = np.random.default_rng(len(values))
        results = [values[-1 - i % len(values)] for i in rng.permutation(len(types) + 1)]
        results[0] = values[-1]
        return [resize_array(x, like.shape) for x, like in zip(results, types, strict=False)]

    def limit_magnitude(self, x):
        return jnp.sin(x) if self.is_float else x


def resize_array(x, shape):
    size = math.prod(shape)
    if x.size == 1:
        return jnp.broadcast_to(x.reshape(()), shape)
    return jnp.tile(x.ravel(), -(-size // x.size))[:size].reshape(shape)


def apply_elementwise(scope):
    x = scope.choose_value()
    shape = scope.choose_option(x.shape, x.shape, (), x.shape[1:])
    y = scope.choose_operand(shape)
    return [scope.limit_magnitude(scope.choose_option(jnp.add, jnp.subtract, jnp.multiply)(x, y))]


def apply_select(scope):
    x = scope.choose_value()
    predicate = scope.draw_indices(scope.choose_option((), x.shape), 2) > 0
    return [jnp.where(predicate, x, scope.choose_operand(x.shape))]


def apply_reshape(scope):
    x = scope.choose_value()
    divisor = scope.choose_option(*(n for n in range(1, x.size + 1) if x.size % n == 0))
    return [x.reshape(scope.choose_option((-1,), (divisor, -1), (-1, 1, divisor)))]


def apply_transpose(scope):
    x = scope.choose_value()
    return [x.transpose(scope.rng.permutation(x.ndim).tolist())]


def apply_reverse(scope):
    return [jnp.flip(*scope.choose_axis())]


def apply_broadcast(scope):
    x, axis = scope.choose_axis()
    return [jnp.repeat(x, scope.draw_integer(2, 3), axis)]


def apply_slice(scope):
    x, axis = scope.choose_axis()
    start = scope.draw_integer(0, x.shape[axis] // 3)
    stop = x.shape[axis] - scope.draw_integer(0, x.shape[axis] // 3)
    return [lax.slice_in_dim(x, start, stop, scope.choose_option(1, 1, 2, 3), axis)]


def apply_roll(scope):
    x, axis = scope.choose_axis()
    return [jnp.roll(x, scope.draw_integer(-3, 3), axis)]


def apply_pad(scope):
    x = scope.choose_value()
    config = [
        (*(scope.draw_integer(-min(n // 3, 2), 2) for _ in range(2)), scope.choose_option(0, 0, 1))
        for n in x.shape
    ]
    return [lax.pad(x, scope.choose_operand(()), config)]


def apply_concatenate(scope):
    x, axis = scope.choose_axis()
    lengths = scope.rng.integers(1, 4, scope.choose_option(1, 2, 5)).tolist()
    pieces = [scope.choose_operand((*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in lengths]
    pieces.insert(scope.draw_integer(0, len(pieces)), x)
    return [jnp.concatenate(pieces, axis)]


def apply_reduction(scope):
    x, axis = scope.choose_axis()
    options = (jnp.mean, jax.nn.logsumexp) if scope.is_float else (jnp.sum, jnp.max, jnp.argmin)
    total = scope.choose_option(*options)(x, scope.choose_option(None, axis), keepdims=True)
    total = total.astype(x.dtype)
    return [total.squeeze(), scope.limit_magnitude(x - total)][: scope.draw_integer(1, 2)]


def apply_cumulative(scope):
    x, axis = scope.choose_axis()
    accumulate = lax.cumsum if scope.is_float else scope.choose_option(lax.cumsum, lax.cummax)
    result = accumulate(x, axis, scope.choose_option(False, True))
    return [result / x.shape[axis] if scope.is_float else result]


def apply_product(scope):
    x, axis = scope.choose_axis()
    length = x.shape[axis]
    width = max(1, min(scope.choose_option(1, 3, 8, 70), MAX_SIZE * length // x.size))
    if x.ndim > 1 and scope.rng.random() < 0.3:
        batch = (axis + 1) % x.ndim
        y = scope.choose_operand((x.shape[batch], length, min(width, 3)))
        result = lax.dot_general(x, y, (((axis,), (1,)), ((batch,), (0,))))
    else:
        position = scope.draw_integer(0, 1)
        width = max(1, min(width, MAX_SIZE // length))
        y = scope.choose_operand((width, length) if position else (length, width))
        result = jnp.tensordot(y, x, (position, axis))
    return [result / length if scope.is_float else result]


def apply_gather(scope):
    x, axis = scope.choose_axis()
    count = scope.choose_option(1, 3, x.shape[axis], x.shape[axis] + 9)
    if scope.rng.random() < 0.3:
        indices = scope.draw_indices((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.shape[axis])
        return [jnp.take_along_axis(x, indices, axis, mode="clip")]
    indices = scope.draw_indices((count,), x.shape[axis])
    return [jnp.take(x, indices, axis, mode=scope.choose_option("clip", "fill"), fill_value=1)]


def apply_scatter(scope):
    x, axis = scope.choose_axis()
    count = scope.choose_option(1, 3, 12)
    updates = scope.choose_operand((*x.shape[:axis], count, *x.shape[axis + 1 :]))
    method = scope.choose_option("add", "subtract", "set", *([] if scope.is_float else ["max"]))
    indices = scope.draw_indices((count,), x.shape[axis])
    if method == "set":  # XLA does not define which of two updates of one element remains.
        indices = indices[0] + 1 + np.asarray(scope.rng.permutation(count), np.int32)
    mode = "drop" if method == "set" else scope.choose_option("clip", "drop")
    return [getattr(x.at[(slice(None),) * axis + (indices,)], method)(updates, mode=mode)]


def apply_dynamic_slice(scope):
    x = scope.choose_value()
    sizes = [scope.draw_integer(1, n) for n in x.shape]
    starts = [scope.draw_indices((), n) for n in x.shape]
    if scope.rng.random() < 0.5:
        return [lax.dynamic_slice(x, starts, sizes)]
    return [lax.dynamic_update_slice(x, scope.choose_operand(tuple(sizes)), starts)]


def apply_scan(scope):
    carries = [scope.choose_value() for _ in range(scope.draw_integer(1, 3))]
    length = scope.choose_option(1, 2, 3, 5)
    rows = scope.choose_operand((length, *scope.choose_option((), (3,), carries[0].shape)))
    row_type = scope.choose_value()

    def advance(carries, inputs):
        iteration, row = inputs
        *carries, row = scope.run_body(0, [row, *carries], [*carries, row_type], iteration)
        return carries, row

    inputs = jnp.arange(length, dtype=jnp.int32), rows
    carries, stacked = lax.scan(advance, carries, inputs, reverse=scope.choose_option(False, True))
    return [stacked, *carries]


def apply_while(scope):
    carries = [scope.choose_value() for _ in range(scope.draw_integer(1, 3))]
    trip_count = scope.draw_indices((), 3)

    def should_continue(state):
        if scope.is_float:
            return state[0] < trip_count
        return (state[0] <= trip_count) & (state[1][0].sum() % 5 != 0)

    def advance(state):
        return state[0] + 1, scope.run_body(0, state[1], state[1], state[0])

    return lax.while_loop(should_continue, advance, (jnp.int32(0), carries))[1]


def apply_cond(scope):
    types = [scope.choose_value() for _ in range(scope.draw_integer(1, 2))]
    branches = [lambda i=i: scope.run_body(i, [], types) for i in range(2)] + [lambda: types]
    index = scope.draw_indices((), 2) if scope.is_float else scope.choose_value().sum() % 3
    return lax.switch(index, branches[: scope.draw_integer(2, 3)])


OPERATIONS = {
    name.removeprefix("apply_"): function
    for name, function in dict(globals()).items()
    if name.startswith("apply_")
}
BODY_COUNTS = {"scan": 1, "while": 1, "cond": 2}


def run_instructions(instructions, values, controls):
    for instruction in instructions:
        results = OPERATIONS[instruction.operation](Scope(values, controls, instruction))
        values = [*values, *(x.ravel()[:MAX_SIZE] if x.size > MAX_SIZE else x for x in results)]
    return values


def run_program(program, arguments, controls):
    """Every third value, from the last. The others may then be fused or removed."""
    values = run_instructions(program.instructions, list(arguments), controls)
    return values[len(arguments) :][::-3]


def differentiate_program(program, arguments, controls):
    """The results and a derivative: in reverse mode, or in forward mode through a `while`."""

    def run(arguments):
        return run_program(program, arguments, controls)

    if contains_while(program.instructions):
        return jax.jvp(run, (arguments,), ([jnp.cos(x) for x in arguments],))
    results, pull_back = jax.vjp(run, arguments)
    return results, pull_back([jnp.cos(x) for x in results])


def contains_while(instructions):
    return any(x.operation == "while" or any(map(contains_while, x.bodies)) for x in instructions)


def make_inputs(program, dtype, chain_count):
    """The arguments and the controls of `run_program`, for each chain."""
    rng = np.random.default_rng(0)
    scale = 1 if np.dtype(dtype).kind == "f" else 1000
    shapes = [(chain_count, *shape) for shape in program.shapes]
    arguments = [(scale * rng.uniform(-1, 1, shape)).astype(dtype) for shape in shapes]
    return arguments, rng.integers(0, 2**20, (chain_count, CONTROL_COUNT), np.int32)


@st.composite
def generate_instructions(draw, min_size, max_size, depth):
    names = ["elementwise"] * 4 + ["reduction"] + [x for x in OPERATIONS if x not in BODY_COUNTS]
    names += list(BODY_COUNTS) * depth
    instructions = []
    for _ in range(draw(st.integers(min_size, max_size))):
        name = draw(st.sampled_from(names))
        bodies = [
            draw(generate_instructions(0, 4, depth - 1)) for _ in range(BODY_COUNTS.get(name, 0))
        ]
        instructions.append(Instruction(name, draw(st.integers(0, 2**16)), tuple(bodies)))
    return instructions


def generate_programs(group_size, min_size=6, max_size=12):
    """Some inputs are just within, and some just beyond, the registers of `group_size` threads."""
    limit = MAX_UNROLL * group_size
    large = [(limit,), (limit + 1,), (limit // 8, 8), (3, limit // 2 + 1), (group_size + 1, 2)]
    shapes = st.lists(
        st.sampled_from(SMALL_SHAPES) | st.sampled_from(large), min_size=2, max_size=3
    )
    return st.builds(Program, shapes, generate_instructions(min_size, max_size, 2))
