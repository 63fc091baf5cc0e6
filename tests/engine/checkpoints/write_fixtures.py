"""Write checkpoints of every built-in integrator and tracker, a user's classes, and `sample`.

    python tests/engine/checkpoints/write_fixtures.py tests/engine/checkpoints/2 components sample

It uses only the public API, so the package on PYTHONPATH decides the format. Format 1 was written
by version 0.1.0. The fixtures of a released format must never be written again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import langevin_jax as lj
from langevin_jax import integrators
from langevin_jax.core.integrator import Integrator, State
from langevin_jax.core.pytree import pytree_dataclass
from langevin_jax.core.tracker import Tracker

# "lost" is also the format 1 name of a field that format 2 renames.
START = {"lost": np.float32(0.5), "total": np.float32([0.1, -0.2])}
CLOSED_OVER_SCALES = np.float32([1, 2])


def compute_potential(position, center):
    return jnp.sum(CLOSED_OVER_SCALES * (position["total"] - center) ** 2) + position["lost"] ** 2


def compute_diffusion(position):
    return 1 + jnp.sin(position["lost"]) ** 2 / 10


def clip_position(position):
    return jax.tree.map(lambda x: jnp.clip(x, -1, 1), position)


def compute_boundary_level(position):
    return position["lost"] - 0.7


@pytree_dataclass
class CustomState(State):
    previous_noise: jax.Array | None = None


@pytree_dataclass
class CustomIntegrator(Integrator):
    def init(self, target, position, noise=None):
        return CustomState(position, previous_noise=jnp.zeros_like(position))

    def step(self, target, state, noise):
        move = jnp.sqrt(self.step_size / 2) * (noise + state.previous_noise)
        position = state.position - self.step_size * target.gradient(state.position) + move
        return CustomState(position, previous_noise=noise), None


@pytree_dataclass
class CustomTracker(Tracker):
    def init(self, chain):
        return {"maximum": chain.coordinates}

    def update(self, state, chain, info):
        return {"maximum": jnp.maximum(state["maximum"], chain.coordinates)}

    def keep(self, state, chain):
        return state["maximum"]

    def finish(self, records, per_chain_records, context):
        return per_chain_records


TARGET = lj.Potential(compute_potential, np.float32([0.3, 0.1]))
LOCAL_MALA = integrators.position_dependent_mala(0.1, compute_diffusion)
INTEGRATORS = {
    "ula": lj.ula(0.1, metric=np.float32([1, 0.5, 2])),
    "mala": lj.mala(0.1, metric=np.eye(3, dtype=np.float32)),
    "baoab": lj.baoab(lj.schedules.polynomial_decay(0.1, delay=10)),
    "malt": lj.malt(0.1, duration=0.4),
    "leimkuhler_matthews": integrators.leimkuhler_matthews(0.1),
    "randomised_midpoint": integrators.randomised_midpoint(0.1),
    "shark": integrators.shark(0.1),
    "ozaki": integrators.ozaki(0.1),
    "tamed_ula": integrators.tamed_ula(0.1),
    "proximal_ula": integrators.proximal_ula(0.1),
    "position_dependent_ula": integrators.position_dependent_ula(0.1, compute_diffusion),
    "position_dependent_mala": LOCAL_MALA,
    "obabo": integrators.obabo(0.1),
    "ubu": integrators.ubu(0.1),
    "projected": integrators.projected(lj.baoab(0.1), clip_position),
    "replica_exchange": integrators.replica_exchange(LOCAL_MALA, 4.0, 3, adaptation_steps=4),
    "coupled": integrators.coupled(lj.baoab(0.1)),
    "custom": CustomIntegrator.of(0.1),
}
TRACKERS = {
    "ula": {
        "acceptance": lj.Acceptance(),
        "average": lj.TimeAverage(burn_in=1),
        "best": lj.trackers.Best(),
        "draws": lj.Draws(),
        "exit": lj.trackers.ExitTime(compute_boundary_level),
        "fisher": lj.FisherInformation(),
        "gradients": lj.GradientMoments(),
        "histogram": lj.Histogram(-3, 3, 6),
        "hitting": lj.trackers.HittingTime(lambda x: -compute_boundary_level(x)),
        "moments": lj.Moments(covariance=True, powers=(1, 4)),
    },
    "replica_exchange": {"exchanges": lj.trackers.Exchanges()},
    "custom": {"maximum": CustomTracker()},
}


def run_simulation(name, start=START, num_steps=6, **options):
    options |= {"num_chains": 3, "record_every": 3, "trackers": TRACKERS.get(name)}
    return lj.simulate(jax.random.key(0), TARGET, INTEGRATORS[name], start, num_steps, **options)


def run_sampler(start=START, **options):
    return lj.sample(jax.random.key(0), TARGET, start, num_chains=8, target_ess=100, **options)


def write_components(directory):
    for name in INTEGRATORS:
        run_simulation(name, checkpoint=lj.Checkpoint(directory / name))


def write_sample(directory):
    run_sampler(checkpoint=lj.Checkpoint(directory / "sample"))


if __name__ == "__main__":
    for archive_name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as directory:
            {"components": write_components, "sample": write_sample}[archive_name](Path(directory))
            shutil.make_archive(str(Path(sys.argv[1]).resolve() / archive_name), "zip", directory)
