"""Sharding chains over the devices of a mesh. Without a mesh, no method moves any data."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from langevin_jax.core.pooling import merge_across
from langevin_jax.core.pytree import PyTree


@dataclasses.dataclass(frozen=True)
class Devices:
    """Chains are sharded over all axes of the mesh, and everything else is replicated."""

    mesh: Any = None

    @classmethod
    def of(cls, mesh: Any, positions: PyTree = None, include_replicated: bool = False) -> "Devices":
        """The user's `mesh`, or else that over which `positions` are sharded by chain.

        With `include_replicated`, a mesh over which they are replicated also counts.
        """
        if mesh is None:
            meshes = (_get_mesh(leaf, include_replicated) for leaf in jax.tree.leaves(positions))
            mesh = next(filter(None, meshes), None)
        elif not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(
                "mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), "
                f"('chains',)), not {mesh!r}."
            )
        if mesh is None:
            return cls()
        automatic = (AxisType.Auto,) * len(mesh.axis_names)
        if not isinstance(mesh, Mesh):
            return cls(mesh.update(axis_types=automatic))
        devices = cls(Mesh(mesh.devices, mesh.axis_names, axis_types=automatic))
        if devices.host_count not in (1, jax.process_count()):
            raise ValueError("The mesh must hold devices of one process, or of all processes.")
        return devices

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def host_count(self) -> int:
        return len({d.process_index for d in self.mesh.devices.flat}) if self.mesh else 1

    @property
    def host_index(self) -> int:
        """This process's index among the hosts."""
        return jax.process_index() if self.host_count > 1 else 0

    def _get_sharding(self, axis: int | None) -> NamedSharding:
        spec = () if axis is None else (*(None,) * axis, self.mesh.axis_names)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain_sharding(self, tree: PyTree, axis: int | None = 0) -> PyTree:
        """Inside a compiled program, shard this axis of each leaf, or with None replicate it."""
        return lax.with_sharding_constraint(tree, self._get_sharding(axis)) if self.mesh else tree

    def map_shards(
        self, function: Callable[..., PyTree], stack: PyTree, *replicated: PyTree
    ) -> PyTree:
        """Call `function` on each device's blocks. It returns a (sharded, replicated) pair."""
        if self.mesh is None:
            return function(stack, *replicated)
        specs = self._get_sharding(0).spec, PartitionSpec()
        return jax.shard_map(
            lambda stack, replicated: function(stack, *replicated),
            mesh=self.mesh,
            in_specs=specs,
            out_specs=specs,
            check_vma=False,
        )(stack, replicated)

    def allreduce_statistics(self, pooled: PyTree) -> PyTree:
        """Inside `map_shards`, the merged statistics of all devices."""
        return merge_across(pooled, self.mesh.axis_names) if self.mesh else pooled

    def allreduce_min(self, value: Any) -> Any:
        return lax.pmin(value, self.mesh.axis_names) if self.mesh else value

    def call_eagerly(
        self, function: Callable[..., PyTree], shared: PyTree, per_chain: PyTree, num_chains: int
    ) -> PyTree:
        """Call `function` on `(*shared, *per_chain)`, after putting both on the devices."""
        if self.mesh is None:
            return function((*self.put_on_devices(shared), *per_chain))
        with jax.set_mesh(self.mesh):
            result = function(
                (*self.put_on_devices(shared), *self.put_on_devices(per_chain, num_chains))
            )
        if (
            explicit := _find_explicit_mesh((shared, per_chain))
        ) is None or explicit.shape != self.mesh.shape:
            return result
        user_mesh = Mesh(self.mesh.devices, self.mesh.axis_names, axis_types=explicit.axis_types)

        def reshard_leaf(leaf: Any) -> Any:
            spec = getattr(getattr(leaf, "sharding", None), "spec", None)
            return leaf if spec is None else jax.device_put(leaf, NamedSharding(user_mesh, spec))

        return jax.tree.map(reshard_leaf, result)

    def put_on_devices(self, tree: PyTree, num_chains: int | None = None) -> PyTree:
        """Before an eager call, copy arrays once. A leading `num_chains` axis is sharded."""

        def put_leaf(leaf: Any) -> Any:
            if self.mesh is None:
                return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) and leaf.ndim else leaf
            if not isinstance(leaf, jax.Array | np.ndarray):
                return leaf
            sharding = self._choose_sharding(leaf, num_chains)
            if self.host_count == 1 or not getattr(leaf, "is_fully_addressable", True):
                return jax.device_put(leaf, sharding)
            # device_put would send every host's copy to every other, to compare them.
            leaf = jax.device_get(leaf)
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

        return jax.tree.map(put_leaf, tree)

    def _choose_sharding(self, leaf: Any, num_chains: int | None) -> NamedSharding:
        """JAX returns an array from a program in equal shards, or not sharded at all."""
        is_divisible = leaf.shape[:1] == (num_chains,) and leaf.shape[0] % self.count == 0
        return self._get_sharding(0 if is_divisible else None)

    def call_traced(
        self, function: Callable[..., PyTree], inputs: PyTree, num_chains: int
    ) -> PyTree:
        """Call `function` inside a user's trace, whose types may name explicit axes of the mesh."""
        if self.mesh is None:
            return function(inputs)
        if (explicit := _find_explicit_mesh(inputs)) is None:
            return function(inputs)
        with jax.sharding.use_abstract_mesh(explicit):
            automatic = functools.partial(jax.sharding.auto_axes, function)
            shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), inputs)
            specs = jax.tree.map(lambda x: self._choose_sharding(x, num_chains).spec, shapes)
            return automatic(out_sharding=specs)(inputs)

    def allreduce_max(self, *values: float) -> list[float]:
        """On the host, the maximum of each value over all hosts. Each of them must call this."""
        if self.host_count == 1:
            return list(values)
        with jax.set_mesh(Mesh(np.empty((), object), ())):
            return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()

    def wait_for_hosts(self) -> None:
        self.allreduce_max(0)


ONE_DEVICE = Devices()


def _find_explicit_mesh(inputs: PyTree) -> Any:
    """The mesh of the arguments or the context, if it has explicit axes. Results must too."""
    arrays = (x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array | jax.core.Tracer))
    meshes = [*(jax.typeof(x).sharding.mesh for x in arrays), jax.sharding.get_abstract_mesh()]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _get_mesh(leaf: Any, include_replicated: bool) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        mesh, spec = jax.typeof(leaf).sharding.mesh, jax.typeof(leaf).sharding.spec
        # A trace does not show which axes XLA has sharded over an automatic mesh.
        is_sharded = not mesh.manual_axes and (
            include_replicated or not mesh.explicit_axes or any(spec[:1])
        )
    elif isinstance(getattr(leaf, "sharding", None), NamedSharding):
        mesh, is_sharded = leaf.sharding.mesh, include_replicated or any(leaf.sharding.spec[:1])
    else:
        return None
    return mesh if is_sharded and mesh.size > 1 else None


def to_host(array: Any) -> np.ndarray:
    """All of an array. If it is sharded over hosts, each of them must call this."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
