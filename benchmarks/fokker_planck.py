"""Fokker-Planck on two cosine wells, beside py-pde and SciPy's `expm_multiply`, in float64.

    python -m benchmarks.fokker_planck [--cells 128 512] [--no-memory] [--orders]

Peers are timed at their best: compiled or assembled beforehand, and py-pde at the longest stable
Euler step on each of its back ends. Our time is the whole call. SciPy's error equals ours on the
same cells. py-pde's differs, so we are timed again on the grid that matches it.
"""

import argparse
import itertools
import math
import resource
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import expm_multiply

import langevin_jax as lj
from benchmarks.harness import race, timed, write_report
from langevin_jax import flows
from langevin_jax.theory import diffusion_law

REACH, MEAN, VARIANCE, TIME = 6.0, 1.0, 0.25, 1.0
TARGET = lj.Potential(lambda x: jnp.sum(x**2 / 2 + 2 * jnp.cos(x)))
Call = Callable[[], Any]


def centres(cells: int) -> np.ndarray:
    return (np.arange(cells) + 0.5) * (2 * REACH / cells) - REACH


def start_on(cells: int) -> np.ndarray:
    line = np.exp(-((centres(cells) - MEAN) ** 2) / (2 * VARIANCE))
    return np.outer(line, line) / (2 * math.pi * VARIANCE)


def error_meter() -> Callable[[Any], float]:
    """The L1 error of a density. The coordinates are independent, so a 1-D solve is the truth."""
    from scipy.interpolate import CubicSpline

    grid = flows.Grid(-8, 8, 1600)
    line = flows.fokker_planck(TARGET, grid, flows.Gaussian.of(MEAN, VARIANCE), TIME, order=8)
    truth = CubicSpline(grid.axes[0], line)

    def error(density: Any) -> float:
        line = truth(centres(len(density)))
        return float(np.abs(density - np.outer(line, line)).mean() * (2 * REACH) ** 2)

    return error


def ours(cells: int, order: int = 2) -> Call:
    grid, start = flows.Grid(-REACH, REACH, (cells, cells)), jnp.asarray(start_on(cells))
    return lambda: flows.fokker_planck(TARGET, grid, start, TIME, order=order)


def scipy_peer(cells: int) -> Call:
    x, spacing = centres(cells), 2 * REACH / cells
    climb = np.diff(x**2 / 2 + 2 * np.cos(x)) + 1e-300
    jumps = scipy.sparse.diags_array(
        [climb / np.expm1(climb), -climb / np.expm1(-climb)], offsets=[-1, 1]
    )
    line = (jumps - scipy.sparse.diags_array(jumps.sum(axis=0))) / spacing**2
    generator, start = TIME * scipy.sparse.kronsum(line, line, "csr"), start_on(cells).ravel()
    return lambda: expm_multiply(generator, start).reshape(cells, cells)


def pde_peer(cells: int, backend: str) -> Call:
    import pde

    grid = pde.CartesianGrid([(-REACH, REACH)] * 2, cells)
    slope = pde.VectorField.from_expression(grid, ["x - 2 * sin(x)", "y - 2 * sin(y)"])
    curvature = pde.ScalarField.from_expression(grid, "2 - 2 * cos(x) - 2 * cos(y)")
    forms = {  # the JAX back end has no d_dx
        "numba": (
            "laplace(p) + a * d_dx(p) + b * d_dy(p) + c * p",
            {"a": slope[0], "b": slope[1], "c": curvature},
        ),
        "jax": ("laplace(p) + divergence(p * g)", {"g": slope}),
    }
    equation = pde.PDE({"p": forms[backend][0]}, bc={"derivative": 0}, consts=forms[backend][1])
    start = pde.ScalarField(grid, start_on(cells))
    step = TIME / math.ceil(TIME / (0.245 * (2 * REACH / cells) ** 2))
    stepper = pde.EulerSolver(equation, backend=backend).make_stepper(start, step)

    def call() -> np.ndarray:
        state = start.copy()
        stepper(state, 0.0, TIME)
        return state.data

    return call


