// Executable graphs, and the memory that their launches allocate.
#include <algorithm>
#include <unordered_map>

#include "graph.hpp"
#include "history.hpp"

namespace sim {
namespace {

struct Executable {
  std::shared_ptr<const Plan> plan;
  bool auto_free = false;
  Clock last_launch = {};
};

struct GraphMemory {
  std::size_t used = 0;
  std::size_t used_high = 0;
  std::size_t reserved = 0;
  std::size_t reserved_high = 0;
};

auto& executables = *new std::unordered_map<CUgraphExec, Executable>;
auto& graph_memory = *new std::map<CUdevice, GraphMemory>;

Executable& executable_from(CUgraphExec handle) {
  const auto found = executables.find(handle);
  require(found != executables.end());
  return found->second;
}

GraphMemory& memory_of(CUdevice device) {
  require(device_at(device).has_pools, CUDA_ERROR_NOT_SUPPORTED);
  return graph_memory[device];
}

void set_reserved(CUdevice device, std::size_t bytes) {
  GraphMemory& memory = memory_of(device);
  bytes = round_up(bytes, granularity);
  require(bytes <= memory.reserved || device_at(device).has_room(bytes - memory.reserved),
          CUDA_ERROR_OUT_OF_MEMORY);
  device_at(device).used += bytes - memory.reserved;
  memory.reserved = bytes;
  memory.reserved_high = std::max(memory.reserved_high, bytes);
  memory.used_high = std::max(memory.used_high, bytes);
}

Region& region_of(const GraphBlock& block) { return *region_containing(block.params.dptr); }

void flatten(const Plan& plan, std::vector<const Work*>& all) {
  for (const Plan::Step& step : plan.steps) {
    all.push_back(&step.work);
    if (step.work.child) flatten(*step.work.child, all);
  }
}

// Refuses a launch that could not run to its end, before any of it is queued.
void reserve_for(const Executable& executable) {
  std::map<CUdeviceptr, bool> allocated;
  std::map<CUdevice, std::size_t> used;
  std::map<CUdevice, std::size_t> peaks;
  std::vector<const Work*> all;
  flatten(*executable.plan, all);
  for (const Work* each : all) {
    const Work& work = *each;
    if (!work.allocated && !work.freed) continue;
    const Region& region =
        required(region_containing(work.allocated ? work.allocated->params.dptr : work.freed));
    require(region.kind == Kind::graph);
    bool& live = allocated.try_emplace(region.base, region.mapped).first->second;
    const GraphMemory& memory = memory_of(region.device);
    std::size_t& bytes = used.try_emplace(region.device, memory.used).first->second;
    require(work.allocated ? !live || executable.auto_free : live);
    if (live) bytes -= region.storage->size();
    live = work.allocated != nullptr;
    if (live) bytes += region.storage->size();
    peaks[region.device] = std::max(peaks[region.device], bytes);
  }
  for (const auto& [device, bytes] : peaks) {
    if (bytes > memory_of(device).reserved) set_reserved(device, bytes);
  }
}

void allocate(Timeline& timeline, const Work& work) {
  Region& region = region_of(*work.allocated);
  if (!region.mapped) {
    GraphMemory& memory = memory_of(region.device);
    memory.used += region.storage->size();
    region.mapped = true;
  }
  record_access(timeline, work.call, region.base, region.size, true);
}

// Spreads a graph over as many timelines as it has parallel branches, so that the checker sees
// exactly the graph's edges.
class Launch {
 public:
  Launch(Context& context, Timeline& stream) : context_(context), lanes_{&stream} {}

  ~Launch() {
    for (std::size_t i = 1; i < lanes_.size(); ++i) lanes_[i]->retired = true;
  }

  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  // Returns the clock of the whole plan.
  Clock run(const Plan& plan, const Clock& start) {
    objects.insert(objects.end(), plan.objects.begin(), plan.objects.end());
    std::vector<Clock> clocks;
    Clock end = start;
    for (const Plan::Step& step : plan.steps) {
      Clock before = start;
      for (const std::size_t index : step.after) before.join(clocks[index]);
      clocks.push_back(step.work.child ? run(*step.work.child, before) : run(step.work, before));
      end.join(clocks.back());
    }
    return end;
  }

  std::vector<std::shared_ptr<UserObject>> objects;

