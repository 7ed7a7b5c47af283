find_package(GTest REQUIRED)

add_subdirectory(contract)
add_subdirectory(unit)
add_subdirectory(binding)
add_subdirectory(hosts)
add_subdirectory(sim)
add_subdirectory(scenarios)
add_subdirectory(stress)
