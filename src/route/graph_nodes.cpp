// Explicit memory nodes and the graph memory statistics, where the driver has neither.
#include <cstring>
#include <thread>

#include "log/log.hpp"
#include "pool/ranges.hpp"
#include "route/captures.hpp"
#include "route/hooks.hpp"
#include "route/pools.hpp"
#include "route/streams.hpp"

namespace poolshim::route {
namespace {

// Null if the driver should answer: it can, or the device is not one.
Device* device_without_nodes(int ordinal) {
  Device* device = nullptr;
  return find_device(ordinal, &device) == CUDA_SUCCESS && !has_memory_nodes(*device) ? device
                                                                                     : nullptr;
}

CUresult or_invalid(CUresult result) {
  return result == CUDA_ERROR_NOT_SUPPORTED ? CUDA_ERROR_INVALID_VALUE : result;
}

bool is_malformed(const CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                  std::size_t count) {
  return node == nullptr || graph == nullptr || (dependencies == nullptr && count > 0);
}

Device* device_to_serve(const CUmemPoolProps& properties) {
  return properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE
             ? device_without_nodes(properties.location.id)
             : nullptr;
}

CUresult add_alloc_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                        std::size_t count, CUDA_MEM_ALLOC_NODE_PARAMS* params) {
  Device* const device = params != nullptr ? device_to_serve(params->poolProps) : nullptr;
  if (device == nullptr) {
    return or_invalid(below.graph_add_mem_alloc_node(node, graph, dependencies, count, params));
  }
  if (is_malformed(node, graph, dependencies, count) || params->bytesize == 0 ||
      params->poolProps.allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      params->poolProps.handleTypes != CU_MEM_HANDLE_TYPE_NONE ||
      (params->accessDescs == nullptr && params->accessDescCount > 0)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::shared_ptr<Context> user;
  find_current_context(&user);
  return add_allocation_node({graph, {dependencies, count}}, *params, *device, user, node);
}

bool is_our_memory(Address address) { return ranges::owner_of(address).pool != nullptr; }

CUresult add_free_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                       std::size_t count, CUdeviceptr address) {
  if (!is_our_memory(address)) {
    return or_invalid(below.graph_add_mem_free_node(node, graph, dependencies, count, address));
  }
  if (is_malformed(node, graph, dependencies, count)) return CUDA_ERROR_INVALID_VALUE;
  return graph::add_free({graph, {dependencies, count}}, address, node);
}

std::optional<graph::Node> our_node(CUgraphNode node) {
  return graph::in_use() ? graph::describe(node) : std::nullopt;
}

CUresult node_get_type(CUgraphNode node, CUgraphNodeType* type) {
  const CUresult result = below.graph_node_get_type(node, type);
  if (result != CUDA_SUCCESS || *type != CU_GRAPH_NODE_TYPE_EMPTY) return result;
  if (const auto ours = our_node(node)) *type = ours->type;
  return result;
}

CUresult alloc_node_get_params(CUgraphNode node, CUDA_MEM_ALLOC_NODE_PARAMS* params) {
  const auto ours = our_node(node);
  if (!ours) return or_invalid(below.graph_mem_alloc_node_get_params(node, params));
  if (params == nullptr || ours->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *params = ours->params;
  return CUDA_SUCCESS;
}

CUresult free_node_get_params(CUgraphNode node, CUdeviceptr* address) {
  const auto ours = our_node(node);
  if (!ours) return or_invalid(below.graph_mem_free_node_get_params(node, address));
  if (address == nullptr || ours->type != CU_GRAPH_NODE_TYPE_MEM_FREE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *address = ours->params.dptr;
  return CUDA_SUCCESS;
}

// As a child it would be launched unseen, and nothing would track what it leaves live.
bool refuses_as_child(CUgraph child) {
  if (!graph::in_use() || !graph::has_memory_nodes(child)) return false;
  log::warning("cuGraphAddChildGraphNode", "a graph with memory nodes cannot be a child graph");
  return true;
}

CUresult add_child_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                        std::size_t count, CUgraph child) {
  if (refuses_as_child(child)) return CUDA_ERROR_NOT_SUPPORTED;
  return below.graph_add_child_graph_node(node, graph, dependencies, count, child);
}

#if CUDA_VERSION >= 12030
// None if the node is the driver's business.
std::optional<CUresult> add_if_ours(CUgraphNode* node, CUgraph graph,
                                    const CUgraphNode* dependencies, std::size_t count,
                                    CUgraphNodeParams* params) {
  if (params == nullptr) return std::nullopt;
  if (params->type == CU_GRAPH_NODE_TYPE_GRAPH && refuses_as_child(params->graph.graph)) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (params->type == CU_GRAPH_NODE_TYPE_MEM_FREE && is_our_memory(params->free.dptr)) {
    return add_free_node(node, graph, dependencies, count, params->free.dptr);
  }
  if (params->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC || !device_to_serve(params->alloc.poolProps)) {
    return std::nullopt;
  }
  const auto& given = params->alloc;
  CUDA_MEM_ALLOC_NODE_PARAMS plain{given.poolProps, given.accessDescs, given.accessDescCount,
                                   given.bytesize, 0};
  const CUresult result = add_alloc_node(node, graph, dependencies, count, &plain);
  params->alloc.dptr = plain.dptr;
  return result;
}

CUresult add_any_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                      std::size_t count, CUgraphNodeParams* params) {
  const auto result = add_if_ours(node, graph, dependencies, count, params);
  return result ? *result : below.graph_add_node(node, graph, dependencies, count, params);
}

// An edge into a memory node can only be a full dependency, so its data is of no account.
CUresult add_any_node_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                         const CUgraphEdgeData* edges, std::size_t count,
                         CUgraphNodeParams* params) {
  const auto result = add_if_ours(node, graph, dependencies, count, params);
  return result ? *result
                : below.graph_add_node_v2(node, graph, dependencies, edges, count, params);
}
#endif

