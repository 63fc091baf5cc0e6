"""Replica exchange, with the whole ladder inside one chain."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import is_concrete, validate_count, validate_positive
from langevin_jax.core.integrator import Info, Integrator, State
from langevin_jax.core.noise import NoiseSpec, NormalSequence, Uniform
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.target import FlatTarget, Target
from langevin_jax.integrators.ladder import Ladder
from langevin_jax.integrators.metropolis import metropolis, nan_unless_finite
from langevin_jax.integrators.wrapper import Wrapper, require_single

MAX_REPLICAS = 256


@pytree_dataclass
class LadderState(State):
    """It shows the coldest replica. `replicas` holds them all, coldest first."""

    replicas: Any = None
    ladder: Any = None

    @classmethod
    def of(cls, replicas: State, ladder: Ladder) -> "LadderState":
        cold = jax.tree.map(lambda x: x[0], replicas)
        return cls(cold.position, cold.potential, cold.gradient, None, replicas, ladder)


@pytree_dataclass
class ReplicaExchange(Wrapper):
    hottest: Any
    adaptation_steps: Any
    num_replicas: int = static()

    is_ensemble = has_accept_step = True
    weak_order = strong_order = None

    @property
    def gradients_per_step(self) -> Any:  # type: ignore[override]
        each = self.inner.gradients_per_step
        return each and self.num_replicas * each

    @property
    def name(self) -> str:
        return f"{self.num_replicas} x {super().name}"

    def is_valid(self) -> Array:
        return (
            super().is_valid()
            & (self.temperature > 0)
            & (1 / self.hottest < 1)
            & (1 / self.hottest > 0)
        )

    def validate_compatibility(self, target: Target) -> None:
        super().validate_compatibility(target)
        if not target.has_density:
            raise ValueError(
                f"Replica exchange compares exact values of the potential, which a "
                f"{type(target).__name__} lacks. Anneal with a temperature schedule instead."
            )

    def noise(self, size: int) -> PyTree:
        return self._for_each(super().noise(size)), Uniform((self.num_replicas - 1,))

    def initial_noise(self, size: int) -> PyTree:
        return self._for_each(super().initial_noise(size))

    def init(self, target: FlatTarget, position: Array, noise: PyTree = None) -> LadderState:
        ladder = Ladder.start(self.num_replicas, position.dtype)
        positions = jnp.broadcast_to(position, (self.num_replicas, len(position)))
        noise = noise if noise is None else self._stacked(self.inner.initial_noise(1), noise)
        return LadderState.of(self._on_rungs("init", target, ladder, positions, noise), ladder)

    def refresh(self, target: FlatTarget, state: Any) -> LadderState:
        positions = state.replicas.position.at[0].set(state.position)
        replicas = replace(state.replicas, position=positions)
        return LadderState.of(
            self._on_rungs("refresh", target, state.ladder, replicas), state.ladder
        )

    def step(self, target: FlatTarget, state: Any, noise: PyTree) -> tuple[State, Info]:
        ladder, own = state.ladder, self._stacked(self.inner.noise(1), noise[0])
        replicas, moves = self._on_rungs("step", target, ladder, state.replicas, own)
        energies = _energies(target, replicas)
        before = self.temperatures(ladder)
        swaps = _judge_swaps(energies, before, noise[1])
        # Even and odd pairs take turns, which carries a replica up the ladder without dithering.
        is_swapped = swaps.accepted & (jnp.arange(len(before) - 1) % 2 == ladder.count % 2)
        replicas, before = jax.tree.map(lambda x: _swap(x, is_swapped), (replicas, before))
        ladder = ladder.after(
            _swap(ladder.headings, is_swapped),
            swaps.probability,
            moves and moves.probability,
            self.adaptation_steps,
        )
        if replicas.momentum is not None:
            heating = jnp.sqrt(self.temperatures(ladder) / before)
            replicas = replace(replicas, momentum=heating[:, None] * replicas.momentum)
        if target.target.is_constrained:  # the cached Jacobian is weighted by the temperature
            replicas = self._on_rungs("refresh", target, ladder, replicas)
        # A hot replica that has failed would otherwise only stop swapping.
        failure = jnp.sum(nan_unless_finite(energies))
        state = LadderState.of(replace(replicas, position=replicas.position + failure), ladder)
        if moves is None:  # every move is taken, but rounding can still spoil the swaps
            yes, no = jnp.ones((), bool), jnp.zeros((), bool)
            return state, Info(yes, jnp.ones_like(failure), no, swaps.unresolved.any())
        info = jax.tree.map(lambda x: x[0], moves)
        return state, replace(info, unresolved=moves.unresolved.any() | swaps.unresolved.any())

    def temperatures(self, ladder: Ladder) -> Array:
        return self.temperature * jnp.exp(jnp.log(self.hottest) * ladder.heights)

    def _on_rungs(self, method: str, target: FlatTarget, ladder: Ladder, *arguments: Any) -> Any:
        """Call a method of the inner scheme for each replica, at its temperature."""

        def call(temperature: Array, shrink: Array, *own: Any) -> Any:
            step_size = self.step_size * shrink if self.is_adjusted else self.step_size
            scheme = self.inner.replace(step_size=step_size, temperature=temperature)
            return getattr(scheme, method)(replace(target, temperature=temperature), *own)

        return jax.vmap(call)(self.temperatures(ladder), ladder.shrink, *arguments)

    def _for_each(self, specs: PyTree) -> PyTree:
        def widen(spec: NoiseSpec) -> PyTree:
            if isinstance(spec, NormalSequence):
                return (spec,) * self.num_replicas
            return replace(spec, shape=(self.num_replicas, *spec.shape))

        return jax.tree.map(widen, specs)

    def _stacked(self, specs: PyTree, noise: PyTree) -> PyTree:
        """The noise of `_for_each`, with a leading axis of replicas throughout."""

        def stack(spec: NoiseSpec, value: PyTree) -> PyTree:
            is_listed = isinstance(spec, NormalSequence)
            return jax.tree.map(lambda *parts: jnp.stack(parts), *value) if is_listed else value

        return jax.tree.map(stack, specs, noise)


def _energies(target: FlatTarget, replicas: State) -> Array:
    """U on the user's scale: the Jacobian is not tempered, so it cancels from a swap."""
    if replicas.potential is not None and not target.target.is_constrained:
        return replicas.potential
    return jax.vmap(target.energy)(replicas.position)


