"""The claims of Mou et al., and how loose each bound is: python -m benchmarks.paper"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

import langevin_jax as lj
from benchmarks import exact
from benchmarks.harness import RESULTS, write_report
from langevin_jax import flows, theory

NAMES = ("exact KL", "Girsanov", "Proposition 1", "best (certify)")
STEPS = np.array([0.04, 0.02, 0.01, 0.005])
KEY = jax.random.key(0)


def draw(axes: Axes, x: Any, curves: dict[str, Any], title: str, label: str) -> dict[str, Any]:
    """Plot on logarithmic axes, with each curve's slope fitted over the later half of x."""
    found, late = {"x": list(map(float, x))}, slice(len(x) // 2 - 1, None)
    for name, y in curves.items():
        slope = np.polyfit(np.log(x[late]), np.log(y[late]), 1)[0]
        axes.loglog(x, y, ".-", label=f"{name}: slope {slope:.2f}")
        found[name] = {"slope": slope, "values": list(map(float, y))}  # type: ignore[assignment]
        print(f"{title:42} {name:16} slope {slope:6.3f}  last {y[-1]:.3e}")
    axes.set(title=title, xlabel=label)
    axes.set_xticks(x, [f"{value:.3g}" if value < 1000 else f"{value:.0f}" for value in x])
    axes.xaxis.set_minor_formatter(plt.NullFormatter())
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2, fontsize=9, frameon=False)
    return found


def named(rows: Any) -> dict[str, Any]:
    return dict(zip(NAMES, np.transpose(rows), strict=True))


def cosine_well(axes: Axes) -> Any:
    rows = [exact.bounds(2.0, 0.0, 1.0, h) for h in STEPS.tolist()]
    return draw(axes, STEPS, named(rows), "Cosine well, t = 1", "step size h")


def non_reversible(axes: Axes) -> Any:
    matrix, start = np.array([[1.0, 2.0], [-2.0, 2.0]]), theory.Gaussian.of([1.0, 0.0])
    known, rows = lj.examples.linear_drift(matrix).constants, []
    for h in STEPS:
        laws = theory.ula_law(matrix, start, h, np.arange(round(1 / h) + 1))
        before = theory.linear_statistics(matrix, jax.tree.map(lambda x: x[:-1], laws))
        kl = flows.kl(jax.tree.map(lambda x: x[-1], laws), theory.diffusion_law(matrix, start, 1.0))
        steps = theory.girsanov_step, theory.mou_step, theory.best_step
        rows.append([kl, *(step(known, h, before).sum() for step in steps)])
    return draw(axes, STEPS, named(rows), "Non-reversible linear drift, t = 1", "step size h")


def growth_in_time(axes: Axes) -> Any:
    well, h, law = lj.examples.cosine_well(), 0.01, flows.Gaussian.of(0.0, 1.0)
    start, sizes = (
        lj.Chains(jax.random.normal(KEY, (4096, 1))),
        {"num_steps": 3200, "record_every": 25},
    )
    found = lj.certify(KEY, well, start, step_size=h, start_fisher=1.0, **sizes)
    chain = flows.ula_law(well.target, exact.WIDE, law, h, **sizes)
    diffusion = flows.fokker_planck(well.target, exact.WIDE, law, found.times, order=exact.ORDER)
    rows = np.transpose(
        [flows.kl(chain, diffusion, exact.WIDE), found.kl_girsanov, found.kl_mou, found.kl]
    )
    shown = 2 ** np.arange(8) - 1
    return draw(
        axes, np.asarray(found.times)[shown], named(rows[shown]), "Cosine well, h = 0.01", "t"
    )


def growth_in_dimension(axes: Axes) -> Any:
    sizes = np.array([1, 3, 10, 30, 100, 300, 1000])
    rows = [exact.bounds(2.0, 0.0, 1.0, 0.01, size) for size in sizes.tolist()]
    return draw(axes, sizes, named(rows), "Product of cosine wells, h = 0.01, t = 1", "d")


def figure_1(axes: Axes) -> Any:
    """The drift is too weak to move anything, and its backward average is -weak E[Y | X]."""
    times, weak, curves = np.geomspace(0.064, 0.002, 6), 1e-9, {}
    target = lj.Drift(lambda x: -weak * x)
    for name, spread in (("from a point", 0.0), ("from N(0, 1)", 1.0)):
        particles, curves[name] = spread * jax.random.normal(KEY, (400_000,)), []
        for elapsed in times:
            points = lj.inference.interpolate(
                KEY, target, lj.Chains(particles[:256]), elapsed
            ).position
            origin = (
                lj.inference.backward_drift(target, particles[256:], elapsed, points).value / -weak
            )
            curves[name].append(jnp.sqrt(jnp.mean((origin - points) ** 2)))
    return draw(axes, times, curves, "Figure 1: size of E[Y | X] - X", "time into the step")


def corollary_2(axes: Axes) -> Any:
    """Mean-square errors of one chain's average, with the corollary's step and burn-in."""
    well, sizes, chains = lj.examples.cosine_well(), 4 ** np.arange(5, 10), 8192
    functions = {
        "bounded": lambda x: jnp.tanh(4 * (x[0] - 1)),
        "Lipschitz": lambda x: jnp.hypot(x[0], 1),
    }
    start, curves = lj.Chains(jax.random.normal(KEY, (chains, 1), jnp.float32)), {}
    (rho,) = well.constants.require("log_sobolev")
    for name, function in functions.items():
        wanted, curves[name] = exact.expectation(well.target, exact.WIDE, function, None), []
        for size in sizes.tolist():
            plan = theory.scaling.corollary2(1, size, rho, lipschitz=name == "Lipschitz")
            skipped = math.ceil(plan.burn_in.up_to_constant)
            kernel = lj.ula(float(plan.step_size.up_to_constant))
            trackers = {"average": lj.TimeAverage(function, skipped)}
            found = lj.simulate(KEY, well.target, kernel, start, skipped + size, trackers=trackers)
            average = found.tracked["average"]
            curves[name].append(
                (average.mean[0] - wanted) ** 2 + chains * average.standard_error[0] ** 2
            )
    return draw(axes, sizes, curves, "Corollary 2: mean-square error", "N")


def main() -> None:
    panels = cosine_well, non_reversible, growth_in_time, growth_in_dimension, figure_1, corollary_2
    figure, grid = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
    single, axes = plt.subplots(figsize=(5.6, 4), layout="constrained")
    with jax.enable_x64(True):
        cosine_well(axes)
        axes.set_ylabel("KL(ULA, diffusion), and bounds on it")
        results = {
            panel.__name__: panel(axes) for panel, axes in zip(panels, grid.flat, strict=True)
        }
    write_report("paper", results)
    figure.savefig(RESULTS / "paper.png", dpi=80)
    single.savefig(RESULTS / "kl-error.png", dpi=100)


if __name__ == "__main__":
    main()
