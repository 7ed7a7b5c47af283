function(add_plugin name source)
  add_library(${name} MODULE ${source})
  target_link_libraries(${name} PRIVATE ${ARGN} poolshim_base ${CMAKE_DL_LIBS})
  string(TOUPPER ${name} macro)
  target_compile_definitions(hosts_test PRIVATE ${macro}="$<TARGET_FILE:${name}>")
  add_dependencies(hosts_test ${name})
endfunction()

add_executable(hosts_test lifetime_test.cpp lookup_test.cpp)
target_link_libraries(hosts_test PRIVATE poolshim_binding_test)
set_target_properties(hosts_test PROPERTIES ENABLE_EXPORTS ON)

add_plugin(constructor_plugin constructor_plugin.cpp)
add_plugin(stub_plugin plugin.cpp)
add_plugin(old_glibc_plugin plugin.cpp)
add_plugin(driver_plugin plugin.cpp poolshim_sim)
add_plugin(shim_plugin plugin.cpp poolshim_shim)
target_compile_definitions(old_glibc_plugin PRIVATE OLD_GLIBC)
target_compile_definitions(driver_plugin PRIVATE LINKED_TO_DRIVER)
target_compile_definitions(shim_plugin PRIVATE LINKED_TO_DRIVER)

poolshim_add_test(NAME hosts.lookup COMMAND hosts_test --gtest_filter=Lookup.* SIM SHIM)
poolshim_add_test(NAME hosts.lifetime COMMAND hosts_test --gtest_filter=Lifetime.* SIM SHIM)

# The rest is about the library as it is installed, which a sanitizer build is not.
if(POOLSHIM_SANITIZE)
  return()
endif()

foreach(program bash git python3 node java)
  poolshim_add_test(NAME hosts.unchanged.${program} SIM
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/unchanged.sh ${POOLSHIM_LIBRARY} ${program})
endforeach()

function(add_neighbour_test case program neighbour)
  poolshim_add_test(NAME hosts.${case} SIM
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/neighbours.sh
            ${case} ${POOLSHIM_LIBRARY} $<TARGET_FILE:${program}> ${neighbour})
endfunction()

add_executable(hosts_allocate allocate.cpp)
target_link_libraries(hosts_allocate PRIVATE poolshim_base ${CMAKE_DL_LIBS})

find_library(JEMALLOC_LIBRARY libjemalloc.so.2)
add_neighbour_test(jemalloc hosts_allocate ${JEMALLOC_LIBRARY})

add_library(dlsym_wrapper MODULE dlsym_wrapper.cpp)
target_link_libraries(dlsym_wrapper PRIVATE poolshim_driver)
add_neighbour_test(wrapper_after_us hosts_allocate $<TARGET_FILE:dlsym_wrapper>)
add_neighbour_test(wrapper_before_us hosts_allocate $<TARGET_FILE:dlsym_wrapper>)

# Only g++ links the sanitizer as a shared library, and so checks the order of libraries.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_executable(hosts_allocate_asan allocate.cpp)
  target_link_libraries(hosts_allocate_asan PRIVATE poolshim_base ${CMAKE_DL_LIBS})
  target_compile_options(hosts_allocate_asan PRIVATE -fsanitize=address)
  target_link_options(hosts_allocate_asan PRIVATE -fsanitize=address)
  add_neighbour_test(asan hosts_allocate_asan "")
endif()
