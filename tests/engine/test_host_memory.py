import re
import subprocess
import sys

import pytest

from langevin_jax.engine.planning.host_memory import get_host_memory_bytes


@pytest.mark.parametrize(
    ("cgroup", "limits"),
    [
        ("0::/job/task", {"job/task/memory.max": "max", "job/memory.max": "1000"}),
        ("0::/", {"memory.max": "1000"}),
        ("3:cpu:/job\n2:memory:/job", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_container_limit_counts(tmp_path, cgroup, limits):
    assert get_host_memory_bytes(tmp_path) > 1000
    files = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": x for k, x in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert get_host_memory_bytes(tmp_path) == 1000


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_draws_above_the_address_space_limit_are_rejected():
    script = """
import resource
import jax, langevin_jax as lj
jax.config.update("jax_platforms", "cpu")
key, start = jax.random.key(0), jax.numpy.zeros(100)
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 10**9,) * 2)
lj.simulate(key, lj.Potential(lambda x: x @ x), lj.ula(0.1), start, 5000, num_chains=1000,
            record_every=1, trackers={"draws": lj.Draws()})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert re.search(r"MemoryError: .* the device has (0\.\d|1\.0) GB", result.stderr.decode())
