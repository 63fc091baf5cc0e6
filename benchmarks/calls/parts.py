"""`simulate` with each other scheme, tracker, kind of target, constraint and schedule."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import langevin_jax as lj
from benchmarks import logistic
from benchmarks.calls import plain
from benchmarks.calls.inputs import STEP, TARGET, Call, Case, ScalarOrSchedule, first, potential
from langevin_jax import integrators, schedules, targets, trackers

EVERY = 10
ULA = lj.ula(STEP)


def _case(
    integrator: Any = ULA,
    target: Any = TARGET,
    tracker: Any = None,
    record: Callable[[Array], Any] | None = None,
    inside: Callable[[Array], Array] = lambda x: x,
    takes_pytrees: bool = True,
) -> Case:
    """`record` is the tracker in plain JAX, and `inside` takes the starts into the support."""
    options = {"trackers": {"it": tracker}, "record_every": EVERY} if tracker else {}

    def build(setting: ScalarOrSchedule) -> Call:
        def ours(key: Array, starts: Any) -> Any:
            run = lj.simulate(key, target, integrator, lj.Chains(starts), setting.steps, **options)
            return run.position, run.status, run.tracked

        theirs = record and functools.partial(
            plain.run, plain.ula, potential, STEP, setting.steps, record=record, every=EVERY
        )
        starts = jax.tree.map(inside, setting.position(setting.chains))
        return Call(ours, (jax.random.key(0), starts), theirs)

    return Case(build, takes_pytrees=takes_pytrees)


def _constrained(constraint: Any, inside: Callable[[Array], Array]) -> Case:
    target = lj.Potential(potential, constraints=constraint)
    return _case(lj.ula(STEP / 50), target, inside=inside, takes_pytrees=False)


def _minibatch(setting: ScalarOrSchedule) -> Call:
    rows, batch, h = 10_000, 32, 1e-5
    features = setting.normal(rows, 20)
    data = features, (features[:, 0] > setting.normal(rows, seed=1)).astype(setting.dtype)

    def ours(key: Array, starts: Array, data: Any) -> Any:
        target = lj.Minibatch(logistic.log_likelihood, logistic.log_prior, data, batch)
        run = lj.simulate(key, target, lj.ula(h), lj.Chains(starts), setting.steps)
        return run.position, run.status

    def theirs(key: Array, starts: Array, data: Any) -> Array:
        def log_density(x: Array, index: Array) -> Array:
            terms = jax.vmap(logistic.log_likelihood, (None, 0))(x, tuple(a[index] for a in data))
            return logistic.log_prior(x) + rows * terms.mean()

        def step(x: Array, key: Array) -> Any:
            choice, move = jax.random.split(key)
            index = jax.random.randint(choice, (len(x), batch), 0, rows)
            noise = (2 * h) ** 0.5 * jax.random.normal(move, x.shape, x.dtype)
            return x + h * jax.vmap(jax.grad(log_density))(x, index) + noise, None

        return jax.lax.scan(step, starts, jax.random.split(key, setting.steps))[0]

    return Call(ours, (jax.random.key(0), 0.1 * setting.position(setting.chains), data), theirs)


def _leafwise(function: Callable[..., Array]) -> Callable[..., Any]:
    return lambda position, *rest: jax.tree.map(lambda x: function(x, *rest), position)


def _shrink(x: Array, amount: Array) -> Array:
    return jnp.sign(x) * jnp.maximum(jnp.abs(x) - amount, 0)


def _histograms(x: Array) -> Array:
    return jax.vmap(lambda column: jnp.histogram(column, 50, (-4, 4))[0], 1)(x)


def _gradient_moments(x: Array) -> Any:
    squares = jnp.sum(jax.vmap(jax.grad(potential))(x) ** 2, 1)
    return squares.mean(), jnp.mean(squares**2)


_STEP_ONLY = "leimkuhler_matthews obabo ozaki proximal_ula randomised_midpoint shark tamed_ula ubu"
_LADDER = integrators.replica_exchange(lj.mala(STEP), 10.0, 4)
SCHEMES = {
    **{name: _case(getattr(integrators, name)(STEP)) for name in _STEP_ONLY.split()},
    "malt": _case(lj.malt(0.3, 1.5)),
    **{
        name: _case(
            getattr(integrators, name)(STEP, lambda x: 1 + jnp.tanh(x) / 2), takes_pytrees=False
        )
        for name in ("position_dependent_ula", "position_dependent_mala")
    },
    "projected": _case(integrators.projected(ULA, _leafwise(jax.nn.relu)), inside=jnp.abs),
    "coupled": _case(integrators.coupled(ULA)),
    "replica_exchange, Exchanges": _case(_LADDER, tracker=trackers.Exchanges()),
}
TRACKERS = {
    "Moments": _case(tracker=lj.Moments(), record=lambda x: (x.mean(0), x.var(0))),
    "Draws": _case(tracker=lj.Draws(), record=lambda x: x),
    "Histogram": _case(tracker=lj.Histogram(-4, 4), record=_histograms),
    "GradientMoments": _case(tracker=lj.GradientMoments(), record=_gradient_moments),
    "TimeAverage": _case(tracker=lj.TimeAverage()),
    "FisherInformation": _case(tracker=lj.FisherInformation()),
    "Acceptance": _case(lj.mala(STEP), tracker=lj.Acceptance()),
    "Best": _case(tracker=trackers.Best()),
    "ExitTime": _case(tracker=trackers.ExitTime(lambda x: first(x) - 2)),
    "HittingTime": _case(tracker=trackers.HittingTime(lambda x: 2 - first(x))),
}
_COOLING = schedules.geometric(2.0, 1.0, 10, hold=20)
_SINH = lj.Bijection(jnp.sinh, jnp.arcsinh, lambda x: jnp.log(jnp.cosh(x)).sum())
TARGETS = {
    "Minibatch": Case(_minibatch, takes_pytrees=False),
    "LogDensity, polynomial_decay": _case(
        lj.ula(schedules.polynomial_decay(STEP)), lj.LogDensity(lambda x: -potential(x))
    ),
    "Drift, cyclical": _case(
        lj.ula(schedules.cyclical(STEP, 50)), lj.Drift(_leafwise(lambda x: jnp.sin(x) - x))
    ),
    "annealed, geometric": _case(
        target=targets.annealed(lj.Potential(lambda x, heat: potential(x) / heat), _COOLING)
    ),
    "clipped": _case(target=targets.clipped(TARGET, 5.0)),
    "moreau_yosida": _case(target=targets.moreau_yosida(TARGET, _leafwise(_shrink), 0.2)),
    "positive": _constrained(lj.positive, jnp.abs),
    "interval": _constrained(lj.interval(-1, 1), jnp.tanh),
    "ordered": _constrained(lj.ordered, lambda x: jnp.sort(x) + jnp.arange(20) / 100),
    "simplex": _constrained(lj.simplex, jax.nn.softmax),
    "Bijection": _constrained(_SINH, lambda x: x),
}
