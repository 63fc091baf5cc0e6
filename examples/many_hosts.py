"""Chains on every device of every host. Start one copy on each host; alone, it uses this one."""

import contextlib

import jax
import jax.numpy as jnp

import langevin_jax as lj

# JAX finds its peers under Slurm, Open MPI, Kubernetes and on a TPU pod, and raises elsewhere.
with contextlib.suppress(ValueError):
    jax.distributed.initialize()

mesh = jax.make_mesh((jax.device_count(),), ("chains",))
wells = lj.Potential(lambda x: jnp.sum((x**2 - 1) ** 2))
each = 2**10 if jax.default_backend() == "cpu" else 2**20

# Every host makes the same call with the same key.
run = lj.simulate(
    jax.random.key(0),
    wells,
    lj.baoab(0.05),
    jnp.zeros(10),
    1000,
    num_chains=each * mesh.size,
    trackers={"moments": lj.Moments()},
    mesh=mesh,
)
if jax.process_index() == 0:
    variance = jax.device_get(run.tracked["moments"].variance).mean()
    print(f"{jax.process_count()} hosts, {mesh.size} devices: variance {variance:.3f}")
