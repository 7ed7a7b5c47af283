#include "emulate/emulate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>

#include "log/call_name.hpp"
#include "log/log.hpp"

namespace poolshim::emulate {
namespace {

constinit Driver below;
constinit const Profile* profile = nullptr;

// By number, since a driver knows attributes that an older toolkit has no name for.
constexpr std::array pool_attributes{
    115,  // MEMORY_POOLS_SUPPORTED
    119,  // MEMPOOL_SUPPORTED_HANDLE_TYPES
    142,  // HOST_NUMA_MEMORY_POOLS_SUPPORTED
    144,  // HOST_MEMORY_POOLS_SUPPORTED
};
constexpr std::array vmm_attributes{
    102,  // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    103,  // HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    104,  // HANDLE_TYPE_WIN32_HANDLE_SUPPORTED
    105,  // HANDLE_TYPE_WIN32_KMT_HANDLE_SUPPORTED
    107,  // GENERIC_COMPRESSION_SUPPORTED
    110,  // GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    112,  // SPARSE_CUDA_ARRAY_SUPPORTED
    121,  // DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED
    128,  // HANDLE_TYPE_FABRIC_SUPPORTED
    132,  // MULTICAST_SUPPORTED
    141,  // HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    143,  // HOST_NUMA_MULTINODE_IPC_SUPPORTED
    145,  // HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
};

// Each ends the sentence "the <name> profile has no ...".
constexpr std::string_view pools = "memory pools";
constexpr std::string_view memory_nodes = "graph memory nodes";
constexpr std::string_view vmm = "virtual memory management, and poolshim does not supply it";

bool is_masked(int attribute) {
  const auto among = [&](const auto& attributes) {
    return std::find(attributes.begin(), attributes.end(), attribute) != attributes.end();
  };
  return (!profile->has_pools && among(pool_attributes)) ||
         (!profile->has_vmm && among(vmm_attributes));
}

// Asks the driver first, so that a bad device or pointer gets the driver's own error.
CUresult masked_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const CUresult result = below.device_get_attribute(value, attribute, device);
  if (result == CUDA_SUCCESS && is_masked(attribute)) *value = 0;
  return result;
}

CUresult refusal(std::string_view call, std::string_view missing) {
  fmt::memory_buffer message;
  fmt::format_to(fmt::appender(message), "not supported (801): the emulated {} profile has no {}",
                 profile->name, missing);
  log::emulated(log::Obstacle::refused, call);
  log::warning(call, {message.data(), message.size()});
  return CUDA_ERROR_NOT_SUPPORTED;
}

template <auto Slot, const std::string_view& Missing, typename... Arguments>
CUresult refused(Arguments... /*arguments*/) {
  return refusal(log::call_name<Slot>, Missing);
}

template <const std::string_view& Missing, auto... Slots>
void refuse(Driver& table) {
  ((table.*Slots != nullptr ? void(table.*Slots = refused<Slots, Missing>) : void()), ...);
}

#if CUDA_VERSION >= 12030
bool is_memory_node(const CUgraphNodeParams* node) {
  return node != nullptr &&
         (node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || node->type == CU_GRAPH_NODE_TYPE_MEM_FREE);
}

// In both ABIs of cuGraphAddNode, the node's description comes last.
template <auto Slot, typename... Arguments>
CUresult add_other_nodes(Arguments... arguments) {
  const CUgraphNodeParams* node = std::get<sizeof...(Arguments) - 1>(std::tie(arguments...));
  if (is_memory_node(node)) return refusal(log::call_name<Slot>, memory_nodes);
  return (below.*Slot)(arguments...);
}
#endif

void remove_pools(Driver& table) {
  refuse<
      pools, &Driver::mem_alloc_async, &Driver::mem_alloc_from_pool_async, &Driver::mem_free_async,
      &Driver::device_get_default_mem_pool, &Driver::device_get_mem_pool,
      &Driver::device_set_mem_pool, &Driver::mem_pool_create, &Driver::mem_pool_destroy,
      &Driver::mem_pool_get_attribute, &Driver::mem_pool_set_attribute,
      &Driver::mem_pool_get_access, &Driver::mem_pool_set_access, &Driver::mem_pool_trim_to,
      &Driver::mem_pool_export_to_shareable_handle, &Driver::mem_pool_import_from_shareable_handle,
      &Driver::mem_pool_export_pointer, &Driver::mem_pool_import_pointer>(table);
#if CUDA_VERSION >= 13000
  refuse<pools, &Driver::mem_get_default_mem_pool, &Driver::mem_get_mem_pool,
         &Driver::mem_set_mem_pool>(table);
#endif
}

void remove_memory_nodes(Driver& table) {
  refuse<memory_nodes, &Driver::graph_add_mem_alloc_node, &Driver::graph_add_mem_free_node,
         &Driver::graph_mem_alloc_node_get_params, &Driver::graph_mem_free_node_get_params,
         &Driver::device_get_graph_mem_attribute, &Driver::device_set_graph_mem_attribute,
         &Driver::device_graph_mem_trim>(table);
#if CUDA_VERSION >= 12030
  if (table.graph_add_node != nullptr)
    table.graph_add_node = add_other_nodes<&Driver::graph_add_node>;
  if (table.graph_add_node_v2 != nullptr)
    table.graph_add_node_v2 = add_other_nodes<&Driver::graph_add_node_v2>;
#endif
}

void remove_vmm(Driver& table) {
  refuse<vmm, &Driver::mem_get_allocation_granularity, &Driver::mem_address_reserve,
         &Driver::mem_address_free, &Driver::mem_create, &Driver::mem_release, &Driver::mem_map,
         &Driver::mem_unmap, &Driver::mem_set_access, &Driver::mem_retain_allocation_handle>(table);
}

}  // namespace

Driver imitate(const Driver& real, const Options& options) {
  if (options.emulation.profile == nullptr) return real;
  below = real;
  profile = options.emulation.profile;

  Driver table = real;
  if (table.device_get_attribute != nullptr) table.device_get_attribute = masked_attribute;
  if (!profile->has_pools) {
    remove_pools(table);
    remove_memory_nodes(table);
  }
  if (!profile->has_vmm) remove_vmm(table);
  return table;
}

}  // namespace poolshim::emulate
