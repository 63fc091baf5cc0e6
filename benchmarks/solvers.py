"""Time to a stated error of paths, beside the diffrax solver of the same strong order.

python -m benchmarks.solvers [--potential NAME] [--only PATTERN] [--reuse-steps]

Each side takes the fewest steps at which its end points, in root mean square per coordinate, lie
within the tolerance of its own solution with 8 times as many steps on the same Brownian path.
Where both have the very same scheme they take the same steps, so that chance favours neither.
diffrax is timed with its fastest noise and loop, both as one large system and under `vmap`.
"""

import argparse
import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import lineax
import optimistix
from jax import Array, lax

import langevin_jax as lj
from benchmarks.harness import RESULTS, race, write_report
from langevin_jax import integrators
from langevin_jax.core.integrator import Integrator

PATHS, PILOT_PATHS, DIMENSION, DURATION, HALVINGS = 4096, 256, 10, 4.0, 3
KEY = jax.random.key(0)


POTENTIALS = {
    "quartic": lambda x: jnp.sum((x**2 - 1) ** 2) / 4,
    "cosine": lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)),  # its sine is most of a step's time
}


def diffusion(x: Array) -> Array:
    return 1 + x @ x / 50


class Case(NamedTuple):
    scheme: Callable[[Any], Integrator]
    solver: Any
    tolerance: float
    dynamics: str = "overdamped"
    potential: Callable[[Array], Array] = POTENTIALS["quartic"]
    peer_order: float | None = None
    is_same_scheme: bool = False


CASES = {
    "ula, Euler": Case(lj.ula, diffrax.Euler(), 1e-2, is_same_scheme=True),
    "proximal_ula, ImplicitEuler": Case(
        integrators.proximal_ula,
        diffrax.ImplicitEuler(optimistix.Newton(1e-4, 1e-4)),
        3e-2,
        is_same_scheme=True,
    ),
    "position_dependent_ula, Euler": Case(
        functools.partial(integrators.position_dependent_ula, diffusion=diffusion),
        diffrax.Euler(),
        1e-2,
        "multiplicative",
        is_same_scheme=True,
    ),
    "randomised_midpoint, Heun": Case(integrators.randomised_midpoint, diffrax.Heun(), 1e-2),
    "shark, ShARK": Case(integrators.shark, diffrax.ShARK(), 1e-3, is_same_scheme=True),
    "shark, SRA1": Case(integrators.shark, diffrax.SRA1(), 1e-3),
    "baoab, Heun": Case(lj.baoab, diffrax.Heun(), 1e-2, "kinetic"),
    "obabo, Heun": Case(integrators.obabo, diffrax.Heun(), 1e-2, "kinetic"),
    "ubu, ALIGN": Case(integrators.ubu, diffrax.ALIGN(), 1e-4, "kinetic"),
    # Ours are of higher order here, for no more gradients a step.
    "shark, Heun": Case(integrators.shark, diffrax.Heun(), 1e-2, peer_order=1),
    "ubu, Heun": Case(integrators.ubu, diffrax.Heun(), 1e-2, "kinetic", peer_order=1),
}


def solve(case: Case, key: Array, steps: Any, shape: tuple[int, ...], finest: Any = None) -> Array:
    """diffrax's end point. With `finest`, the path is one that other step counts can share."""
    path_key, momentum_key = jax.random.split(key)
    area = getattr(case.solver, "minimal_levy_area", diffrax.BrownianIncrement)
    is_plain = area in (diffrax.BrownianIncrement, diffrax.AbstractBrownianIncrement)
    area = diffrax.BrownianIncrement if is_plain else diffrax.SpaceTimeLevyArea
    noise = jax.ShapeDtypeStruct(shape, jnp.float32)
    if finest is None:
        path = diffrax.UnsafeBrownianPath(noise, path_key, area)
    else:
        path = diffrax.VirtualBrownianTree(0.0, DURATION, finest, noise, path_key, area)
    start: Any = jnp.ones(shape)
    if case.dynamics == "kinetic":
        start = start, jax.random.normal(momentum_key, shape)
        terms = (
            diffrax.UnderdampedLangevinDriftTerm(
                1.0, 1.0, lambda x, _: jax.grad(case.potential)(x)
            ),
            diffrax.UnderdampedLangevinDiffusionTerm(1.0, 1.0, path),
        )
    else:

        def scale(x: Array) -> Array:
            if case.dynamics == "overdamped":
                return jnp.ones_like(x)
            return jnp.repeat(jax.vmap(diffusion)(x.reshape(-1, DIMENSION)), DIMENSION)

        def drift(time: Array, x: Array, _: None) -> Array:
            divergence = x / 25 if case.dynamics == "multiplicative" else 0
            return divergence - scale(x) * jax.grad(case.potential)(x)

        def spread(time: Array, x: Array, _: None) -> Any:
            return lineax.DiagonalLinearOperator(jnp.sqrt(2 * scale(x)))

        terms = diffrax.ODETerm(drift), diffrax.ControlTerm(spread, path)
    solution = diffrax.diffeqsolve(
        diffrax.MultiTerm(*terms),
        case.solver,
        0.0,
        DURATION,
        DURATION / steps,
        start,
        adjoint=diffrax.ForwardMode(),
        max_steps=None,
    )
    return jax.tree.leaves(solution.ys)[0][-1]


