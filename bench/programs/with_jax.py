"""JAX, which pins its own buffers."""

import os
from typing import Any

import jax
import numpy
from flax import linen
from workload import Workload, serve


def project_batches() -> Workload:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    batches = numpy.random.default_rng(0).integers(0, 9, (40, 1024, 1024)).astype(numpy.float32)
    yield None
    # Small whole numbers make the sums exact, whichever kernel the compiler picks.
    weights = jax.device_put(batches[0])
    project = jax.jit(lambda batch, by: (batch @ by).max(axis=1))
    while True:
        yield None
        yield [numpy.asarray(project(batch, weights)) for batch in batches]


def train_flax() -> Workload:
    # Tuning would choose kernels by their timing, and so change the sums.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    random = numpy.random.default_rng(0)
    batches = random.standard_normal((200, 512, 256), dtype=numpy.float32)
    model = linen.Sequential([linen.Dense(1024), linen.relu, linen.Dense(16)])

    def loss_of(parameters: Any, inputs: Any) -> Any:
        return ((model.apply(parameters, inputs) - inputs[:, :16]) ** 2).mean()

    def descend(parameters: Any, inputs: Any) -> Any:
        gradients = jax.grad(loss_of)(parameters, inputs)
        return jax.tree.map(lambda old, change: old - 0.05 * change, parameters, gradients)

    yield None
    parameters = model.init(jax.random.key(0), batches[0])
    step = jax.jit(descend)
    while True:
        yield None
        for batch in batches:
            parameters = step(parameters, batch)
        yield jax.device_get(jax.tree.leaves(parameters))


serve(project_batches, train_flax)
