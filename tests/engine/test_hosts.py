"""Two processes on loopback, started as Slurm would. Run as a script, this file is one of them."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray

import langevin_jax as lj

EXAMPLE = Path(__file__).parents[2] / "examples" / "many_hosts.py"
WELL = lj.Potential(lambda x, centre: jnp.sum((x - centre) ** 2) / 2, np.float32([1, 2]))
START = np.zeros(2, np.float32)


def run_simulation(chains, start=START, steps=20, **options):
    trackers = {"moments": lj.Moments(), "draws": lj.Draws()}
    options |= {"num_chains": chains, "record_every": 5, "trackers": trackers}
    return lj.simulate(jax.random.key(0), WELL, lj.ula(0.1), start, steps, **options)


def run_host(directory):
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = runpy.run_path(str(EXAMPLE))["mesh"]
    uneven = run_simulation(37, mesh=mesh)
    options = {
        "stream_to": directory / "draws.zarr",
        "checkpoint": lj.Checkpoint(directory / "saves"),
    }
    for _ in ("runs", "reads its save"):
        run_simulation(36, mesh=mesh, **options)
    local_directory = directory / f"local_directory{jax.process_index()}"
    if jax.process_index() == 0:  # With no mesh, no host may wait for another.
        lj.checkpoints.save(local_directory, run_simulation(4).state)
        assert lj.checkpoints.load(local_directory, START).step == 20
    else:
        with pytest.raises(lj.CheckpointError, match="process 0"):
            lj.checkpoints.save(local_directory, run_simulation(4).state)
    options = {
        "stream_to": directory / "sample.zarr",
        "checkpoint": lj.Checkpoint(directory / "sample"),
    }
    for _ in ("runs", "reads its save"):
        posterior = lj.sample(jax.random.key(0), WELL, START, mesh=mesh, **options)
    assert posterior.converged, posterior.message
    np.savez(
        directory / f"{jax.process_index()}.npz",
        position=uneven.position,
        variance=uneven.tracked["moments"].variance,
        draws=posterior.draws,
    )


def test_two_hosts_give_the_paths_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    shared |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}
    shared |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    hosts = [
        subprocess.Popen(
            [sys.executable, __file__, tmp_path],
            env=os.environ | shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [host.communicate(timeout=240)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], "\n".join(outputs)
    assert "2 hosts, 4 devices: variance 0.8" in outputs[0]

    expected = run_simulation(37)
    for rank in "01":
        with np.load(tmp_path / f"{rank}.npz") as actual:
            np.testing.assert_allclose(actual["position"], expected.position, atol=1e-5)
            np.testing.assert_allclose(
                actual["variance"], expected.tracked["moments"].variance, 1e-4
            )
            np.testing.assert_allclose(actual["draws"].mean((0, 1)), [1, 2], atol=0.1)
            np.testing.assert_allclose(actual["draws"].std((0, 1)), 1, 0.1)
            np.testing.assert_array_equal(
                xarray.open_zarr(tmp_path / "sample.zarr")["x"], actual["draws"]
            )
    streamed = xarray.open_zarr(tmp_path / "draws.zarr")["x"]
    np.testing.assert_allclose(streamed, expected.tracked["draws"][:36], atol=1e-5)
    saved = lj.checkpoints.load(tmp_path / "saves", START)
    np.testing.assert_allclose(saved.position, expected.position[:36], atol=1e-5)


def test_the_example_runs_alone():
    output = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    assert "1 hosts" in output
    assert "variance 0.8" in output


if __name__ == "__main__":
    run_host(Path(sys.argv[1]))
