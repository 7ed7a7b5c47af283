#include "cli/doctor/doctor.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "cli/doctor/advice.hpp"
#include "cli/doctor/findings_text.hpp"
#include "cli/json.hpp"
#include "cli/process/library_path.hpp"
#include "cli/process/scratch.hpp"
#include "cli/report/log_reader.hpp"
#include "cli/text.hpp"
#include "config/option_table.hpp"

namespace poolshim::cli {
namespace {

Json findings_before_probing(const Environment& environment) {
  Json options = Json::object();
  for (const config::Option& option : config::option_table) {
    const std::string_view value = config::unwrap(environment.get(option.name));
    if (!value.empty()) options[std::string(option.name)] = value;
  }
  return {{"schema", 1},
          {"version", POOLSHIM_VERSION},
          {"library", library_path()},
          {"options", options},
          {"driver", nullptr},
          {"devices", Json::array()},
          {"warnings", environment.options().warnings},
          {"problem", nullptr}};
}

Json problem(std::string_view message, std::string_view advice, std::string_view output = {}) {
  return {{"message", message}, {"advice", advice}, {"output", output}};
}

// Removes the probe's own notes from `findings`, and returns the problem that they show, or null.
Json take_problem(Json& findings, const Finished& finished) {
  const std::string calling = findings.value("calling", "its start");
  const Json failure = findings.value("failure", Json());
  findings.erase("calling");
  findings.erase("failure");

  if (finished.cause != Finished::Cause::itself) {
    return problem(
        fmt::format("the probe hung in {} for {:.1f} s", calling, finished.duration.count()),
        advice_on_hang, finished.output);
  }
  if (!finished.succeeded()) {
    return problem(
        fmt::format("the probe died in {} ({})", calling, describe_status(finished.status)),
        advice_on_crash, finished.output);
  }
  if (failure.is_null()) return {};
  const Json& result = failure["result"];
  return problem(failure["message"].get<std::string>(),
                 result.is_null() ? advice_on_no_driver : advice_on(result.get<CUresult>()));
}

void add_decision(Json& findings, const event::Decision& decision) {
  for (Json& device : findings["devices"]) {
    // What is decided for the host holds whichever device is current.
    if (decision.device != event::host && device["ordinal"] != decision.device) continue;
    const auto feature = device["features"].find(decision.feature);
    if (feature == device["features"].end()) continue;
    feature->update({{"choice", decision.choice}, {"reason", decision.reason}});
  }
}

void add_log(Json& findings, const std::string& log) {
  if (access(log.c_str(), F_OK) != 0) return;
  findings["warnings"].clear();  // The library has repeated those about the options.
  LogReader reader(log);
  while (const std::optional<Event> next = reader.next()) {
    if (const auto* decision = std::get_if<event::Decision>(&next->body)) {
      add_decision(findings, *decision);
    } else if (const auto* warning = std::get_if<event::Warning>(&next->body)) {
      if (warning->count > 1) continue;
      findings["warnings"].push_back(fmt::format(
          "{}{}{}", warning->call, warning->call.empty() ? "" : ": ", warning->message));
    }
  }
}

// Returns the signal that cut it short, or 0.
int examine(Json& findings, const DoctorRequest& request, Environment environment) {
  Supervisor supervisor;
  const Scratch scratch;
  const auto probe = [&](const char* task, const Environment& with) {
    const std::string notes = scratch.file(task);
    const Finished finished =
        supervisor.run({program_path(), "probe", task, notes}, with, request.timeout);
    std::ifstream file(notes);
    for (std::string line; std::getline(file, line) && !file.eof();) {
      const Json note = Json::parse(line);
      findings[Json::json_pointer(note["at"].get<std::string>())] = note["value"];
    }
    Json found = take_problem(findings, finished);
    findings["problem"] = std::move(found);
    return finished;
  };

  // Repair would make every device claim memory pools. Without emulation the shim stays out
  // altogether, so that a fault here is the driver's own.
  const Options options = environment.options();
  const bool emulating =
      options.mode != Mode::off && findings["options"].contains("POOLSHIM_EMULATE");
  environment.preload(scratch.preloadable(library_path()));
  environment.log_to(scratch.file("describe.jsonl"));
  probe("describe", emulating ? environment.without_repair() : environment.bare());
  if (!findings["problem"].is_null()) return supervisor.interruption();
  if (findings["devices"].empty()) {
    findings["problem"] = problem("the driver has no device", advice_on(CUDA_ERROR_NO_DEVICE));
    return supervisor.interruption();
  }

  const std::string log = scratch.file("exercise.jsonl");
  environment.log_to(log);
  const Finished finished = probe("exercise", environment);
  add_log(findings, log);
  if (finished.succeeded() && options.mode != Mode::off && access(log.c_str(), F_OK) != 0) {
    findings["problem"] = problem("the library was not loaded", advice_on_no_shim, finished.output);
  }
  return supervisor.interruption();
}

bool is_healthy(const Json& findings) {
  for (const Json& device : findings["devices"]) {
    if (device.contains("error")) return false;
    for (const Json& feature : device["features"]) {
      if (!feature["error"].is_null()) return false;
    }
  }
  return findings["problem"].is_null();
}

}  // namespace

int doctor(const DoctorRequest& request, const Environment& environment) {
  Json findings = findings_before_probing(environment);
  if (const int signal = examine(findings, request, environment)) return die_by(signal);
  findings["ok"] = is_healthy(findings);
  save("-", request.json ? dump(findings) : findings_text(findings));
  return is_healthy(findings) ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace poolshim::cli
