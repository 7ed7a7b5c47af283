# Built as nvcc builds by default: with the static runtime and the legacy default stream.
foreach(example stream_ordered own_fallback thrust_fallback)
  add_executable(${example} ${example}.cu)
endforeach()
