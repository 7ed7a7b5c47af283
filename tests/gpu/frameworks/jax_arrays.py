"""Iterates a compiled function on integer arrays, and prints the sums."""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def advance(values: jax.Array) -> jax.Array:
    return (jnp.roll(values, 1) * 31 + values) % 1009


assert jax.default_backend() == "gpu"
for size in (1000, 1 << 22):
    values = jax.device_put(np.arange(size, dtype=np.int32))
    for _ in range(20):
        values = advance(values)
    print(size, np.asarray(values).sum(dtype=np.int64))