def _judge_swaps(energies: Array, temperatures: Array, uniforms: Array) -> Info:
    """To each pair, a swap is a Metropolis move at the temperature 1 / (1/T - 1/T')."""
    colder, hotter = (State(x, x) for x in (energies[:-1], energies[1:]))
    effective = temperatures[:-1] * temperatures[1:] / jnp.diff(temperatures)
    return metropolis(colder, hotter, jnp.zeros_like(uniforms), effective, uniforms)[1]


def _swap(rungs: Array, is_swapped: Array) -> Array:
    is_swapped = is_swapped.reshape(-1, *[1] * (rungs.ndim - 1))
    never = jnp.zeros_like(is_swapped[:1])
    above, below = jnp.roll(rungs, -1, 0), jnp.roll(rungs, 1, 0)
    rungs = jnp.where(jnp.concatenate([is_swapped, never]), above, rungs)
    return jnp.where(jnp.concatenate([never, is_swapped]), below, rungs)


def replica_exchange(
    integrator: Integrator,
    hottest: float = 100.0,
    num_replicas: int = 16,
    *,
    adaptation_steps: int = 1000,
) -> ReplicaExchange:
    """Parallel tempering: hot copies of each chain cross barriers, and swap with colder ones.

    A step moves every replica by `integrator` and then offers swaps to even or to odd pairs in
    turn. The run shows the coldest replica, which has the scheme's own temperature and, with an
    adjusted scheme, no bias. Each chain spaces its ladder so that all pairs swap equally often,
    and shortens the steps of hot replicas that reject too much. It then holds both fixed, so
    discard the first `adaptation_steps`. Check the round trips with `lj.trackers.Exchanges`.
    Source: Syed, Bouchard-Cote, Deligiannidis and Doucet 2022.

    Args:
        integrator: Such as `lj.mala(h)`.
        hottest: The top temperature over the scheme's own. Make it about the height of the highest
            barrier in U/T. The density exp(-U/T) must have a finite mass there too, which rules
            out heavy tails.
        num_replicas: From 2 to 256. In d dimensions about sqrt(d) log(hottest) are enough.
        adaptation_steps: Steps that tune the ladder. At 0 it stays geometric.

    >>> import jax, jax.numpy as jnp, langevin_jax as lj
    >>> target = lj.Potential(lambda x: (jnp.abs(x) - 10) ** 2 / 2)
    >>> scheme = replica_exchange(lj.mala(1.0), hottest=50, num_replicas=6)
    >>> run = lj.simulate(jax.random.key(0), target, scheme, 10.0, 1500, num_chains=2048)
    >>> round(float((run.position > 0).mean()), 1)
    0.5
    """
    require_single(integrator, "replica_exchange")
    validate_positive("hottest", hottest)
    if is_concrete(hottest) and not hottest > 1:
        raise ValueError(f"hottest is a ratio of temperatures and must exceed 1, not {hottest}.")
    if not callable(integrator.temperature):
        validate_positive("The temperature for replica exchange", integrator.temperature)
    return ReplicaExchange.around(
        integrator,
        hottest=hottest * 1.0,
        adaptation_steps=np.int32(validate_count("adaptation_steps", adaptation_steps, least=0)),
        num_replicas=validate_count("num_replicas", num_replicas, 2, MAX_REPLICAS),
    )
