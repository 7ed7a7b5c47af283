// Pairs one process's allocations with its frees, which the log gives no size.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

#include "cli/report/events.hpp"
#include "cli/report/timeline.hpp"

namespace poolshim::cli {

// Over all ledgers. At up to 48 bytes a block, this keeps the report under 200 MiB.
inline constexpr std::size_t most_live_blocks = 4'000'000;

// What the ledgers of one report count together.
struct BlockCounts {
  std::size_t live = 0;
  std::uint64_t untracked = 0;  // Allocated while the ledgers were full.
  std::uint64_t unmatched_frees = 0;
};

// What a process holds on one device, or pinned on the host.
struct Holding {
  std::uint64_t blocks = 0, bytes = 0, peak = 0;
  Timeline timeline;
};

struct BlockChange {
  enum class Action { allocate, free, fail };

  Action action;
  int device;
  std::uint64_t pointer, bytes;
  std::uint64_t in_use;  // On that device, afterwards.
};

class Ledger {
 public:
  explicit Ledger(BlockCounts& counts) : counts_(counts) { blocks_.max_load_factor(2); }
  Ledger(const Ledger&) = delete;
  ~Ledger() { counts_.live -= blocks_.size(); }

  // What the call did, valid until the next one. In these changes an address is always freed before
  // it is allocated again, whatever the log's order. `time` counts from the process's start.
  const std::vector<BlockChange>& apply(std::chrono::microseconds time, const event::Call& call);

  const std::map<int, Holding>& holdings() const { return holdings_; }

 private:
  struct Block {
    std::uint64_t bytes : 52;
    std::int64_t device : 12;
  };

  // An allocation at a live address. Another thread's free of the earlier block is yet to be read.
  struct Overtaking {
    std::uint64_t pointer, thread;
    std::chrono::microseconds time;
  };

  void allocate(const event::Call& call, int device);
  void free(const event::Call& call);
  void unmap(const event::Call& call);
  bool was_overtaken(const event::Call& free_call);
  std::uint64_t release(std::uint64_t pointer);
  void record(BlockChange::Action action, std::uint64_t pointer, Block block);

  BlockCounts& counts_;
  std::chrono::microseconds now_{};
  std::unordered_map<std::uint64_t, Block> blocks_;
  std::map<int, Holding> holdings_;
  std::vector<Overtaking> overtakings_;
  std::vector<BlockChange> changes_;
};

}  // namespace poolshim::cli
