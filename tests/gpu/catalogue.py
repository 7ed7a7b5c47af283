"""The programs and configurations that several files of tests use."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import pytest
from runs import Configuration, Program

PLAIN = Configuration("plain", {}, "native")
MAXWELL = Configuration("maxwell", {"POOLSHIM_EMULATE": "maxwell"}, "pool")
VGPU = Configuration("vgpu", {"POOLSHIM_EMULATE": "vgpu"}, "pool")
FAST = Configuration("fast", {"POOLSHIM_MODE": "fast"}, "pool")
UNREPAIRED = Configuration("observe", {"POOLSHIM_EMULATE": "maxwell", "POOLSHIM_MODE": "observe"})
OUR_POOL = [MAXWELL, VGPU, FAST]


def script(name: str, module: str, **environment: str) -> Program:
    path = Path(__file__).parent / "frameworks" / f"{name}.py"
    return Program(name, ["{python}", str(path)], environment, module=module)


def compiled(name: str) -> Program:
    return Program(name, ["{programs}/" + name])


NVCC = Program("stream_ordered", ["{examples}/stream_ordered"])
NVCC_BUILDS = [NVCC, compiled("stream_ordered_shared"), compiled("stream_ordered_per_thread")]
TORCH = script("torch_training", "torch", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
TORCH_GRAPH = script("torch_graph", "torch", **TORCH.environment)
LOADER = script("torch_loader", "torch")
NUMBA = script("numba_kernel", "numba")
CUPY = script("cupy_arrays", "cupy")
NCCL = script("torch_nccl", "torch")
JAX = script(
    "jax_arrays",
    "jax",
    JAX_PLATFORMS="cuda",
    XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
)


def each(
    programs: Iterable[Program], configurations: Iterable[Configuration]
) -> pytest.MarkDecorator:
    pairs = [(program, configuration) for program in programs for configuration in configurations]
    return pytest.mark.parametrize(("program", "configuration"), pairs)
