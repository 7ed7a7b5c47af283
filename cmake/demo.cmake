# The program of scripts/demo. It links against the simulator only for its soname: with no run
# path, the library path decides which driver it gets.
add_executable(poolshim_demo examples/demo.cpp)
target_include_directories(poolshim_demo SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(poolshim_demo PRIVATE poolshim_sim)
set_target_properties(poolshim_demo PROPERTIES SKIP_BUILD_RPATH ON)

poolshim_add_test(NAME demo.bare COMMAND poolshim_demo SIM)
foreach(profile maxwell vgpu)
  poolshim_add_test(NAME demo.${profile}.repaired COMMAND poolshim_demo SIM SHIM
                    ENV POOLSHIM_EMULATE=${profile})
  poolshim_add_test(NAME demo.${profile}.alone COMMAND poolshim_demo SIM SHIM
                    ENV POOLSHIM_EMULATE=${profile} POOLSHIM_MODE=observe)
  set_tests_properties(demo.${profile}.alone PROPERTIES
    PASS_REGULAR_EXPRESSION "cuMemAllocAsync failed with CUDA_ERROR_NOT_SUPPORTED")
endforeach()
