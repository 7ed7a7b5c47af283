# For the host compiler. CUDA 13 moved CCCL to a folder of its own, which only nvcc knows of.
add_library(poolshim_toolkit_cccl INTERFACE)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE toolkit_cccl)
target_include_directories(poolshim_toolkit_cccl SYSTEM INTERFACE
  ${toolkit_cccl} ${CUDAToolkit_INCLUDE_DIRS})

add_executable(resource_tests resource_test.cpp process_test.cpp per_thread.cpp)
set_source_files_properties(per_thread.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(resource_tests PRIVATE
  poolshim::poolshim poolshim_toolkit_cccl scenario_fixture GTest::gtest_main)
# The old driver lacks some of the calls that the fixture can make.
target_link_options(resource_tests PRIVATE LINKER:-z,lazy)
add_dependencies(resource_tests poolshim_shim poolshim_sim poolshim_sim_11_0)

set(process_tests Process.*:Backed.*)
set(suite $<TARGET_FILE:resource_tests> --gtest_filter=-${process_tests})

foreach(way linked preloaded)
  set(shim "")
  set(preload "")
  if(way STREQUAL "preloaded")
    set(shim SHIM)
    set(preload LD_PRELOAD=${POOLSHIM_PRELOAD})
  endif()

  foreach(profile bare maxwell vgpu)
    set(option POOLSHIM_EMULATE=${profile})
    if(profile STREQUAL "bare")
      set(option "")
    endif()
    poolshim_add_test(NAME resources.sim.${profile}.${way} COMMAND ${suite}
      SIM ${shim} ENV ${option} LABELS resources)

    # A gate would also hold back a stream that shares its hardware queue, and a lazy module load.
    poolshim_add_test(NAME resources.gpu.${profile}.${way}
      COMMAND ${PROJECT_SOURCE_DIR}/tests/gpu/require_gpu env ${preload} ${suite}
      ENV ${option} CUDA_DEVICE_MAX_CONNECTIONS=32 CUDA_MODULE_LOADING=EAGER
      LABELS resources gpu TIMEOUT 120)
    set_tests_properties(resources.gpu.${profile}.${way} PROPERTIES RESOURCE_LOCK gpu)
  endforeach()

  poolshim_add_test(NAME resources.old_driver.${way} COMMAND ${suite}
    ${shim} ENV LD_LIBRARY_PATH=${POOLSHIM_SIM_DIR}-11.0 LABELS resources)
  poolshim_add_test(NAME resources.process.${way}
    COMMAND resource_tests --gtest_filter=${process_tests} SIM ${shim} LABELS resources)
endforeach()

# A sanitizer changes nothing that the rest checks, and its library needs the sanitizer's.
if(POOLSHIM_SANITIZE)
  return()
endif()

set(library $<TARGET_FILE:poolshim_resources>)
poolshim_add_test(NAME resources.exports LABELS resources
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.sh ${library}
          ${PROJECT_SOURCE_DIR}/include/poolshim/detail/abi.h)
poolshim_add_test(NAME resources.needed LABELS resources
  COMMAND ${PROJECT_SOURCE_DIR}/tests/binding/check_needed.sh ${library})
poolshim_add_test(NAME resources.install SIM ENV SIM_DEVICES=vgpu LABELS resources
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_install.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR}
          -G ${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})

# The tests compile these two. The target only gives editors and clang-tidy their options.
add_library(resource_checks OBJECT EXCLUDE_FROM_ALL cccl_check.cpp consumer/main.cpp)
set_target_properties(resource_checks PROPERTIES UNITY_BUILD OFF)
target_link_libraries(resource_checks PRIVATE poolshim::poolshim poolshim_toolkit_cccl)

set(POOLSHIM_CCCL_DIR ${PROJECT_BINARY_DIR}/cccl CACHE PATH
    "Holds each CCCL of cccl_versions.txt, in a folder named after its version")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cccl_versions.txt)
file(STRINGS cccl_versions.txt versions)
list(TRANSFORM versions REPLACE " .*" "")
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE toolkit)
foreach(version IN LISTS versions)
  poolshim_add_test(NAME resources.cccl.${version} LABELS resources
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_cccl.sh ${POOLSHIM_CCCL_DIR}/${version} ${version}
            ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR}/include ${toolkit}
            -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
endforeach()
