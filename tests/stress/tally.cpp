#include "tally.hpp"

#include <array>
#include <cstdio>

#include "sim/sim.hpp"
#include "world.hpp"

namespace stress {

void check_coverage(const World& world, std::size_t operations) {
  struct Case {
    const char* name;
    std::size_t times;
    bool required = true;
  };
  const Tally& tally = world.tally;
  const std::array cases{
      Case{"allocations", tally.allocations},
      Case{"refusals", tally.refusals},
      Case{"refusals after polling in vain", tally.timeouts, false},
      Case{"takeovers", sim::call_count("cuStreamWaitEvent") - tally.own_waits},
      Case{"takeovers behind a gate", tally.waits_checked, world.in_turns()},
      Case{"injected failures returned", tally.injected},
      Case{"graph launches", tally.launches},
      Case{"blocks from host pools", tally.host_blocks},
      Case{"hits in the pinned cache", tally.pinned_hits},
      Case{"hits in the cuMemAlloc cache", tally.malloc_hits, world.caches_malloc},
      Case{"asynchronous frees of cuMemAlloc memory", tally.malloc_async_frees},
      Case{"frees ordered only by the legacy stream", tally.implicit_frees},
      Case{"blocks above 256 KiB kept in a stream's cache", tally.large_cached},
  };
  for (const Case& each : cases) fmt::print("{:>10} {}\n", each.times, each.name);
  std::fflush(stdout);

  // A run in turns meets the same cases every time. A free one needs a margin against bad luck.
  const std::size_t enough_for_every_case = world.in_turns() ? 20'000 : 200'000;
  if (operations < enough_for_every_case) return;
  for (const Case& each : cases) {
    require(each.times > 0 || !each.required, "coverage: the run had no {}", each.name);
  }
  require(tally.allocations > tally.refusals, "coverage: most allocations were refused");
}

}  // namespace stress
