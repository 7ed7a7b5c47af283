"""Computes with integer arrays on two streams from CuPy's async pool, and prints the sums."""

import cupy

pool = cupy.cuda.MemoryAsyncPool()
cupy.cuda.set_allocator(pool.malloc)
streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

results = []
for step in range(22):
    with streams[step % 2]:
        values = cupy.arange(2 << step, dtype=cupy.int64)
        results.append(values * values % 1009)

cupy.cuda.Device().synchronize()
assert pool.used_bytes() >= sum(result.nbytes for result in results)
# Summed on the host, as compiling a reduction takes seconds.
print([int(result.get().sum()) for result in results])
results.clear()
pool.free_all_blocks()
