#include "cli/report/ledger.hpp"

#include <algorithm>
#include <string_view>

namespace poolshim::cli {
namespace {

constexpr int unknown_device = -2;

// A block can also go with its context or graph, which the log does not show. So an allocation at
// a live address is taken for a race only for as long as a thread may plausibly be held up.
constexpr std::chrono::seconds longest_race{1};
constexpr std::size_t most_races = 256;

}  // namespace

const std::vector<BlockChange>& Ledger::apply(std::chrono::microseconds time,
                                              const event::Call& call) {
  changes_.clear();
  now_ = time;
  const std::string_view name = call.call;
  if (name == "cuMemAllocAsync" || name == "cuMemAllocFromPoolAsync" || name == "cuMemAlloc" ||
      name == "cuMemAllocPitch" || name == "cuMemAllocManaged" || name == "cuMemMap") {
    allocate(call, call.device.value_or(unknown_device));
  } else if (name == "cuMemAllocHost" || name == "cuMemHostAlloc") {
    allocate(call, event::host);
  } else if (call.result == 0 && call.pointer.value_or(0) != 0) {
    if (name == "cuMemFreeAsync" || name == "cuMemFree" || name == "cuMemFreeHost") free(call);
    if (name == "cuMemUnmap") unmap(call);
  }
  return changes_;
}

void Ledger::allocate(const event::Call& call, int device) {
  const std::uint64_t pointer = call.pointer.value_or(0);
  const std::uint64_t bytes = call.bytes.value_or(0);
  if (call.result != 0) {
    changes_.push_back({BlockChange::Action::fail, device, 0, bytes, 0});
    return;
  }
  if (pointer == 0 || bytes == 0) return;

  if (release(pointer) != 0) {
    if (overtakings_.size() == most_races) overtakings_.erase(overtakings_.begin());
    overtakings_.push_back({pointer, call.thread, now_});
  }
  const Block block{.bytes = bytes, .device = device};
  if (counts_.live < most_live_blocks && block.bytes == bytes && block.device == device) {
    blocks_.emplace(pointer, block);
    ++counts_.live;
    record(BlockChange::Action::allocate, pointer, block);
    return;
  }
  ++counts_.untracked;
  const auto holding = holdings_.find(device);
  changes_.push_back({BlockChange::Action::allocate, device, pointer, bytes,
                      holding == holdings_.end() ? 0 : holding->second.bytes});
}

void Ledger::free(const event::Call& call) {
  if (!was_overtaken(call) && release(*call.pointer) == 0) ++counts_.unmatched_frees;
}

// One call may undo several adjacent mappings.
void Ledger::unmap(const event::Call& call) {
  if (was_overtaken(call)) return;
  for (std::uint64_t done = 0; done < call.bytes.value_or(0);) {
    const std::uint64_t bytes = release(*call.pointer + done);
    if (bytes == 0) {
      ++counts_.unmatched_frees;
      return;
    }
    done += bytes;
  }
}

// A thread's own events are in order, so it cannot overtake itself.
bool Ledger::was_overtaken(const event::Call& free_call) {
  const auto race = std::find_if(overtakings_.begin(), overtakings_.end(), [&](const auto& other) {
    return other.pointer == *free_call.pointer && other.thread != free_call.thread &&
           now_ - other.time < longest_race;
  });
  if (race == overtakings_.end()) return false;
  overtakings_.erase(race);
  return true;
}

// Returns the block's size, or 0 if none is live there.
std::uint64_t Ledger::release(std::uint64_t pointer) {
  const auto found = blocks_.find(pointer);
  if (found == blocks_.end()) return 0;
  const Block block = found->second;
  blocks_.erase(found);
  --counts_.live;
  // A hash table keeps its buckets, which would add up over the processes of a file.
  constexpr std::size_t sparse = 2, small = 1024;
  if (blocks_.bucket_count() > small + sparse * blocks_.size()) blocks_.rehash(0);
  record(BlockChange::Action::free, pointer, block);
  return block.bytes;
}

void Ledger::record(BlockChange::Action action, std::uint64_t pointer, Block block) {
  const int device = static_cast<int>(block.device);
  Holding& holding = holdings_[device];
  if (action == BlockChange::Action::allocate) {
    ++holding.blocks;
    holding.bytes += block.bytes;
    holding.peak = std::max(holding.peak, holding.bytes);
  } else {
    --holding.blocks;
    holding.bytes -= block.bytes;
  }
  holding.timeline.add(now_, holding.bytes);
  changes_.push_back({action, device, pointer, block.bytes, holding.bytes});
}

}  // namespace poolshim::cli
