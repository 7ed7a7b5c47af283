// The devices that POOLSHIM_EMULATE can imitate, one row each.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

namespace poolshim {

// What becomes of a pool at CU_MEM_LOCATION_TYPE_HOST.
enum class GenericHostPools { working, refused, uncopyable };

// Each default leaves the real driver as it is.
struct Profile {
  std::string_view name;
  // Pool calls that are newer than this are absent, and pool attributes unknown.
  int driver_version = std::numeric_limits<int>::max();
  bool has_pools = true;  // Stream-ordered allocation, memory pools and graph memory nodes.
  bool has_vmm = true;    // Virtual memory management.
  bool shares_pools = true;
  GenericHostPools host_pools = GenericHostPools::working;
  std::size_t pinned_limit = SIZE_MAX;
};

inline constexpr std::array profiles{
    Profile{.name = "maxwell", .has_pools = false},
    Profile{.name = "vgpu", .has_pools = false, .has_vmm = false},
    Profile{.name = "tcc", .has_pools = false, .has_vmm = false},
    Profile{.name = "cuda-11.0", .driver_version = 11000, .has_pools = false},
    Profile{.name = "cuda-12.2", .driver_version = 12020, .host_pools = GenericHostPools::refused},
    Profile{.name = "jetson", .host_pools = GenericHostPools::uncopyable},
    Profile{.name = "wsl2", .shares_pools = false, .pinned_limit = std::size_t{500} << 20},
};

}  // namespace poolshim
