add_library(poolshim_report STATIC event_parser.cpp line_reader.cpp log_reader.cpp)
target_link_libraries(poolshim_report PUBLIC poolshim_base PRIVATE nlohmann_json::nlohmann_json)
# Parsing nlohmann-json once is most of the saving.
set_target_properties(poolshim_report PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
