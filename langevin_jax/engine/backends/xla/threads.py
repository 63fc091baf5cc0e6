"""Running one compiled program on all cores, which only an eager call can do.

XLA runs a cache-sized block on one core, and runs neither two loops of one program nor two
asynchronous calls side by side. Calls from Python threads do scale.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from langevin_jax.core.cores import map_in_threads
from langevin_jax.engine.planning.platform import Platform


@functools.cache
def jit_for_platform(
    function: Callable[..., Any], platform: Platform, donated: tuple[int, ...] = ()
) -> Any:
    """`jit` with the platform's compiler options, which only an outermost `jit` may set."""
    return jax.jit(function, donate_argnums=donated, compiler_options=platform.compiler_options)


@functools.lru_cache(maxsize=64)
def _get_executables(function: Any, program: Any) -> dict[Any, Any]:
    """Those of one traced program, under the placements of their arguments."""
    return {}


def _compile(function: Any, arguments: tuple[Any, ...]) -> Any:
    """Lowering again would compile nothing, but takes longer than a short run does."""
    traced = function.trace(*arguments)
    executables = _get_executables(function, traced.jaxpr)
    shardings = tuple(getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
    if shardings not in executables:
        executables[shardings] = traced.lower().compile()
    return executables[shardings]


class Parallel:
    """Calls one function on several argument tuples, all of the same shapes, at once."""

    def __init__(
        self, function: Callable[..., Any], platform: Platform, donated: tuple[int, ...]
    ) -> None:
        self.function, self.compiled = jit_for_platform(function, platform, donated), None

    def __call__(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        if len(calls) == 1:
            return [self.function(*calls[0])]
        # JAX's settings belong to a thread. Compiling here keeps the caller's, but x64 also decides
        # how a worker reads its arguments.
        compiled = self.compiled = self.compiled or _compile(self.function, calls[0])
        has_x64 = jax.dtypes.canonicalize_dtype(float) == "float64"

        def run(arguments: tuple[Any, ...]) -> Any:
            with jax.enable_x64(has_x64):
                return jax.block_until_ready(compiled(*arguments))

        return map_in_threads(run, calls)
