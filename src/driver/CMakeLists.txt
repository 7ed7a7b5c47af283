add_library(poolshim_driver STATIC library.cpp linker.cpp)
target_link_libraries(poolshim_driver PUBLIC poolshim_base ${CMAKE_DL_LIBS})
set_source_files_properties(linker.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
