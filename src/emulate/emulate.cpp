#include "emulate/emulate.hpp"

#include <fmt/format.h>

#include "emulate/ledger.hpp"
#include "emulate/parts.hpp"

namespace poolshim::emulate {

namespace {

// The profile with the settings that replace its own. Null if there is neither it nor `arch=`.
const Profile* resolve(const Emulation& emulation) {
  if (emulation.profile == nullptr && emulation.architecture == nullptr) return nullptr;
  static constinit Profile resolved;
  resolved = emulation.profile != nullptr ? *emulation.profile : Profile{};
  if (emulation.architecture != nullptr) {
    static constinit std::array<char, 32> name{};
    const char* end =
        fmt::format_to(name.data(), "{}{}arch={}", resolved.name, resolved.name.empty() ? "" : ",",
                       emulation.architecture->number);
    resolved.name = {name.data(), end};
    resolved.architecture = emulation.architecture;
  }
  if (resolved.is_card() && !resolved.architecture->has_page_faults()) {
    resolved.managed = std::min(resolved.managed, Managed::basic);
  }
  return &resolved;
}

}  // namespace

Driver imitate(const Driver& lower, const Options& options) {
  real = lower;
  profile = resolve(options.emulation);
  impersonates = options.emulation.impersonate == true;
  const std::optional<Amount> memory = options.emulation.memory_limit();
  std::optional<Amount> pinned = options.emulation.pinned;
  if (!pinned && profile != nullptr && profile->pinned_limit != SIZE_MAX) {
    pinned = Amount{.bytes = profile->pinned_limit};
  }
  const bool has_limits = memory || pinned;

  // Bottom up: a call that the profile refuses is never charged.
  Driver table = real;
  if (has_limits || (profile != nullptr && profile->host_pools == GenericHostPools::uncopyable)) {
    track_pool_locations(table);
  }
  if (has_limits) {
    ledger::open(real, memory, pinned);
    limit_allocations(table);
  }
  if (memory) limit_graphs(table);
  if (profile != nullptr) {
    add_pool_faults(table);
    withdraw_features(table);
    limit_managed_memory(table);
    mask_queries(table);
    if (profile->is_card()) take_identity(table);
    notes_kernels = impersonates || options.log_level >= LogLevel::decision;
    if (profile->is_card() || (!profile->card_to_try.empty() && notes_kernels)) {
      watch_loading(table);
      watch_launches(table);
    }
  }
  if (!options.failures.rules.empty()) arm_failures(options.failures);
  return table;
}

}  // namespace poolshim::emulate
