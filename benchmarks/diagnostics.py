"""`diagnose` beside ArviZ and BlackJAX, on float32 draws in which a fifth of the moves repeat."""

import functools
import sys
from typing import Any

import arviz
import blackjax.diagnostics
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import race, write_report
from langevin_jax.diagnostics import diagnose

SHAPES = [(64, 64, 10), (64, 128, 100), (64, 128, 2000), (4, 1000, 10)]
TARGET_SECONDS = 3e-3  # for the first shape, eagerly


def metropolis_like(shape: tuple[int, int, int]) -> jax.Array:
    random = np.random.default_rng(0)
    moved = np.where(random.random(shape[:2]) < 0.8, np.arange(shape[1]), 0)
    latest = np.maximum.accumulate(moved, 1)[..., None]
    return jnp.asarray(np.take_along_axis(random.standard_normal(shape, np.float32), latest, 1))


def with_arviz(draws: jax.Array) -> list[Any]:
    data = arviz.convert_to_dataset({"x": np.asarray(draws)})
    sizes = [arviz.ess(data, method=method) for method in ("bulk", "tail")]
    return [*sizes, arviz.mcse(data), arviz.rhat(data)]


@jax.jit
def with_blackjax(draws: jax.Array) -> tuple[Any, Any]:
    """Only the plain ESS and R-hat, which need no sort."""
    module = blackjax.diagnostics
    return module.effective_sample_size(draws), module.potential_scale_reduction(draws)


def main() -> None:
    eager = functools.partial(diagnose, num_groups=4)
    ways = {"eager": eager, "jit": jax.jit(eager), "arviz": with_arviz, "blackjax": with_blackjax}
    results = {}
    for shape in SHAPES:
        draws = metropolis_like(shape)
        timings = race({name: functools.partial(way, draws) for name, way in ways.items()}, 2)
        results[str(shape)] = {
            name: {"first": timing.first, "best": timing.best} for name, timing in timings.items()
        }
        cells = [f"{name} {1e3 * t.best:.1f} ({1e3 * t.first:.0f})" for name, t in timings.items()]
        print(shape, "ms, best (first):", ", ".join(cells))
    write_report("diagnostics", results)
    if results[str(SHAPES[0])]["eager"]["best"] > TARGET_SECONDS:
        sys.exit("diagnose missed its target")


if __name__ == "__main__":
    main()
