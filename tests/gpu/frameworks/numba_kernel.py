"""Runs a kernel that Numba compiles, and prints the sum of its results."""

import numpy as np
from numba import cuda

# numba-cuda still asks for this alias, which the newest NumPy lacks.
vars(np).setdefault("row_stack", np.vstack)


@cuda.jit
def square(values):
    at = cuda.grid(1)
    values[at] *= values[at]


on_device = cuda.to_device(np.arange(1 << 16, dtype=np.int64))
square[256, 256](on_device)
print(on_device.copy_to_host().sum())
