"""The orders of each scheme, measured: of its stationary bias, its weak error and its strong error.

python -m benchmarks.orders

The first two carry no Monte Carlo error. On a periodic potential, quadrature over the noise turns
`step` into a matrix on Fourier modes (times Hermite polynomials, if there is a momentum).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import hermite_e, legendre
from scipy import linalg

import langevin_jax as lj
from benchmarks.harness import write_report
from langevin_jax import integrators
from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.noise import NoiseSpec, Normal, Signs

Scheme = Callable[[Any], Integrator]
MODES, MOMENTA = 20, 14
POINTS = 2 * np.pi * np.arange(2 * MODES + 1) / (2 * MODES + 1)


def potential(x: Array) -> Array:
    return jnp.sum(jnp.cos(x) + 0.3 * jnp.sin(2 * x))


def diffusion(x: Array) -> Array:
    return 1 + 0.5 * jnp.sin(x)


UNADJUSTED: dict[str, Scheme] = {
    "ula": lj.ula,
    "leimkuhler_matthews": integrators.leimkuhler_matthews,
    "randomised_midpoint": integrators.randomised_midpoint,
    "shark": integrators.shark,
    "ozaki": integrators.ozaki,
    "tamed_ula": integrators.tamed_ula,
    "proximal_ula": integrators.proximal_ula,
    "position_dependent_ula": functools.partial(
        integrators.position_dependent_ula, diffusion=diffusion
    ),
    "baoab": lj.baoab,
    "obabo": integrators.obabo,
    "ubu": integrators.ubu,
}


def _rule(spec: NoiseSpec, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(spec, Signs):
        return np.array([-1.0, 1.0]), np.full(2, 0.5)
    points, weights = (hermite_e.hermegauss if isinstance(spec, Normal) else legendre.leggauss)(
        nodes
    )
    return points if isinstance(spec, Normal) else (points + 1) / 2, weights / weights.sum()


@jax.jit
def _ends(scheme: Integrator, starts: State, noises: Any) -> State:
    flat, _ = lj.flatten(lj.Potential(potential), jnp.zeros(1))

    def end(start: State, noise: Any) -> State:
        return scheme.step(flat, scheme.refresh(flat, start), noise)[0]

    return jax.vmap(jax.vmap(end, (None, 0)), (0, None))(starts, noises)


def transition(scheme: Integrator) -> tuple[np.ndarray, np.ndarray]:
    """One step as a matrix on weights at (point, momentum) nodes, and the momenta's own weights."""
    specs, treedef = jax.tree.flatten(scheme.noise(1))
    rules = [_rule(spec, (24, 12, 8, 4)[len(specs) - 1]) for spec in specs]
    grids = np.meshgrid(*(points for points, _ in rules), indexing="ij")
    weights = functools.reduce(np.multiply.outer, (weights for _, weights in rules)).ravel()
    noises = treedef.unflatten(x.reshape(-1, *s.shape) for x, s in zip(grids, specs, strict=True))
    has_momentum = scheme.initial_noise(1) is not None
    momenta, resting = _rule(Normal(), MOMENTA if has_momentum else 1)
    x, p = (grid.reshape(-1, 1) for grid in np.meshgrid(POINTS, momenta, indexing="ij"))
    ends = _ends(scheme, State(x, momentum=p if has_momentum else None), noises)

    def basis(x: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        waves = np.cumprod(np.repeat(np.exp(1j * x), MODES, -1), -1)
        norms = np.sqrt([float(math.factorial(k)) for k in range(len(momenta))])
        polynomials = hermite_e.hermevander(p[..., 0], len(momenta) - 1) / norms
        return np.concatenate([np.ones_like(x), waves.real, waves.imag], -1), polynomials

    end = np.asarray(ends.position)
    waves, polynomials = basis(end, np.asarray(ends.momentum) if has_momentum else 0 * end)
    after = (waves.mT * weights) @ polynomials
    before = np.einsum("sa,sb->sab", *basis(x, p))
    return linalg.solve(before.reshape(len(x), -1).T, after.reshape(len(x), -1).T), resting


def _moments(weights: np.ndarray) -> np.ndarray:
    """E exp(ix) and E exp(2ix)."""
    return np.exp(1j * np.outer([1, 2], POINTS)) @ weights.reshape(len(POINTS), -1).sum(1)


def bias_and_weak_orders(scheme: Scheme, step_size: float = 1 / 64) -> tuple[float, float]:
    """From the step sizes 4h, 2h and h. It needs float64."""
    exact = np.exp(-np.asarray(jax.vmap(potential)(POINTS)))
    biases, at_one = [], []
    for h in step_size * np.array([4, 2, 1]):
        matrix, resting = transition(scheme(h))
        size = len(matrix)
        stationary = linalg.solve(np.eye(size) - matrix + 1 / size, np.ones(size) / size)
        biases.append(np.linalg.norm(_moments(stationary) - _moments(exact / exact.sum())))
        weights = np.outer(np.arange(len(POINTS)) == 5, resting).ravel()
        for _ in range(round(1 / h)):
            weights = matrix @ weights
        at_one.append(_moments(weights))
    gaps = np.linalg.norm(np.diff(at_one, axis=0), axis=1)
    return math.log2(biases[1] / biases[2]), math.log2(gaps[0] / gaps[1])


def strong_order(scheme: Scheme, coarsest: int = 32, num_chains: int = 2048) -> float:
    """From the gap at time 1 between coupled chains, at two step sizes that differ eightfold."""
    flat, start = lj.flatten(lj.Potential(potential), jnp.ones(1))

    def gap(steps: Array, chain: Array) -> Array:
        pair = integrators.coupled(scheme(1 / steps))
        specs = {"step": pair.noise(1), "start": pair.initial_noise(1)}
        draw = functools.partial(lj.draw_noise, jax.random.key(0), specs, chain=chain)
        state = pair.init(flat, start, draw()["start"])
        state = lax.fori_loop(0, steps, lambda i, s: pair.step(flat, s, draw(i)["step"])[0], state)
        return state.fine.position - state.coarse.position

    gaps = jax.jit(jax.vmap(gap, (None, 0)))
    coarse, fine = (np.square(gaps(n * coarsest, np.arange(num_chains))).mean() for n in (1, 8))
    return math.log2(coarse / fine) / 6


def main() -> None:
    results = {}
    with jax.enable_x64(True):
        for name, scheme in UNADJUSTED.items():
            results[name] = orders = (*bias_and_weak_orders(scheme), strong_order(scheme))
            print("{:24} bias {:.2f}, weak {:.2f}, strong {:.2f}".format(name, *orders), flush=True)
    write_report("orders", results)


if __name__ == "__main__":
    main()
