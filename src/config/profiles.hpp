// The devices that POOLSHIM_EMULATE can imitate, one row each.
#pragma once

#include <array>
#include <string_view>

namespace poolshim {

struct Profile {
  std::string_view name;
  bool has_pools;  // Stream-ordered allocation, memory pools and graph memory nodes.
  bool has_vmm;    // Virtual memory management.
};

inline constexpr std::array profiles{
    Profile{.name = "maxwell", .has_pools = false, .has_vmm = true},
    Profile{.name = "vgpu", .has_pools = false, .has_vmm = false},
};

}  // namespace poolshim
