"""NVRTC compiles the kernels that the cost model selects. No GPU is needed."""

import pytest

from benchmarks.kernel_resources import GPUS, assemble_kernel, select_kernel, select_workload_kernel
from benchmarks.throughput import SCHEMES
from benchmarks.workloads import HEADLINE
from langevin_jax.engine.backends.fused.kernel import ENTRY_POINT
from langevin_jax.engine.backends.fused.runtime.compilers import compile_for_gpu
from tests import test_contract as contract


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("chain_count", [4096, 65_536])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("workload", HEADLINE)
def test_throughput_kernels_spill_no_registers(workload, scheme, chain_count, gpu):
    kernel = select_workload_kernel(workload, scheme, chain_count, GPUS[gpu])
    resources = assemble_kernel(kernel.format_source(), GPUS[gpu].architecture)
    assert resources.spill_bytes == 0
    assert 0 < resources.register_count <= 255


def test_a_spill_is_detected():
    kernel = select_workload_kernel(list(HEADLINE)[1], "mala", 65_536, GPUS["H100"])
    source = kernel.format_source().replace("__launch_bounds__(MAX_BLOCK_SIZE)", "__maxnreg__(24)")
    assert assemble_kernel(source, 90).spill_bytes > 0


@pytest.mark.parametrize(
    ("gpu", "name", "dtype"), [("T4", "malt", "float32"), ("H100", "baoab", "float64")]
)
@pytest.mark.usefixtures("x64")
def test_a_kernel_with_every_tracker_compiles(gpu, name, dtype):
    def simulate():
        return contract.track(contract.start(dtype), name=name, backend="fused")

    architecture = GPUS[gpu].architecture
    ptx = compile_for_gpu(select_kernel(simulate, GPUS[gpu]).format_source(), architecture)
    assert f".target sm_{architecture}" in ptx
    assert f".entry {ENTRY_POINT}" in ptx
