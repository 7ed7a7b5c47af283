// Builds, instantiates and launches graphs.
#include <map>
#include <utility>

#include "worker/world.hpp"

namespace differential {
namespace {

using Nodes = std::vector<CUgraphNode>;

// A phrase gives each graph it creates a new slot, so most steps mean the latest.
Graph& step_graph() {
  const bool latest = !world.graphs.all.empty() && !one_in(4);
  return world.graphs.find(latest ? world.graphs.all.back().slot : step.slot);
}

Named<CUgraphExec> named(const Executable& executable) {
  return {executable.handle, fmt::format("x{}", executable.slot),
          fmt::format("{}{}",
                      has_memory_nodes(executable.plan) ? "executable with memory nodes"
                                                        : "plain executable",
                      executable.plan.refused_a_free ? " that refused a free node" : "")};
}

Nodes nodes_of(const Graph& graph) {
  Nodes nodes(256);
  std::size_t count = nodes.size();
  MUST(cuGraphGetNodes, named(graph), nodes.data(), &count);
  journal.answer("nodes", count);
  nodes.resize(count);
  return nodes;
}

const CUgraphNode* first_of(const Nodes& nodes) { return nodes.empty() ? nullptr : nodes.data(); }

void add_any_node(const Graph& graph, const Nodes& after, const Named<CUgraphNodeParams*>& params) {
  CUgraphNode node = nullptr;
  need(one_in(2) ? TRY(cuGraphAddNode, &node, named(graph), first_of(after), after.size(), params)
                 : TRY(cuGraphAddNode_v2, &node, named(graph), first_of(after), nullptr,
                       after.size(), params));
}

// A launch may touch a block only between its allocation and its free.
bool is_safe_to_launch(const Graph& plan) {
  std::map<const Block*, bool> live;
  for (const Action& action : plan.actions) {
    bool& is_allocated = live.try_emplace(action.block, action.block->live).first->second;
    if (action.what != Action::allocate && !is_allocated) return false;
    if (action.block->kind == Kind::pageable) return false;  // It was registered when captured.
    is_allocated = action.what != Action::release;
  }
  return plan.launchable;
}

std::uint64_t graph_statistic(CUgraphMem_attribute which) {
  std::uint64_t value = 0;
  MUST(cuDeviceGetGraphMemAttribute, 0, which, &value);
  return value;
}

}  // namespace

namespace steps {

void create_graph() {
  Graph graph;
  MUST(cuGraphCreate, into(graph.handle, 'g'), 0);
  world.graphs.put(step.slot, graph);
}

void add_allocation() {
  Graph& graph = step_graph();
  const Nodes after = one_in(3) ? Nodes{} : nodes_of(graph);
  CUDA_MEM_ALLOC_NODE_PARAMS params{};
  const bool managed = one_in(40);
  params.poolProps.allocType =
      managed ? CU_MEM_ALLOCATION_TYPE_MANAGED : CU_MEM_ALLOCATION_TYPE_PINNED;
  params.poolProps.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  params.bytesize = choose_size();
  const std::string text = fmt::format("{{&b{}, {}}}", step.slot, params.bytesize);
  const std::string kind = managed ? "managed type" : "";
  if (one_in(3)) {
    CUgraphNodeParams any{};
    any.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC;
    any.alloc = {params.poolProps, nullptr, 0, params.bytesize, 0};
    add_any_node(graph, after, {&any, "allocation " + text, kind});
    params.dptr = any.alloc.dptr;
  } else {
    CUgraphNode node = nullptr;
    MUST(cuGraphAddMemAllocNode, &node, named(graph), first_of(after), after.size(),
         Named{&params, text, kind});
  }
  Block& block = add_block({Kind::graph, params.dptr, params.bytesize, nullptr, &graph, false});
  graph.actions.push_back({Action::allocate, &block});
}

void add_memset() {
  Graph& graph = step_graph();
  Block& block = world.blocks.find(
      step.slot, [&](Block& b) { return !b.on_host() && (b.live || b.home == &graph); });
  const Nodes after = nodes_of(graph);
  const CUDA_MEMSET_NODE_PARAMS params{block.address, 0, choose(256), 1, block.size, 1};
  CUgraphNode node = nullptr;
  MUST(cuGraphAddMemsetNode, &node, named(graph), first_of(after), after.size(),
       Named{&params, at(block).text, at(block).kind}, primary.handle);
  graph.actions.push_back({Action::fill, &block});
}

void add_free() {
  Graph& graph = step_graph();
  const bool any_kind = one_in(8);
  Block& block = world.blocks.find(step.slot, [&](Block& b) { return any_kind || b.home; });
  const bool unordered = one_in(8);
  const Nodes after = unordered ? Nodes{} : nodes_of(graph);
  Named<CUdeviceptr> address = at(block);
  if (block.home && block.home != &graph) address.kind += " of another graph";
  if (unordered) address.kind += ", unordered";
  const bool had_refused = std::exchange(graph.refused_a_free, true);
  if (one_in(3)) {
    CUgraphNodeParams any{};
    any.type = CU_GRAPH_NODE_TYPE_MEM_FREE;
    any.free.dptr = address;
    add_any_node(graph, after, {&any, "free " + address.text, address.kind});
  } else {
    CUgraphNode node = nullptr;
    MUST(cuGraphAddMemFreeNode, &node, named(graph), first_of(after), after.size(), address);
  }
  graph.refused_a_free = had_refused;
  graph.actions.push_back({Action::release, &block});
  graph.launchable &= !unordered;
  block.forgotten |= block.home == &graph;  // A later block of this graph may get its address.
}

void add_child() {
  Graph& graph = step_graph();
  Graph& child = world.graphs.find(choose(slot_count), [&](Graph& g) { return &g != &graph; });
  const Nodes after = nodes_of(graph);
  const bool moves = one_in(2);
  const std::string kind = (moves ? "moved child " : "cloned child ") + named(child).kind;
  if (moves || one_in(2)) {
    CUgraphNodeParams any{};
    any.type = CU_GRAPH_NODE_TYPE_GRAPH;
    any.graph = {child.handle, CUgraphChildGraphNodeOwnership(moves)};
    add_any_node(graph, after, {&any, (moves ? "move " : "clone ") + named(child).text, kind});
  } else {
    CUgraphNode node = nullptr;
    MUST(cuGraphAddChildGraphNode, &node, named(graph), first_of(after), after.size(),
         Named{child.handle, named(child).text, kind});
  }
  graph.actions.insert(graph.actions.end(), child.actions.begin(), child.actions.end());
  graph.launchable &= child.launchable;
  graph.refused_a_free |= child.refused_a_free;
  if (!moves) return;
  child.handle = nullptr;
  for (Block& block : world.blocks.all) {
    if (block.home == &child) block.home = &graph;
  }
}

void inspect_node() {
  const Graph& graph = step_graph();
  const Nodes nodes = nodes_of(graph);
  need(!nodes.empty());
  const unsigned index = choose(nodes.size());
  const Named<CUgraphNode> node{nodes[index], fmt::format("g{}.{}", graph.slot, index)};
  CUgraphNodeType type{};
  if (TRY(cuGraphNodeGetType, node, &type)) journal.answer("type", static_cast<int>(type));
  const auto is_known = [&](CUdeviceptr address, std::size_t size) {
    for (const Action& action : graph.actions) {
      if (action.block->address == address && (!size || action.block->size == size)) return true;
    }
    return false;
  };
  CUDA_MEM_ALLOC_NODE_PARAMS params{};
  if (TRY(cuGraphMemAllocNodeGetParams, node, &params)) {
    journal.answer("known", is_known(params.dptr, params.bytesize));
    journal.answer("type", static_cast<int>(params.poolProps.allocType));
    journal.answer("location", static_cast<int>(params.poolProps.location.type));
  }
  MUST(cuGraphMemFreeNodeGetParams, node, &params.dptr);
  journal.answer("known", is_known(params.dptr, 0));
}

// Tries to change a memory node, or to give a child node a graph with some. All of it is refused.
void change_node() {
  const Executable& executable = world.executables.find(step.slot);
  const Graph& graph = *executable.source;
  need(graph.handle != nullptr && graph.actions.size() == executable.plan.actions.size() &&
       graph.launchable);
  const Nodes nodes = nodes_of(graph);
  need(!nodes.empty());
  CUgraphNode node = nodes[choose(nodes.size())];
  CUgraphNodeParams params{};
  MUST(cuGraphNodeGetType, node, &params.type);
  if (params.type == CU_GRAPH_NODE_TYPE_GRAPH) {
    const Graph& other = world.graphs.find(step.slot, has_memory_nodes);
    need(&other != &graph);
    params.graph.graph = other.handle;
    CALL(cuGraphExecChildGraphNodeSetParams, named(executable), node, named(other));
    CALL(cuGraphNodeSetParams, node, labelled(&params, "child node"));
  } else if (params.type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
    CALL(cuGraphNodeSetParams, node, labelled(&params, "allocation node"));
    CALL(cuGraphExecNodeSetParams, named(executable), node, labelled(&params, "allocation node"));
  }
}

void remove_part() {
  Graph& graph = step_graph();
  const Nodes nodes = nodes_of(graph);
  need(!nodes.empty());
  const CUgraphNode* const from = &nodes.front();
  const CUgraphNode* const to = &nodes.back();
  // With one node there is no edge to remove, which is refused.
  switch (choose(3)) {
    case 0:
      MUST(cuGraphDestroyNode, Named{*to, named(graph).text + ".last", named(graph).kind});
      break;
    case 1: MUST(cuGraphRemoveDependencies, named(graph), from, to, 1); break;
    default: MUST(cuGraphRemoveDependencies_v2, named(graph), from, to, nullptr, 1);
  }
  graph.launchable = false;
}

void clone_graph() {
  const Graph& original = step_graph();
  Graph clone{nullptr, original.actions, original.launchable};
  MUST(cuGraphClone, into(clone.handle, 'g'), named(original));
  world.graphs.put(step.slot, clone);
}

void destroy_graph() {
  Graph& graph = step_graph();
  MUST(cuGraphDestroy, named(graph));
  graph.handle = nullptr;
}

void instantiate() {
  Graph& graph = step_graph();
  // A memset node whose block is gone names an address that may or may not be in use again.
  for (const Action& action : graph.actions) need(has_address(*action.block));
  const Named<CUgraph> source = named(graph);
  CUgraphExec handle = nullptr;
  const auto out = into(handle, 'x');
  CUDA_GRAPH_INSTANTIATE_PARAMS params{};
  params.flags = one_in(2) ? CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH : 0;
  forget_freed_blocks();
  switch (choose(6)) {
    case 0: MUST(cuGraphInstantiate, out, source, nullptr, nullptr, 0); break;
    case 1: MUST(cuGraphInstantiate_v2, out, source, nullptr, nullptr, 0); break;
    case 2:
      MUST(cuGraphInstantiateWithParams, out, source,
           Named{&params, fmt::format("{{flags {}}}", params.flags)});
      break;
    default: MUST(cuGraphInstantiateWithFlags, out, source, params.flags);
  }
  world.executables.put(step.slot, {handle, &graph, graph});
}

void update() {
  Executable& executable = world.executables.find(step.slot);
  Graph& graph = step_graph();
  need(is_safe_to_launch(graph));
  // What the driver then makes of the old graph's live blocks changes from run to run.
  for (const Action& action : executable.plan.actions) {
    need(action.what != Action::allocate || !action.block->live);
  }
  Named<CUgraph> source = named(graph);
  if (&graph != executable.source) source.kind = "another " + source.kind;
  CUgraphExecUpdateResultInfo info{};
  const bool updated =
      one_in(2) ? TRY(cuGraphExecUpdate, named(executable), source, &info.errorNode, &info.result)
                : TRY(cuGraphExecUpdate_v2, named(executable), source, &info);
  journal.answer("result", static_cast<int>(info.result));
  executable.plan.launchable = false;  // A failed update may have been made in part.
  need(updated);
  executable.source = &graph;
  executable.plan = graph;
}

void launch() {
  const Executable& executable = world.executables.find(step.slot);
  need(is_safe_to_launch(executable.plan) && !capturing(step.stream));
  Named<CUgraphExec> handle = named(executable);
  bool has_unfreed = false;
  for (const Action& action : executable.plan.actions) {
    use(*action.block, step.stream);
    has_unfreed |= action.what == Action::allocate && action.block->live;
  }
  if (has_unfreed) handle.kind += ", block not freed";
  forget_freed_blocks();
  if (one_in(6)) CALL(cuGraphUpload, handle, on(step.stream));
  MUST(cuGraphLaunch, handle, on(step.stream));
  for (const Action& action : executable.plan.actions) apply(action);
}

void destroy_executable() {
  Executable& executable = world.executables.find(step.slot);
  MUST(cuGraphExecDestroy, named(executable));
  executable.handle = nullptr;
}

// How much is set aside, and when, is the allocator's policy.
void graph_memory() {
  std::uint64_t live = 0;
  for (const Block& block : world.blocks.all) live += block.live && block.home ? block.size : 0;
  const std::uint64_t used = graph_statistic(CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT);
  journal.answer("covers_live", used >= live);
  const std::uint64_t reserved = graph_statistic(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT);
  journal.answer("covers_used", reserved >= used);
  journal.answer("covers_live", graph_statistic(CU_GRAPH_MEM_ATTR_USED_MEM_HIGH) >= live);
}

void trim_graph_memory() {
  if (one_in(2)) CALL(cuDeviceGraphMemTrim, 0);
  const int which = choose(4);
  std::uint64_t value = one_in(4);
  CALL(cuDeviceSetGraphMemAttribute, 0,
       labelled(CUgraphMem_attribute(which), fmt::format("attribute {}", which)),
       labelled(&value, fmt::format("&{}", value)));
}

}  // namespace steps
}  // namespace differential
