"""The long run of a density, from Metropolis-adjusted chains that have no bias to correct."""

from typing import Any

import jax
import numpy as np

from langevin_jax.core.errors import suppress_convergence_warnings
from langevin_jax.engine.start import Chains, parse_start
from langevin_jax.inference.multilevel.burn_in import burn_in
from langevin_jax.inference.multilevel.levels import Level, LongLevel
from langevin_jax.inference.multilevel.workbench import GaveUp, Workbench, take
from langevin_jax.inference.sampling.sample import sample

TUNING_CHAINS = 32
TUNING_ESS = 400
TUNING_STEPS = (500, 100_000)


def adjusted_level(bench: Workbench, start: Any, explore: bool) -> Level:
    start, count = parse_start(start, None)
    chains = min(max(count or 0, TUNING_CHAINS), bench.num_chains)
    if count or not explore:  # `sample` spreads a single start, perhaps into other wells
        start = Chains(take(bench.starts, slice(chains)))
    max_steps = int(min(bench.budget / (4 * chains), TUNING_STEPS[1]))
    if max_steps < TUNING_STEPS[0]:
        raise GaveUp(f"Tuning alone needs a budget of {4 * chains * TUNING_STEPS[0]:,} gradients.")
    with suppress_convergence_warnings():
        posterior = sample(
            bench.next_key(),
            bench.launcher.target,
            start,
            num_chains=chains,
            target_ess=TUNING_ESS,
            max_steps=max_steps,
            mesh=bench.launcher.mesh,
            precision=bench.launcher.precision,
            backend=bench.launcher.backend,
        )
    gradient_count = chains * int(posterior.num_steps)
    bench.spent += gradient_count
    bench.gradients_by_backend[posterior.backend] += gradient_count
    index = np.arange(bench.num_chains)
    positions = take(posterior.draws, (index % chains, -1 - index // chains % 16))
    # Slow mixing is for the burn-in to judge, but a region that is never reached shows only here.
    verdict = jax.device_get(posterior.verdict)
    if verdict.diverges or verdict.breaks_stein.any():
        raise GaveUp(posterior.message, bench.values(positions).mean(0))
    kernel = posterior.integrator
    return LongLevel(bench, kernel, *burn_in(bench, kernel, positions, explore))