 private:
  Clock run(const Work& work, const Clock& before) {
    Timeline& lane = lane_after(before);
    follow(lane, before);
    if (work.allocated) allocate(lane, work);
    if (work.freed) {
      Region& region = region_at(work.freed);
      check_release(lane.clock, region.base, region.size);
      free_graph_block(region);
    }
    issue(lane, context_, work);
    return lane.clock;
  }

  Timeline& lane_after(const Clock& before) {
    for (Timeline* lane : lanes_) {
      if (before.covers({lane, lane->issued})) return *lane;
    }
    return *lanes_.emplace_back(&context_.timelines.create(lanes_.front()->stream_id, false));
  }

  Context& context_;
  std::vector<Timeline*> lanes_;
};

// A graph with memory nodes has one executable at a time.
std::shared_ptr<const Plan> instantiate(CUgraph handle, const Plan* replaced = nullptr) {
  Graph& graph = graph_from(handle);
  require(!graph.capturing, CUDA_ERROR_ILLEGAL_STATE);
  require(!graph.is_child, replaced ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_NOT_SUPPORTED);
  const Plan* existing = graph.instance.lock().get();
  require(!existing || existing == replaced, CUDA_ERROR_NOT_SUPPORTED);
  return plan_of(graph);
}

void note_instance(Graph& graph, const std::shared_ptr<const Plan>& plan) {
  if (has_memory_nodes(graph)) graph.instance = plan;
  for (const Plan::Step& step : plan->steps) {
    if (step.work.allocated) step.work.allocated->has_left_its_graph = true;
  }
}

CUgraphExecUpdateResult compare(const Plan& before, const Plan& after) {
  if (before.steps.size() != after.steps.size()) return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
  for (std::size_t i = 0; i < before.steps.size(); ++i) {
    const Plan::Step& old_step = before.steps[i];
    const Plan::Step& new_step = after.steps[i];
    if (old_step.after != new_step.after) return CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    if (old_step.work.type != new_step.work.type) {
      return CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
    }
    if (!old_step.work.child) continue;
    if (const auto result = compare(*old_step.work.child, *new_step.work.child)) return result;
  }
  return CU_GRAPH_EXEC_UPDATE_SUCCESS;
}

}  // namespace

GraphBlock::GraphBlock(const CUDA_MEM_ALLOC_NODE_PARAMS& requested) : params(requested) {
  const CUmemPoolProps& props = params.poolProps;
  require(props.location.type != CU_MEM_LOCATION_TYPE_HOST &&
              props.location.type != CU_MEM_LOCATION_TYPE_HOST_NUMA,
          CUDA_ERROR_NOT_SUPPORTED);
  require(props.location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  const CUdevice device = props.location.id;
  memory_of(device);
  constexpr int managed = 2;  // Older headers do not name it.
  require(props.allocType == CU_MEM_ALLOCATION_TYPE_PINNED || props.allocType == managed);
  require(params.bytesize > 0);
  require(props.handleTypes == CU_MEM_HANDLE_TYPE_NONE, CUDA_ERROR_NOT_SUPPORTED);
  auto list = std::make_shared<AccessList>();
  list->apply(params.accessDescs, params.accessDescCount, device);
  list->set(device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  access.assign(params.accessDescs, params.accessDescs + params.accessDescCount);
  params.accessDescs = access.data();
  auto storage = std::make_shared<Storage>(params.bytesize);
  params.dptr = storage->base();
  add_region({.kind = Kind::graph,
              .base = params.dptr,
              .size = params.bytesize,
              .storage = storage,
              .device = device,
              .mapped = false,
              .access = list});
}

GraphBlock::~GraphBlock() {
  if (const Region& region = region_of(*this); !region.mapped) remove_region(region);
}

void free_graph_block(Region& region) {
  memory_of(region.device).used -= region.storage->size();
  region.mapped = false;
  region.sync_memops = false;
  forget_accesses(region.base, region.size);
  if (region.graph_block.expired()) remove_region(region);
}

Work allocation_work(CUDA_MEM_ALLOC_NODE_PARAMS& params) {
  auto block = std::make_shared<GraphBlock>(params);
  region_of(*block).graph_block = block;
  params.dptr = block->params.dptr;
  return {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC, .allocated = block};
}

Work free_work(CUdeviceptr address) {
  const std::vector<Device>& devices = process().devices;
  require(std::any_of(devices.begin(), devices.end(),
                      [](const Device& device) { return device.has_pools; }),
          CUDA_ERROR_NOT_SUPPORTED);
  const Region& region = required(region_containing(address));
  require(region.kind == Kind::graph && region.base == address);
  return {.type = CU_GRAPH_NODE_TYPE_MEM_FREE, .freed = address};
}

void instantiate_with_flags(CUgraphExec* handle, CUgraph graph, unsigned long long flags) {
  CUgraphExec& out = required(handle);
  current_context();
  forbid_strict_captures();
  require(flags < 2 * CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
  const std::shared_ptr<const Plan> plan = instantiate(graph);
  note_instance(graph_from(graph), plan);
  out = next_handle<CUgraphExec>();
  executables[out] = {plan, (flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0};
}

void instantiate_with_log(CUgraphExec* handle, CUgraph graph, CUgraphNode* error_node, char* log,
                          std::size_t log_size) {
  if (error_node) *error_node = nullptr;
  if (log && log_size > 0) *log = '\0';
  instantiate_with_flags(handle, graph, 0);
}

void instantiate_with_params(CUgraphExec* handle, CUgraph graph,
                             CUDA_GRAPH_INSTANTIATE_PARAMS* params) {
  required(params).hErrNode_out = nullptr;
  params->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
  instantiate_with_flags(handle, graph, params->flags);
  params->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
}

void exec_update_v1(CUgraphExec handle, CUgraph graph, CUgraphNode* error_node,
                    CUgraphExecUpdateResult* result) {
  if (error_node) *error_node = nullptr;
  required(result) = CU_GRAPH_EXEC_UPDATE_ERROR;
  Executable& executable = executable_from(handle);
  if (!graph_from(graph).is_child) *result = {};
  const std::shared_ptr<const Plan> plan = instantiate(graph, executable.plan.get());
  *result = compare(*executable.plan, *plan);
  require(*result == CU_GRAPH_EXEC_UPDATE_SUCCESS, CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  note_instance(graph_from(graph), executable.plan = plan);
}

void exec_update(CUgraphExec handle, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
  required(info) = {};
  exec_update_v1(handle, graph, &info->errorNode, &info->result);
}

void exec_destroy(CUgraphExec handle) {
  require(executables.erase(handle) > 0);
  process().has_destroyed_executables = true;
}

void graph_upload(CUgraphExec handle, CUstream stream) {
  forbid_capture_on(stream_from(stream));
  executable_from(handle);
}

void graph_launch(CUgraphExec handle, CUstream stream_handle) {
  Stream& stream = stream_from(stream_handle);
  Executable& executable = executable_from(handle);
  forbid_capture_on(stream);
  reserve_for(executable);
  Timeline& timeline = begin_operation(stream);
  follow(timeline, executable.last_launch);
  Launch launch(*stream.context, timeline);
  follow(timeline, launch.run(*executable.plan, Clock(timeline.clock)));
  submit(timeline, {.keeps_alive = {launch.objects.begin(), launch.objects.end()}});
  executable.last_launch = timeline.clock;
  for (const auto& object : launch.objects) note_launch(*object, timeline.clock);
}

void get_graph_mem_attribute(CUdevice device, CUgraphMem_attribute attribute, void* value) {
  const GraphMemory& memory = memory_of(device);
  cuuint64_t& out = required(static_cast<cuuint64_t*>(value));
  switch (attribute) {
    case CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT:
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT: out = memory.reserved; break;
    case CU_GRAPH_MEM_ATTR_USED_MEM_HIGH: out = memory.used_high; break;
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH: out = memory.reserved_high; break;
    default: refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

void set_graph_mem_attribute(CUdevice device, CUgraphMem_attribute attribute, void* value) {
  GraphMemory& memory = memory_of(device);
  require(required(static_cast<cuuint64_t*>(value)) == 0);
  switch (attribute) {
    case CU_GRAPH_MEM_ATTR_USED_MEM_HIGH: memory.used_high = memory.reserved; break;
    case CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH: memory.reserved_high = memory.reserved; break;
    default: refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

void graph_mem_trim(CUdevice device) { set_reserved(device, memory_of(device).used); }

}  // namespace sim
