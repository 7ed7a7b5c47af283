add_library(poolshim_report STATIC
  charts.cpp contents.cpp event_parser.cpp findings.cpp ledger.cpp line_reader.cpp log_reader.cpp
  merger.cpp output_file.cpp page.cpp paths.cpp readable.cpp report.cpp rmm_writer.cpp terminal.cpp
  trace_writer.cpp)
target_link_libraries(poolshim_report
  PUBLIC poolshim_base
  PRIVATE nlohmann_json::nlohmann_json
          $<IF:$<TARGET_EXISTS:pugixml::static>,pugixml::static,pugixml::pugixml>)

# Of each inline function the linker keeps the first copy, and the command's own are not optimised.
# Link options precede its objects, which makes a long report over twice as fast.
target_link_options(poolshim_report INTERFACE
  LINKER:--whole-archive $<TARGET_FILE:poolshim_report> LINKER:--no-whole-archive)