CUresult get_statistic(CUdevice ordinal, CUgraphMem_attribute attribute, void* value) {
  Device* device = nullptr;
  if (const CUresult result = find_device(ordinal, &device)) return result;
  if (has_memory_nodes(*device)) {
    return below.device_get_graph_mem_attribute(ordinal, attribute, value);
  }
  graph::collect();
  const PoolUsage usage = graph_pool(*device)->usage();
  const std::array<cuuint64_t, 4> by_attribute{usage.used, usage.used_high, usage.reserved,
                                               usage.reserved_high};
  const auto index = static_cast<std::size_t>(attribute);
  if (value == nullptr || index >= by_attribute.size()) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(value, &by_attribute[index], sizeof(cuuint64_t));
  return CUDA_SUCCESS;
}

CUresult set_statistic(CUdevice ordinal, CUgraphMem_attribute attribute, void* value) {
  Device* device = nullptr;
  if (const CUresult result = find_device(ordinal, &device)) return result;
  if (has_memory_nodes(*device)) {
    return below.device_set_graph_mem_attribute(ordinal, attribute, value);
  }
  const std::shared_ptr<MemoryPool> pool = graph_pool(*device);
  switch (attribute) {
    case CU_GRAPH_MEM_ATTR_USED_MEM_HIGH:
      return pool->set_attribute(CU_MEMPOOL_ATTR_USED_MEM_HIGH, value);
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH:
      return pool->set_attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, value);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult trim(CUdevice ordinal) {
  Device* device = nullptr;
  if (const CUresult result = find_device(ordinal, &device)) return result;
  // The driver lets go of a destroyed graph on its own thread, a moment after the work is done.
  constexpr int most_pauses = 100;
  graph::collect();
  for (int pause = 0; pause < most_pauses && graph::expects_progress(); ++pause) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    graph::collect();
  }
  graph_pool(*device)->trim(0);
  return has_memory_nodes(*device) ? below.device_graph_mem_trim(ordinal) : CUDA_SUCCESS;
}

}  // namespace

void hook_graph_nodes(Driver& table) {
  table.graph_add_mem_alloc_node = add_alloc_node;
  table.graph_add_mem_free_node = add_free_node;
  table.graph_mem_alloc_node_get_params = alloc_node_get_params;
  table.graph_mem_free_node_get_params = free_node_get_params;
  table.device_get_graph_mem_attribute = get_statistic;
  table.device_set_graph_mem_attribute = set_statistic;
  table.device_graph_mem_trim = trim;
  wrap(table.graph_node_get_type, node_get_type);
  wrap(table.graph_add_child_graph_node, add_child_node);
#if CUDA_VERSION >= 12030
  wrap(table.graph_add_node, add_any_node);
  wrap(table.graph_add_node_v2, add_any_node_v2);
#endif
}

}  // namespace poolshim::route
