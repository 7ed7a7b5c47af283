#include "graph/graph_memory.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <unordered_map>

#include "pool/immortal.hpp"
#include "pool/marker.hpp"

namespace poolshim::graph {
namespace {

struct Allocation {
  enum class FreedBy { nobody, own_graph, another_graph };

  std::shared_ptr<Storage> storage;
  std::uint64_t graph_id = 0;
  FreedBy freed_by = FreedBy::nobody;
};
using Allocations = std::vector<std::shared_ptr<Allocation>>;

struct Graph {
  std::uint64_t id = 0;
  Allocations allocations;
  Allocations foreign_frees;
  std::vector<CUgraphNode> nodes;
  std::map<std::uint64_t, std::multimap<std::size_t, std::shared_ptr<Storage>>> freed_by_stream;
  CUgraphExec executable = nullptr;
  bool destroyed = false;
};

// What a launch does, as of the instantiation or the last update.
struct Executable {
  std::shared_ptr<Graph> graph;
  Allocations leaves_live;
  Allocations frees;
  bool auto_free = false;
};

struct NodeRecord {
  Node node;
  std::vector<CUmemAccessDesc> access;
};

// A free on a stream, which holds the block until the stream gets there.
struct QueuedFree {
  std::shared_ptr<Allocation> allocation;
  Marker marker;
};

struct State {
  std::mutex mutex;
  std::uint64_t graphs_seen = 0;
  std::unordered_map<CUgraph, std::shared_ptr<Graph>> graphs;
  std::unordered_map<CUgraphExec, Executable> executables;
  std::unordered_map<CUgraphNode, NodeRecord> nodes;
  std::unordered_map<Address, std::weak_ptr<Allocation>> latest;  // For free nodes to find.
  std::unordered_map<Address, std::shared_ptr<Allocation>> live;
  std::list<QueuedFree> queued;
  std::vector<std::weak_ptr<Graph>> abandoned;  // By the program, but not yet by the driver.
};

// The user object. Its destructor runs on a thread of the driver that must not block or call CUDA,
// so it only joins a list.
struct Keeper {
  std::shared_ptr<Graph> graph;
  Keeper* next = nullptr;
};

constinit std::atomic<Keeper*> released_keepers{nullptr};
constinit std::atomic<bool> used{false};

void release_keeper(void* object) {
  auto* const keeper = static_cast<Keeper*>(object);
  keeper->next = released_keepers.load();
  while (!released_keepers.compare_exchange_weak(keeper->next, keeper)) {
  }
}

State& state() { return immortal<State>(); }

template <class Map>
auto* find_in(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found != map.end() ? &found->second : nullptr;
}

// Adds the empty node, and the user object if it is the graph's first.
CUresult add_node(const Place& place, const Node& description, CUgraphNode* node, Graph** graph) {
  if (!state().graphs.contains(place.graph)) {
    auto record = std::make_shared<Graph>();
    record->id = ++state().graphs_seen;
    auto keeper = std::make_unique<Keeper>(Keeper{record});
    CUuserObject object = nullptr;
    if (const CUresult result = below.user_object_create(&object, keeper.get(), release_keeper, 1,
                                                         CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)) {
      return result;
    }
    std::ignore = keeper.release();
    used = true;
    if (const CUresult result =
            below.graph_retain_user_object(place.graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
      below.user_object_release(object, 1);
      return result;
    }
    state().graphs.emplace(place.graph, std::move(record));
  }
  if (const CUresult result = below.graph_add_empty_node(
          node, place.graph, place.dependencies.data(), place.dependencies.size())) {
    return result;
  }
  *graph = state().graphs.at(place.graph).get();
  (*graph)->nodes.push_back(*node);
  const CUmemAccessDesc* const access = description.params.accessDescs;
  NodeRecord& record = state().nodes[*node];
  record = {description, {access, access + description.params.accessDescCount}};
  record.node.params.accessDescs = record.access.empty() ? nullptr : record.access.data();
  return CUDA_SUCCESS;
}

// Without this a graph would hold the sum of all its temporaries.
std::shared_ptr<Storage> take_freed(const Place& place, const CUDA_MEM_ALLOC_NODE_PARAMS& params) {
  const std::lock_guard lock(state().mutex);
  const auto* const graph = find_in(state().graphs, place.graph);
  auto* const freed = graph ? find_in((*graph)->freed_by_stream, place.stream_id) : nullptr;
  if (freed == nullptr) return nullptr;
  for (auto each = freed->lower_bound(params.bytesize);
       each != freed->end() && each->first / 2 <= params.bytesize; ++each) {
    if (each->second->pool->settings().device == params.poolProps.location.id) {
      return std::move(freed->extract(each).mapped());
    }
  }
  return nullptr;
}

void note_if_abandoned(const std::shared_ptr<Graph>& graph) {
  if (graph->destroyed && graph->executable == nullptr) state().abandoned.push_back(graph);
}

void unbind(Executable& executable) {
  if (executable.graph == nullptr) return;
  executable.graph->executable = nullptr;
  note_if_abandoned(executable.graph);
  executable = {.graph = {}, .leaves_live = {}, .frees = {}, .auto_free = executable.auto_free};
}

void bind(CUgraphExec handle, Executable& executable, const std::shared_ptr<Graph>& graph) {
  graph->executable = handle;
  executable.graph = graph;
  executable.frees = graph->foreign_frees;
  for (const auto& allocation : graph->allocations) {
    if (allocation->freed_by != Allocation::FreedBy::own_graph) {
      executable.leaves_live.push_back(allocation);
    }
  }
}

bool is_live(const std::shared_ptr<Allocation>& allocation) {
  return state().live.contains(allocation->storage->address);
}

}  // namespace

bool in_use() { return used; }

CUresult add_allocation(const Place& place, CUDA_MEM_ALLOC_NODE_PARAMS& params,
                        const Supplier& supply, CUgraphNode* node) {
  std::shared_ptr<Storage> storage = take_freed(place, params);
  if (storage == nullptr) {
    collect();
    if (const CUresult result = supply(&storage)) return result;
  }
  Node description{CU_GRAPH_NODE_TYPE_MEM_ALLOC, params};
  description.params.dptr = storage->address;

  const std::lock_guard lock(state().mutex);
  Graph* graph = nullptr;
  if (const CUresult result = add_node(place, description, node, &graph)) return result;
  params.dptr = storage->address;
  graph->allocations.push_back(
      std::make_shared<Allocation>(Allocation{std::move(storage), graph->id}));
  state().latest[params.dptr] = graph->allocations.back();
  return CUDA_SUCCESS;
}

CUresult add_free(const Place& place, Address address, CUgraphNode* node) {
  using FreedBy = Allocation::FreedBy;
  const std::lock_guard lock(state().mutex);
  const auto* const latest = find_in(state().latest, address);
  const std::shared_ptr<Allocation> allocation = latest != nullptr ? latest->lock() : nullptr;
  if (allocation == nullptr || allocation->freed_by == FreedBy::own_graph) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto* const known = find_in(state().graphs, place.graph);
  const bool own = known != nullptr && (*known)->id == allocation->graph_id;
  if (own ? allocation->freed_by != FreedBy::nobody
          : known != nullptr && std::ranges::count((*known)->foreign_frees, allocation) > 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }

  Node description{CU_GRAPH_NODE_TYPE_MEM_FREE, {}};
  description.params.dptr = address;
  Graph* graph = nullptr;
  if (const CUresult result = add_node(place, description, node, &graph)) return result;
  allocation->freed_by = own ? FreedBy::own_graph : FreedBy::another_graph;
  if (!own) {
    graph->foreign_frees.push_back(allocation);
  } else if (place.stream_id != 0 && graph->executable == nullptr && !is_live(allocation)) {
    graph->freed_by_stream[place.stream_id].emplace(allocation->storage->bytes,
                                                    allocation->storage);
  }
  return CUDA_SUCCESS;
}

void forget_order(CUgraph graph) {
  const std::lock_guard lock(state().mutex);
  if (const auto* known = find_in(state().graphs, graph)) (*known)->freed_by_stream.clear();
}

std::optional<Node> describe(CUgraphNode node) {
  const std::lock_guard lock(state().mutex);
  const NodeRecord* const record = find_in(state().nodes, node);
  return record != nullptr ? std::optional(record->node) : std::nullopt;
}

bool has_memory_nodes(CUgraph graph) {
  const std::lock_guard lock(state().mutex);
  const auto* const known = find_in(state().graphs, graph);
  return known != nullptr && !(*known)->nodes.empty();
}

// The driver cannot say which graph a node is in, so each of ours is searched.
bool shares_graph_with_memory(CUgraphNode node) {
  const std::lock_guard lock(state().mutex);
  return std::ranges::any_of(state().graphs, [&](const auto& entry) {
    std::size_t count = 0;
    below.graph_get_nodes(entry.first, nullptr, &count);
    std::vector<CUgraphNode> nodes(count);
    below.graph_get_nodes(entry.first, nodes.data(), &count);
    return !entry.second->nodes.empty() && std::ranges::count(nodes, node) > 0;
  });
}

void graph_destroyed(CUgraph graph) {
  const std::lock_guard lock(state().mutex);
  const auto entry = state().graphs.extract(graph);
  if (entry.empty()) return;
  for (CUgraphNode node : entry.mapped()->nodes) state().nodes.erase(node);
  entry.mapped()->destroyed = true;
  note_if_abandoned(entry.mapped());
}

bool is_instantiated(CUgraph graph, CUgraphExec other_than) {
  const std::lock_guard lock(state().mutex);
  const auto* const known = find_in(state().graphs, graph);
  return known != nullptr && (*known)->executable != nullptr && (*known)->executable != other_than;
}

void instantiated(CUgraphExec executable, CUgraph graph, bool auto_free) {
  const std::lock_guard lock(state().mutex);
  const auto* const known = find_in(state().graphs, graph);
  if (known == nullptr) return;
  Executable& record = state().executables[executable];
  record.auto_free = auto_free;
  bind(executable, record, *known);
}

void updated(CUgraphExec executable, CUgraph graph) {
  const std::lock_guard lock(state().mutex);
  if (Executable* record = find_in(state().executables, executable)) unbind(*record);
  if (const auto* known = find_in(state().graphs, graph)) {
    bind(executable, state().executables[executable], *known);
  }
}

void executable_destroyed(CUgraphExec executable) {
  const std::lock_guard lock(state().mutex);
  if (auto entry = state().executables.extract(executable)) unbind(entry.mapped());
}

CUresult launch(CUgraphExec executable, CUstream stream) {
  std::unique_lock lock(state().mutex);
  const Executable* const known = find_in(state().executables, executable);
  const Executable effects = known != nullptr ? *known : Executable{};
  if ((!effects.auto_free && std::ranges::any_of(effects.leaves_live, is_live)) ||
      !std::ranges::all_of(effects.frees, is_live)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  lock.unlock();
  if (const CUresult result = below.graph_launch(executable, stream)) return result;
  lock.lock();
  for (const auto& each : effects.leaves_live) state().live[each->storage->address] = each;
  for (const auto& each : effects.frees) state().live.erase(each->storage->address);
  return CUDA_SUCCESS;
}

CUresult free(Address address, const Stream* stream) {
  std::unique_lock lock(state().mutex);
  auto entry = state().live.extract(address);
  if (entry.empty()) return CUDA_ERROR_INVALID_VALUE;
  if (stream == nullptr) return CUDA_SUCCESS;
  lock.unlock();

  collect();
  Marker marker;
  const CUresult result = marker.record(*stream);
  lock.lock();
  if (result == CUDA_SUCCESS) {
    state().queued.push_back({std::move(entry.mapped()), std::move(marker)});
  } else {
    state().live.insert(std::move(entry));
  }
  return result;
}

std::vector<Address> forget(const Context& context) {
  const std::lock_guard lock(state().mutex);
  std::vector<Address> lost;
  for (const auto& [address, allocation] : state().live) {
    if (allocation->storage->pool->context() == &context) lost.push_back(address);
  }
  for (const Address address : lost) state().live.erase(address);
  return lost;
}

void collect() {
  if (!used) return;
  const RelaxedCapture relaxed;
  const std::lock_guard lock(state().mutex);
  state().queued.remove_if([](QueuedFree& entry) { return entry.marker.has_passed(); });
  Keeper* keeper = released_keepers.exchange(nullptr);
  if (keeper == nullptr) return;
  while (keeper != nullptr) {
    const std::unique_ptr<Keeper> released(std::exchange(keeper, keeper->next));
  }
  std::erase_if(state().abandoned, [](const auto& graph) { return graph.expired(); });
  std::erase_if(state().latest, [](const auto& entry) { return entry.second.expired(); });
}

bool expects_progress() {
  if (!used) return false;
  const std::lock_guard lock(state().mutex);
  return !state().queued.empty() ||
         std::ranges::any_of(state().abandoned, [](const auto& graph) { return !graph.expired(); });
}

}  // namespace poolshim::graph
