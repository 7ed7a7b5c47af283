# Built as nvcc builds by default: with the static runtime and the legacy default stream.
add_executable(stream_ordered stream_ordered.cu)
