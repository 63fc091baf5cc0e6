"""`estimate` and `bias` against exact answers: python -m benchmarks.error_control [PART ...]

The parts are coverage, cost and bias.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize

import langevin_jax as lj
from benchmarks import exact
from benchmarks.harness import write_report
from langevin_jax import theory

KEYS = [jax.random.key(seed) for seed in range(40)]
MATRIX = np.array([[1.0, 2.0], [-2.0, 2.0]])
COSINE = lj.examples.cosine_well()
WELLS = {"cosine well": COSINE, "10 cosine wells": lj.examples.cosine_well(10)}


def moments(x: Array) -> Array:
    return jnp.stack([jnp.mean(x), jnp.mean(x**2)])


def square(x: Array) -> Array:
    return jnp.mean(x**2)


def exact_moments(name: str, time: float | None) -> np.ndarray:
    with jax.enable_x64(True):
        if name in WELLS:
            return exact.expectation(COSINE.target, exact.WIDE, moments, time)
        law = theory.diffusion_law(MATRIX, theory.Gaussian.of([1.0, 1.0], 0.0), time or 100.0)
        return np.array([law.mean.mean(), jnp.mean(law.mean**2 + jnp.diag(law.covariance))])


def run_estimates(
    name: str, example: Any, time: float | None, method: str, tolerance: float, keys: list[Array]
) -> dict[str, Any]:
    options = {"tolerance": tolerance, "time": time, "method": method}
    start = jnp.ones_like(example.position)
    found = [lj.estimate(key, example.target, moments, start, **options) for key in keys]
    errors = np.abs([x.value for x in found] - exact_moments(name, time)) / tolerance
    return {
        "method": found[0].method,
        "converged": sum(bool(x.converged) for x in found),
        "within twice": int(np.sum(errors.max(1) <= 2)),
        "rms / tolerance": np.sqrt(np.mean(errors**2, 0)).max().round(2),
        "gradients": np.mean([x.num_gradients for x in found]),
    }


def settings(name: str) -> list[tuple[float | None, str]]:
    return [(1.0, "auto"), (None, "auto"), *([(None, "multilevel")] if name in WELLS else [])]


def coverage() -> Any:
    for name, example in ({"linear drift": lj.examples.linear_drift(MATRIX)} | WELLS).items():
        for time, method in settings(name):
            yield f"{name}, t = {time}", run_estimates(name, example, time, method, 0.005, KEYS)


@functools.cache
def exact_bias(example: Any, grid: Any, function: Any, time: float | None, h: float) -> np.ndarray:
    with jax.enable_x64(True):
        both = [exact.expectation(example.target, grid, function, time, step) for step in (h, None)]
    return both[0] - both[1]


def plain_ula(example: Any, time: float | None, tolerance: float) -> float:
    """Gradients at the best small step, found from the exact bias, and with burn-in free."""
    start = jnp.ones_like(example.position)
    tracker = lj.TimeAverage(moments, 2000) if time is None else lj.Draws(moments)
    steps, options = (42_000 if time is None else 100), {"trackers": {"found": tracker}}
    found = lj.simulate(
        KEYS[0], example.target, lj.ula(0.01), start, steps, num_chains=4096, **options
    )
    found = found.tracked["found"]
    # Variance x simulated time, which hardly depends on a step this small.
    variance = found.standard_error[0] ** 2 * 4096 * 400 if time is None else found[:, 0].var(0)
    slope = exact_bias(COSINE, exact.WIDE, moments, time, 0.01) / 0.01
    h = np.geomspace(1e-5, 0.02, 2000)[:, None]
    room = tolerance**2 - (slope * h) ** 2
    return float(np.max(np.asarray(variance) / (h * room), 1)[(room > 0).all(1)].min())


def cost() -> Any:
    for name, example in WELLS.items():
        plain = {time: plain_ula(example, time, 1e-3) for time in (1.0, None)}
        for time, method in settings(name):
            found = run_estimates(name, example, time, method, 1e-3, KEYS[:2])
            share = found["gradients"] / plain[time]
            yield f"{name}, t = {time}", found | {"plain ULA": plain[time], "share": share}


def largest_step(example: Any, grid: Any, time: float | None, h: float, tolerance: float) -> float:
    """From the exact bias at six step sizes, since a finite time allows only its own fractions."""
    steps = h * np.array([0.5, 0.625, 1, 1.25, 2, 2.5])
    slopes = [exact_bias(example, grid, square, time, float(step)) / step for step in steps]
    slope = np.polynomial.Polynomial.fit(steps, slopes, 3)
    return optimize.brentq(lambda step: abs(step * slope(step)) - tolerance, 0, steps[-1])


def bias() -> Any:
    wells = {
        "cosine": (COSINE, exact.WIDE, 0.1),
        "quartic": (lj.examples.quartic_well(), exact.NARROW, 0.02),
    }
    for name, (example, grid, h) in wells.items():
        for time in (1.0, None):
            wanted = float(exact_bias(example, grid, square, time, h))
            arguments = example.target, lj.ula(h), square, jnp.ones(1)
            found = [lj.bias(key, *arguments, time=time) for key in KEYS]
            scores = np.array([(x.value - wanted) / x.error for x in found])
            intervals, ratios = [x.interval() for x in found], []
            for tolerance in abs(wanted) * np.array([0.05, 0.5, 1.5]):
                best = largest_step(example, grid, time, h, tolerance)
                ratios += [x.step_size_for(tolerance) / best for x in found]
            yield f"{name} well, h = {h}, t = {time}", {
                "exact": wanted,
                "covered at 95%": sum(bool(low <= wanted <= high) for low, high in intervals),
                "rms score": np.sqrt(np.mean(scores**2)),
                "least step ratio": min(ratios),
                "most step ratio": max(ratios),
                "gradients": np.mean([x.num_gradients for x in found]),
            }  # fmt: skip


def main() -> None:
    parts = {part.__name__: part for part in (coverage, cost, bias)}
    for name in sys.argv[1:] or parts:
        rows = []
        for case, found in parts[name]():
            rows.append({"case": case} | found)
            shown = (f"{k}: {x if isinstance(x, str) else f'{x:.3g}'};" for k, x in found.items())
            print(f"{case:36}", *shown, flush=True)
        write_report(f"error_control_{name}", rows)


if __name__ == "__main__":
    main()