def fewest_cells(order: int, cells: int, error: Callable[[Any], float], wanted: float) -> int:
    """From the error on `cells`, extrapolate at the scheme's order, then confirm."""
    cells = max(48, math.ceil(cells * (error(ours(cells, order)()) / wanted) ** (1 / order)))
    while error(ours(cells, order)()) > wanted:
        cells += max(2, cells // 50)
    return cells


def compare(cells: int) -> dict[str, Any]:
    error, repeats = error_meter(), 5 if cells <= 256 else 1
    calls = {"ours": ours(cells), "scipy": scipy_peer(cells)}
    calls |= {f"py-pde {name}": pde_peer(cells, name) for name in ("numba", "jax")}
    slow = {} if repeats > 1 else {"scipy": calls.pop("scipy")}  # it has nothing to warm up
    timings = race(calls, repeats)
    rows = {
        name: {"seconds": t.best, "first": t.first, "error": error(t.result), "cells": cells}
        for name, t in timings.items()
    }
    for name, call in slow.items():
        seconds, result = timed(call)
        rows[name] = {"seconds": seconds, "first": seconds, "error": error(result), "cells": cells}
    wanted = min(row["error"] for name, row in rows.items() if name.startswith("py-pde"))
    for order, probe in ((2, cells), (6, 64)):
        matched = fewest_cells(order, probe, error, wanted)
        t = race({"": ours(matched, order)})[""]
        row = {"seconds": t.best, "error": error(t.result), "cells": matched}
        rows[f"ours at py-pde's error, order {order}"] = row
    for name, row in rows.items():
        print(f"{cells}: {name:34}", "  ".join(f"{key} {value:.4g}" for key, value in row.items()))
    return rows


def peak_memory() -> dict[str, float]:
    """Of this whole process, so it must run before anything else does."""
    grid, start = flows.Grid(-REACH, REACH, (128,) * 3), flows.Gaussian.of([MEAN] * 3, VARIANCE)
    seconds, density = timed(lambda: flows.fokker_planck(TARGET, grid, start, TIME))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    mean = float(grid.integrate(density * grid.axes[0]))
    print(f"128^3: {seconds:.1f} s with compiling, {gigabytes:.2f} GB at the peak, mean {mean:.4f}")
    return {"seconds": seconds, "peak_gigabytes": gigabytes, "mean": mean}


def orders() -> dict[str, float]:
    """The power of the cell width at which the L1 error falls, for a rotating linear drift."""
    swirl, found = np.array([[1.0, 2.0, 0.5], [-2.0, 2.0, 0.0], [-0.5, 0.3, 1.5]]), {}
    for dimension, order in itertools.product((1, 2, 3), (2, 4, 6, 8, 10, 12)):
        matrix, errors = swirl[:dimension, :dimension], []
        start = flows.Gaussian.of([0.5, -0.3, 0.2][:dimension], 0.6)
        target, exact = lj.examples.linear_drift(matrix).target, diffusion_law(matrix, start, 0.3)
        for cells in (80, 100):
            grid = flows.Grid(-7, 7, (cells,) * dimension)
            density = flows.fokker_planck(target, grid, start, 0.3, order=order)
            errors.append(float(grid.integrate(abs(density - exact.density(grid.points)))))
        found[name := f"{dimension}-D, order {order}"] = math.log(errors[0] / errors[1], 100 / 80)
        print(f"{name}: fitted {found[name]:.2f}, error {errors[1]:.1e}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="*", default=[128, 512])
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--orders", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    results: dict[str, Any] = {"128^3": peak_memory()} if options.memory else {}
    results |= {f"{cells}^2": compare(cells) for cells in options.cells}
    results |= {"orders": orders()} if options.orders else {}
    print(write_report("fokker_planck", results))


if __name__ == "__main__":
    main()
