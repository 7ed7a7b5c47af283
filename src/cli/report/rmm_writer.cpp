#include "cli/report/rmm_writer.hpp"

#include <fmt/format.h>

namespace poolshim::cli {
namespace {

std::string_view rmm_action(BlockChange::Action action) {
  if (action == BlockChange::Action::fail) return "allocate failure";
  return action == BlockChange::Action::allocate ? "allocate" : "free";
}

// The format has no process column, and readers pair rows by pointer. Addresses leave their top 16
// bits clear, of which RMM's reader, being signed, accepts 15.
std::uint64_t distinct_pointer(const LoggedProcess& process, std::uint64_t pointer) {
  return pointer == 0 ? 0 : pointer ^ (process.index % (1 << 15)) << 48;
}

}  // namespace

RmmWriter::RmmWriter(const std::string& path) : file_(path) {
  file_.write("Thread,Time,Action,Pointer,Size,Stream\n");
}

void RmmWriter::add(const LoggedProcess& process, std::chrono::microseconds time,
                    const event::Call& call, const BlockChange& change) {
  if (change.device == event::host) return;
  const std::chrono::hh_mm_ss clock(time % std::chrono::days(1));
  const std::uint64_t stream = call.stream.value_or(0);
  file_.write(fmt::format("{},{:02}:{:02}:{:02}.{:06},{},{:#x},{},{}{:x}\n", call.thread,
                          clock.hours().count(), clock.minutes().count(), clock.seconds().count(),
                          clock.subseconds().count(), rmm_action(change.action),
                          distinct_pointer(process, change.pointer), change.bytes,
                          stream == 0 ? "" : "0x", stream));
}

}  // namespace poolshim::cli