def peer_error(case: Case) -> Callable[[int], float]:
    @jax.jit
    def end(steps: Array) -> Array:
        return solve(case, KEY, steps, (PILOT_PATHS * DIMENSION,), 2.0**-13)

    return lambda steps: root_mean_square(end(steps) - end(steps * 2**HALVINGS))


def our_error(case: Case) -> Callable[[int], float]:
    flat, start = lj.flatten(lj.Potential(case.potential), jnp.ones(DIMENSION))

    def gap(steps: Array, chain: Array) -> Array:
        schemes = [case.scheme(DURATION / (steps * 2**level)) for level in range(HALVINGS + 1)]
        specs = {"step": schemes[0].noise(DIMENSION), "start": schemes[0].initial_noise(DIMENSION)}
        draw = functools.partial(lj.draw_noise, KEY, specs, chain=chain)

        def step(index: Array, states: Any) -> Any:
            noise = jax.vmap(draw)(index * 2**HALVINGS + jnp.arange(2**HALVINGS))["step"]
            fine, _ = lax.scan(functools.partial(schemes[-1].step, flat), states[0], noise)
            for scheme in reversed(schemes[:-1]):
                halves = (jax.tree.map(lambda x, i=i: x[i::2], noise) for i in (0, 1))
                noise = jax.vmap(scheme.coarsen)(*halves)
            return fine, schemes[0].step(flat, states[1], jax.tree.map(lambda x: x[0], noise))[0]

        state = schemes[0].init(flat, start, draw()["start"])
        fine, coarse = lax.fori_loop(0, steps, step, (state, state))
        return fine.position - coarse.position

    gaps = jax.jit(jax.vmap(gap, (None, 0)))
    return lambda steps: root_mean_square(gaps(steps, jnp.arange(PILOT_PATHS)))


def root_mean_square(gaps: Array) -> float:
    return float(jnp.sqrt(jnp.mean(gaps**2)))


def fewest_steps(error: Callable[[int], float], order: float, tolerance: float) -> int:
    steps = 64
    for _ in range(2):
        steps = math.ceil(steps * (error(steps) / tolerance) ** (1 / order))
    return steps


def plan(case: Case) -> dict[str, int]:
    order = case.scheme(1.0).strong_order
    ours = theirs = fewest_steps(our_error(case), order, case.tolerance)
    if not case.is_same_scheme:
        theirs = fewest_steps(peer_error(case), case.peer_order or order, case.tolerance)
    return {"ours": ours, "diffrax": theirs}


def measure(case: Case, steps: dict[str, int], repeats: int) -> dict[str, Any]:
    target, scheme = lj.Potential(case.potential), case.scheme(DURATION / steps["ours"])
    start, keys = jnp.ones(DIMENSION), jax.random.split(KEY, PATHS)

    def ours(key: Array) -> Array:
        return lj.simulate(key, target, scheme, start, steps["ours"], num_chains=PATHS).position

    def peer(key: Array, size: int) -> Array:
        return solve(case, key, steps["diffrax"], (size,))

    calls = {
        "eager": functools.partial(ours, KEY),
        "jit": functools.partial(jax.jit(ours), KEY),
        "vmap": functools.partial(jax.jit(jax.vmap(lambda key: peer(key, DIMENSION))), keys),
    }
    if not isinstance(case.solver, diffrax.ImplicitEuler):  # its Jacobian would be dense
        calls["system"] = functools.partial(jax.jit(lambda key: peer(key, PATHS * DIMENSION)), KEY)
    times = race(calls, repeats)
    peer_name = min(calls.keys() - {"eager", "jit"}, key=lambda name: times[name].best)
    squares = jnp.stack([times[name].result.ravel() ** 2 for name in ("eager", peer_name)])
    if abs(jnp.diff(squares.mean(1))[0]) > 5 * jnp.sqrt(squares.var(1).sum() / squares[0].size):
        raise RuntimeError("The two libraries' end points have different laws.")
    return {
        "tolerance": case.tolerance,
        "steps": steps,
        "seconds": {name: time.best for name, time in times.items()},
        "compile_seconds": {name: time.first - time.best for name, time in times.items()},
        "peer": peer_name,
        "speedup": {name: times[peer_name].best / times[name].best for name in ("eager", "jit")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--potential", choices=POTENTIALS, default="quartic")
    parser.add_argument("--reuse-steps", action="store_true", help="those of the last report")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    report = f"solvers_{arguments.potential}"
    earlier = RESULTS / f"{report}.json"
    results = json.loads(earlier.read_text())["results"] if earlier.exists() else {}
    for name, case in CASES.items():
        if re.search(arguments.only, name):
            case = case._replace(potential=POTENTIALS[arguments.potential])
            is_planned = arguments.reuse_steps and name in results
            steps = results[name]["steps"] if is_planned else plan(case)
            row = results[name] = measure(case, steps, arguments.repeats)
            milliseconds = [1e3 * row["seconds"][side] for side in ("eager", row["peer"])]
            print(
                f"{name:30} error {case.tolerance:g}, steps {row['steps']},",
                "{:.1f} ms against {:.1f}:".format(*milliseconds),
                "{eager:.1f}x, and {jit:.1f}x under jit".format(**row["speedup"]),
                flush=True,
            )
            write_report(report, results)


if __name__ == "__main__":
    main()
