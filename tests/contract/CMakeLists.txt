# The fixture, for any test on the driver API. It links the toolkit's stub by flags, because a
# library's path would become an RPATH, and the library path must choose the driver.
cmake_path(GET CUDA_cuda_driver_LIBRARY PARENT_PATH stub_directory)
add_library(contract_fixture STATIC fixture.cpp)
target_include_directories(contract_fixture PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(contract_fixture PUBLIC
  CUDA::toolkit GTest::gtest Threads::Threads ${CMAKE_DL_LIBS} -L${stub_directory} -lcuda)

add_library(pretended_cpus OBJECT pretended_cpus.cpp)

add_executable(contract_tests
  pinned_test.cpp host_pool_test.cpp copy_test.cpp ownership_test.cpp block_test.cpp pool_test.cpp
  order_test.cpp lifetime_test.cpp graph_test.cpp graph_rules_test.cpp bad_input_test.cpp
  vmm_test.cpp)
target_link_libraries(contract_tests PRIVATE contract_fixture pretended_cpus GTest::gtest_main)

# What the shim promises and driver 580 does not do. Its statistics miss a cuMemFree, it does not
# merge blocks pending on two streams, and the last two have crashed it.
set(bare_excluded
  MixedPair.SynchronousFreeReturnsBlockToItsPool FullPool.BlockMadeOfTwoPendingOnesWaitsForBothFrees
  BadInput.NullAttributeValueIsInvalid Pressure.DestroyedPoolGivesItsMemoryBack*
  PinnedCache.* Repair.*)

# Each configuration has its option, and the tests of what it does differently by design.
set(maxwell_option POOLSHIM_EMULATE=maxwell)

# Slabs die with their context, and there is no managed memory.
set(vgpu_option POOLSHIM_EMULATE=vgpu POOLSHIM_VMM=supply)
set(vgpu_excluded
  Lifetime.BlockOutlivesItsContext Reset.BlockOutlivesAReset
  BadInput.AsyncFreeOfManagedMemoryIsNotSupported)

# POOLSHIM_RETAIN raises the release threshold.
set(fast_option POOLSHIM_MODE=fast POOLSHIM_COPY=always)
set(fast_excluded ZeroThreshold.* Retention.LowerThreshold*)

# A free waits, nothing idle is kept, and a block is an ordinary allocation of its context.
set(sync_option POOLSHIM_ASYNC=sync)
set(sync_excluded
  StreamOrder.* FullPool.* FreeMemory.Pending* Graph.GraphDoesNotGetABlockWhoseFreeIsPending
  Retention.* Sharing.LegacyIpcExportIsRefused Sharing.BlockClaimsNeitherLegacyIpcNorRdma
  Identity.BlockHasNoContext Lifetime.BlockOutlivesItsContext Reset.Block*)

# These change only what happens to host memory, and run only its suites.
set(host_pool_suites *HostPool.* HostLocation.* Direction.* Repair.*)
set(deferred_option POOLSHIM_PINNED=deferred)
set(deferred_suites Pinned* DeferredFree.* Direction.* Repair.*)
set(jetson_option POOLSHIM_EMULATE=jetson)
set(jetson_suites ${host_pool_suites})
set(cuda-12.2_option POOLSHIM_EMULATE=cuda-12.2)
set(cuda-12.2_suites ${host_pool_suites})

# ThreadSanitizer would spend minutes on the simulated device's bytes, whose order the simulator
# checks itself. The scenarios, which have the staging threads, keep those checks.
set(bulk_unchecked TSAN_OPTIONS=intercept_intrin=0:intercept_memcmp=0)

foreach(configuration bare maxwell vgpu fast sync deferred jetson cuda-12.2)
  if(NOT configuration STREQUAL "deferred")
    list(APPEND ${configuration}_excluded DeferredFree.*)
  endif()
  if(configuration MATCHES "bare|sync")
    list(APPEND ${configuration}_excluded OwnHostPool.*)
  else()
    list(APPEND ${configuration}_excluded DriversHostPool.*)
  endif()
  if(NOT configuration STREQUAL "bare")
    list(APPEND ${configuration}_excluded Unrepaired.*)
  endif()
  if(NOT configuration MATCHES "maxwell|vgpu")
    # The driver refuses this update of its own memory nodes; the shim's nodes allow it.
    list(APPEND ${configuration}_excluded Graph.UpdatedExecutableKeepsTheNewGraphsBlock)
  endif()
  list(JOIN ${configuration}_excluded ":" excluded)
  list(JOIN ${configuration}_suites ":" suites)
  set(command $<TARGET_FILE:contract_tests> --gtest_filter=${suites}-${excluded})
  set(option ${${configuration}_option})
  set(shim "")
  set(preload "")
  if(option)
    set(shim SHIM)
    set(preload LD_PRELOAD=${POOLSHIM_PRELOAD})
  endif()

  poolshim_add_test(NAME contract.sim.${configuration} COMMAND ${command}
    SIM ${shim} ENV ${option} PRETEND_CPUS=6 ${bulk_unchecked} LABELS contract)

  # A gate would also hold back a stream that shares its hardware queue, and a lazy module load.
  poolshim_add_test(NAME contract.gpu.${configuration}
    COMMAND ${PROJECT_SOURCE_DIR}/tests/gpu/require_gpu env ${preload} ${command}
    ENV ${option} CUDA_DEVICE_MAX_CONNECTIONS=32 CUDA_MODULE_LOADING=EAGER
    LABELS contract gpu TIMEOUT 120)
  set_tests_properties(contract.gpu.${configuration} PROPERTIES RESOURCE_LOCK gpu)
endforeach()
