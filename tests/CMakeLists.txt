find_package(GTest REQUIRED)

add_subdirectory(contract)
add_subdirectory(unit)
