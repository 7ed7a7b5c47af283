add_executable(report_training training.cpp)
target_include_directories(report_training SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(report_training PRIVATE poolshim_sim)

find_program(POOLSHIM_PYTHON python3)
if(NOT POOLSHIM_PYTHON)
  message(WARNING "The tests of `poolshim report` are left out, as they need python3")
  return()
endif()

foreach(topic findings input outputs mpi)
  poolshim_add_test(NAME report.${topic} SIM LABELS report
    COMMAND ${POOLSHIM_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${topic}.py
    ENV CLI=$<TARGET_FILE:poolshim_cli> TRAINING=$<TARGET_FILE:report_training>
        PRELOAD=${POOLSHIM_PRELOAD})
endforeach()
