"""Compilation of a kernel's source, by NVRTC for a GPU and by the C++ compiler for the host."""

import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from langevin_jax.core.extras import import_extra

CACHED_KERNEL_COUNT = 128
# XLA also divides and takes square roots to within 2 units in the last place on a GPU.
CUDA_OPTIONS = ("--std=c++17", "--prec-div=false", "--prec-sqrt=false")
HOST_OPTIONS = (
    "-std=c++17",
    "-O1",
    "-w",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fPIC",
    "-shared",
)


def run_nvrtc(source: str, *options: str) -> tuple[str, str]:
    """The PTX and the compiler's log. It needs no GPU."""
    nvrtc = import_extra("cuda.bindings.nvrtc", "cuda")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def read_text(kind: str) -> str:
        text = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.rstrip(b"\0").decode()

    try:
        flags = [option.encode() for option in (*CUDA_OPTIONS, *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC gave {status.name}:\n{read_text('ProgramLog')}")
        return read_text("PTX"), read_text("ProgramLog")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.lru_cache(CACHED_KERNEL_COUNT)
def compile_for_gpu(source: str, architecture: int) -> str:
    """PTX for a compute capability such as 90, which the driver assembles."""
    ptx, _ = run_nvrtc(source, f"--gpu-architecture=compute_{architecture}")
    # NVRTC stamps its own version, which an older driver rejects. No kernel needs that version.
    version = "8.3" if architecture <= 90 else "8.7" if architecture in (100, 120) else "9.0"
    return re.sub(r"(?m)^\.version .*", f".version {version}", ptx, count=1)


@functools.lru_cache(CACHED_KERNEL_COUNT)
def compile_for_host(source: str) -> Any:
    """`run_on_host` of `platform.h`. The environment variable CXX names the compiler."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernel.so")
        command = [*compiler, *HOST_OPTIONS, "-x", "c++", "-", "-o", str(library)]
        try:
            subprocess.run(command, input=source, text=True, check=True, capture_output=True)
        except FileNotFoundError as error:
            raise RuntimeError(
                f'backend="fused" on a CPU needs a C++ compiler, but {compiler[0]!r} was not '
                'found. Set CXX, or pass backend="xla".'
            ) from error
        except subprocess.CalledProcessError as error:
            raise RuntimeError(f"{compiler[0]} rejected a kernel:\n{error.stderr}") from error
        function = ctypes.CDLL(str(library)).run_on_host
    function.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t
    return function
