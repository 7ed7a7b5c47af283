"""CuPy without its own pools, so that each temporary array is a cudaMalloc and a cudaFree."""

import cupy
import numpy
from protocol import run_named, time_warm


def cupy_unpooled() -> None:
    """Uploads 16 MiB, takes square roots in 20 steps of Newton's method, and downloads them."""
    cupy.cuda.set_allocator(None)
    cupy.cuda.set_pinned_memory_allocator(None)
    values = numpy.linspace(1, 1000, 4 << 20, dtype=numpy.float32)

    def square_roots() -> None:
        roots = squares = cupy.asarray(values)
        for _ in range(20):
            roots = (roots + squares / roots) * 0.5
        cupy.asnumpy(roots)

    time_warm("cupy_unpooled", square_roots, repetitions=5)


run_named(cupy_unpooled)
