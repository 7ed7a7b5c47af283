# Built as nvcc builds by default: with the static runtime and the legacy default stream.
foreach(example stream_ordered own_fallback thrust_fallback)
  add_executable(${example} ${example}.cu)
endforeach()

add_executable(thrust_temporaries thrust_temporaries.cu)
set(resource_examples thrust_temporaries)

# The resources have their properties from CCCL 2.8, which came with CUDA 12.9.
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.9)
  add_executable(resource_ref resource_ref.cpp)
  target_link_libraries(resource_ref PRIVATE CUDA::cudart_static poolshim_toolkit_cccl)
  list(APPEND resource_examples resource_ref)
endif()

add_custom_target(resource_programs)
add_dependencies(resource_programs resource_tests ${resource_examples})

foreach(example IN LISTS resource_examples)
  target_link_libraries(${example} PRIVATE poolshim::poolshim)
  set(bare "")
  set(vgpu POOLSHIM_EMULATE=vgpu)
  set(preloaded ${vgpu} LD_PRELOAD=${POOLSHIM_PRELOAD})
  foreach(configuration bare vgpu preloaded)
    set(name resources.gpu.${example}.${configuration})
    poolshim_add_test(NAME ${name} LABELS resources gpu TIMEOUT 120
      COMMAND ${PROJECT_SOURCE_DIR}/tests/gpu/require_gpu env ${${configuration}}
              $<TARGET_FILE:${example}>)
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endforeach()
endforeach()
