"""The error that each scheme reaches with a fixed number of gradients, at its best step size.

python -m benchmarks.integrators [SCHEME ...]

The error is the root mean square, over coordinates, of the relative error in the variance that
64 chains estimate from 2,000 gradients each, the first quarter discarded. Its bias and its spread
are measured with 1,024 chains.
"""

import functools
import sys
from typing import Any

import jax
import numpy as np

import langevin_jax as lj
from benchmarks.harness import write_report
from benchmarks.orders import UNADJUSTED, Scheme
from langevin_jax.targets.examples import Example

GRADIENTS, CHAINS, MEASURED_CHAINS = 2000, 64, 1024
LEAPFROGS = 8
STEP_SIZES = 2.0 ** (np.arange(-22, 7) / 2)
SCHEMES: dict[str, Scheme] = {
    **{name: scheme for name, scheme in UNADJUSTED.items() if name != "position_dependent_ula"},
    "mala": lj.mala,
    "malt": lambda step_size: lj.malt(step_size, LEAPFROGS * step_size),
}


def gradients_per_step(scheme: Any, dimension: int) -> int:
    """A Hessian-vector product counts as one. An implicit step takes at least two Newton steps."""
    costs = {"MALT": LEAPFROGS, "Ozaki": 1 + dimension, "ProximalULA": 4}
    return costs.get(scheme.name, scheme.gradients_per_step)


def error(example: Example, scheme: Any, squares: Any) -> float:
    steps = GRADIENTS // gradients_per_step(scheme, example.position.size)
    try:
        run = lj.simulate(
            jax.random.key(0),
            example.target,
            scheme,
            example.position,
            steps,
            num_chains=MEASURED_CHAINS,
            trackers={"squares": lj.TimeAverage(squares, burn_in=steps // 4)},
        )
    except lj.DivergenceError:
        return np.inf
    average = run.tracked["squares"]
    # The measured mean's own variance is already in the first term.
    spread = (MEASURED_CHAINS / CHAINS - 1) * average.standard_error**2
    return float(np.sqrt(np.mean((average.mean - 1) ** 2 + spread)))


def standard_squares(example: Example, x: Any) -> Any:
    return (x - example.mean) ** 2 / example.variance


def main() -> None:
    examples = {
        "gaussian": lj.examples.gaussian(variance=np.geomspace(0.1, 1, 4) ** 2),
        "quartic wells": lj.examples.quartic_well(4),
        "banana": lj.examples.banana(),
    }
    results: dict[str, Any] = {}
    for name in sys.argv[1:] or SCHEMES:
        scheme, results[name] = SCHEMES[name], {}
        for target, example in examples.items():
            squares = functools.partial(standard_squares, example)
            best = min((error(example, scheme(size), squares), size) for size in STEP_SIZES)
            results[name][target] = dict(zip(("error", "step_size"), best, strict=True))
        cells = ("{error:.1%} ({step_size:.2g})".format(**cell) for cell in results[name].values())
        print(f"{name:22}", *(f"{cell:18}" for cell in cells), flush=True)
    write_report("integrators", results)


if __name__ == "__main__":
    main()
