"""What an eager `sample` gives to a checkpoint and to a Zarr store."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from langevin_jax.core.errors import mask_with_nan
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.target import Target
from langevin_jax.engine.io.call_identity import describe_call
from langevin_jax.engine.io.checkpointer import Snapshot
from langevin_jax.engine.io.zarr_writer import DrawBatch
from langevin_jax.inference.sampling.draw_buffer import DrawBuffer
from langevin_jax.inference.sampling.driver import EagerSampling
from langevin_jax.inference.sampling.ensemble import Ensemble
from langevin_jax.inference.sampling.rounds import RoundState
from langevin_jax.inference.sampling.sampler import SamplerState
from langevin_jax.inference.sampling.stored_names import register_stored_names

DRAWS_PER_BATCH = 16
"""Draws are converted for the store in batches of one size, so that one program is compiled."""

register_stored_names()


@dataclasses.dataclass
class SamplingSnapshots:
    """Implements `SnapshotSource`. A finished call stores its last round, and checks it again."""

    sampling: EagerSampling
    is_streaming: bool

    def describe_call(self) -> dict[str, Any]:
        sampling, inputs = self.sampling, self.sampling.inputs
        return describe_call(
            inputs.target,
            {},
            {"key": sampling.ensemble.plan.key, "start": inputs.start},
            num_chains=sampling.options.num_chains,
            num_draws=sampling.num_draws,
            target_ess=float(inputs.target_ess),
            max_steps=int(inputs.max_steps),
            stream_to=self.is_streaming,
            precision=sampling.options.precision,
        )

    def create_snapshot(self) -> Snapshot:
        sampling = self.sampling
        state, round_state, gradient = _extract_round(sampling.inputs.target, sampling.round_state)
        call = {"round": round_state, "draws": sampling.draw_buffer}
        return Snapshot(state, call, {"gradient": gradient})

    def restore_snapshot(self, state: SamplerState, call: dict[str, PyTree]) -> None:
        sampling, devices = self.sampling, self.sampling.options.devices
        call = devices.put_on_devices(call)
        restored = _restore_round(sampling.ensemble, call["round"]), call["draws"]
        if devices.mesh is not None:
            current = sampling.round_state, sampling.draw_buffer
            restored = jax.tree.map(lambda x, y: jax.device_put(x, y.sharding), restored, current)
        sampling.round_state, sampling.draw_buffer = restored
        sampling.read_counts()
        sampling.round_index += 1


@dataclasses.dataclass
class SamplingDraws:
    """Implements `DrawSource`. The store holds the current round, and at the end the result.

    A new round thins or discards the previous one's draws, so it rewrites the store.
    """

    sampling: EagerSampling
    _round_index: int = 0
    _written_count: int = 0

    def get_draw_template(self) -> PyTree:
        draws = jax.eval_shape(self._convert_batch, 0)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), draws)

    def get_draw_coordinate(self) -> np.ndarray:
        return np.arange(self.sampling.num_draws)

    def collect_new_draws(self) -> Iterator[DrawBatch]:
        sampling = self.sampling
        if sampling.posterior is not None:
            yield DrawBatch(0, np.arange(sampling.num_draws), sampling.posterior.draws)
            return
        start, stop = self._written_count, sampling.draw_count
        if self._round_index != sampling.round_index:
            start, stop = 0, sampling.num_draws
        self._round_index, self._written_count = sampling.round_index, sampling.draw_count
        for first_index in range(start, stop, DRAWS_PER_BATCH):
            rows = np.arange(min(DRAWS_PER_BATCH, stop - first_index))
            yield DrawBatch(first_index, rows, self._convert_batch(first_index))

    def get_store_attributes(self) -> dict[str, Any]:
        posterior = self.sampling.posterior
        return {"langevin_jax_converged": posterior is not None and bool(posterior.converged)}

    def _convert_batch(self, first_index: Any) -> PyTree:
        sampling = self.sampling
        return _convert_draws(
            sampling.inputs.target,
            sampling.round_state,
            sampling.draw_buffer,
            jnp.asarray(first_index, np.int32),
        )


def _replace_ensemble(round_state: RoundState, **changes: Any) -> RoundState:
    sampler = round_state.sampler
    sampler = sampler.replace(ensemble=sampler.ensemble.replace(**changes))
    return dataclasses.replace(round_state, sampler=sampler)


@jax.jit
def _extract_round(
    target: Target, round_state: RoundState
) -> tuple[SamplerState, RoundState, Array]:
    """The state, the round with chains as (chain, ...) and no plan, and one chain's gradient."""
    ensemble = round_state.sampler.ensemble
    chains = ensemble.plan.layout.join((ensemble.stack.replace(id=None, is_active=None),))
    gradient = ensemble.get_flat_target(target).gradient(chains.state.position[0])
    return (
        round_state.sampler.get_state(target),
        _replace_ensemble(round_state, plan=None, stack=chains),
        ensemble.devices.constrain_sharding(gradient, None),
    )


@jax.jit
def _restore_round(ensemble: Ensemble, extracted: RoundState) -> RoundState:
    """The inverse of `_extract_round`, in the layout of `ensemble`."""
    (stack,) = ensemble.plan.layout.split(extracted.sampler.ensemble.stack)
    stack = stack.replace(id=ensemble.stack.id, is_active=ensemble.stack.is_active)
    return _replace_ensemble(extracted, plan=ensemble.plan, stack=stack)


@jax.jit
def _convert_draws(
    target: Target, round_state: RoundState, draw_buffer: DrawBuffer, first_index: Array
) -> PyTree:
    """A batch of draws as `posterior.draws` has them, with NaN for those not yet drawn."""
    flat_target = round_state.sampler.ensemble.get_flat_target(target)

    def convert_draw(index: Array) -> PyTree:
        vectors = draw_buffer.records.positions.take(index, 0, mode="clip")
        draws = jax.vmap(flat_target.position)(vectors)
        with jax.default_matmul_precision("highest"):
            derived = jax.vmap(target.derived)(draws)
        return mask_with_nan(index < round_state.draw_count, draws | derived if derived else draws)

    draws = jax.lax.map(convert_draw, first_index + jnp.arange(DRAWS_PER_BATCH, dtype=np.int32))
    return jax.tree.map(functools.partial(jnp.swapaxes, axis1=0, axis2=1), draws)
