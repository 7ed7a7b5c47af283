#include "route/captures.hpp"

#include <chrono>
#include <list>

#include "log/log.hpp"
#include "pool/immortal.hpp"
#include "route/hooks.hpp"
#include "route/pressure.hpp"
#include "route/streams.hpp"

namespace poolshim::route {
namespace {

struct Capture {
  Stream origin;
  CUgraph graph = nullptr;  // The driver destroys it unasked if the capture fails.
};

struct OpenCaptures {
  std::shared_timed_mutex beginning;  // Held exclusively while a capture begins.
  std::atomic<int> about_to_begin{0};
  std::mutex mutex;
  std::list<Capture> captures;
};

// Calls `add(place, &node)`, and makes the node the stream's one dependency.
template <class Add>
CUresult append(const Stream& stream, std::string_view call, Add add) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph captured = nullptr;
  const CUgraphNode* dependencies = nullptr;
  std::size_t count = 0;
  const CUresult known = below.stream_get_capture_info(stream.handle, &status, nullptr, &captured,
                                                       &dependencies, &count);
  if (known == CUDA_ERROR_NOT_SUPPORTED) {
    log::warning(call, "allocation during capture needs a driver of CUDA 11.3 or later");
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  if (known != CUDA_SUCCESS) return known;
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;

  const std::vector<CUgraphNode> before(dependencies, dependencies + count);
  CUgraphNode node = nullptr;
  if (const CUresult result = add(graph::Place{captured, before, stream.id}, &node)) return result;
  return below.stream_update_capture_dependencies(stream.handle, &node, 1,
                                                  CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

CUgraph captured_graph(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph captured = nullptr;
  below.stream_get_capture_info(stream, &status, nullptr, &captured, nullptr, nullptr);
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? captured : nullptr;
}

bool may_be_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return below.stream_is_capturing(stream, &status) != CUDA_SUCCESS ||
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Nothing can be recorded for the stream's cached blocks once the capture has begun.
void flush_caches(const Stream& stream) {
  if (!has_stream_pools() || may_be_capturing(stream.handle)) return;
  const auto pools = stream_pools();
  for (const auto& pool : *pools) {
    const std::shared_ptr<Lane> lane = pool->find_lane(stream.id);
    if (lane != nullptr && lane->cached_bytes() > 0) pool->flush(*lane);
  }
}

template <class Ended>
void abandon_if(Ended ended) {
  auto& open = immortal<OpenCaptures>();
  const std::lock_guard lock(open.mutex);
  open.captures.remove_if([&](const Capture& capture) {
    if (!ended(capture.origin)) return false;
    graph::graph_destroyed(capture.graph);
    return true;
  });
}

template <auto Slot, class... Rest>
CUresult begin_capture(CUstream handle, Rest... rest) {
  Stream stream;
  if (find_stream(handle, &stream) != CUDA_SUCCESS) return (below.*Slot)(handle, rest...);
  flush_caches(stream);
  auto& open = immortal<OpenCaptures>();
  // A NoCapture that lasts longer is inside a wait for the device, past the driver's check for
  // captures, and the device may be waiting for this very thread.
  constexpr std::chrono::seconds patience{1};
  ++open.about_to_begin;
  const std::unique_lock beginning(open.beginning, std::chrono::system_clock::now() + patience);
  const std::lock_guard lock(open.mutex);
  --open.about_to_begin;
  const CUresult result = (below.*Slot)(handle, rest...);
  if (result == CUDA_SUCCESS) open.captures.push_back({std::move(stream), captured_graph(handle)});
  return result;
}

CUresult end_capture(CUstream handle, CUgraph* captured) {
  const std::optional<Stream> stream = known_stream(handle);
  // Under the lock, so that no new capture gets a failed graph's handle before it is forgotten.
  auto& open = immortal<OpenCaptures>();
  const std::lock_guard lock(open.mutex);
  const CUresult result = below.stream_end_capture(handle, captured);
  if (!stream || (result != CUDA_SUCCESS && may_be_capturing(handle))) return result;
  open.captures.remove_if([&](const Capture& capture) {
    if (capture.origin.id != stream->id) return false;
    (result == CUDA_SUCCESS ? graph::forget_order : graph::graph_destroyed)(capture.graph);
    return true;
  });
  return result;
}

template <auto Slot, class... Rest>
CUresult update_dependencies(CUstream handle, Rest... rest) {
  if (graph::in_use()) graph::forget_order(captured_graph(handle));
  return (below.*Slot)(handle, rest...);
}

}  // namespace

bool is_any_capture_open() {
  auto& open = immortal<OpenCaptures>();
  const std::lock_guard lock(open.mutex);
  return !open.captures.empty() || !options().sees_all_calls;
}

NoCapture::NoCapture()
    : lock_(immortal<OpenCaptures>().beginning),
      none_(immortal<OpenCaptures>().about_to_begin == 0 && !is_any_capture_open()) {}

CUresult add_allocation_node(const graph::Place& place, CUDA_MEM_ALLOC_NODE_PARAMS& params,
                             Device& device, const std::shared_ptr<Context>& user,
                             CUgraphNode* node) {
  // Graph memory is one pool, so a peer that may reach one of its blocks may reach them all.
  const std::shared_ptr<MemoryPool> pool = graph_pool(device);
  std::vector<CUmemAccessDesc> grants(params.accessDescs,
                                      params.accessDescs + params.accessDescCount);
  if (const CUresult result = pool->check_access(grants)) return result;
  std::erase_if(grants,
                [](const auto& each) { return each.flags == CU_MEM_ACCESS_FLAGS_PROT_NONE; });
  if (const CUresult result = pool->set_access(grants)) return result;

  const auto supply = [&](std::shared_ptr<graph::Storage>* storage) {
    std::shared_ptr<StreamPool> heap;
    if (const CUresult result = pool->stream_pool_for(user, &heap)) return result;
    Block* block = nullptr;
    const CUresult result = with_room(device.ordinal, params.bytesize, &heap->settings(), [&] {
      return heap->allocate_for_graph(params.bytesize, &block);
    });
    if (result == CUDA_SUCCESS) *storage = std::make_shared<graph::Storage>(heap, block);
    return result;
  };
  return graph::add_allocation(place, params, supply, node);
}

CUresult capture_allocation(MemoryPool& pool, const Stream& stream, std::size_t bytes,
                            Address* address) {
  const std::vector<CUmemAccessDesc> peers = pool.peers();
  CUDA_MEM_ALLOC_NODE_PARAMS params{};
  params.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  params.poolProps.location = {CU_MEM_LOCATION_TYPE_DEVICE, pool.device().ordinal};
  params.accessDescs = peers.data();
  params.accessDescCount = peers.size();
  params.bytesize = bytes;
  const CUresult result =
      append(stream, "cuMemAllocAsync", [&](const graph::Place& place, CUgraphNode* node) {
        return add_allocation_node(place, params, pool.device(), stream.context, node);
      });
  if (result == CUDA_SUCCESS) *address = params.dptr;
  return result;
}

CUresult capture_free(const Stream& stream, Address address) {
  return append(stream, "cuMemFreeAsync", [&](const graph::Place& place, CUgraphNode* node) {
    return graph::add_free(place, address, node);
  });
}

void abandon_capture(const Stream& stream) {
  abandon_if([&](const Stream& origin) { return origin.id == stream.id; });
}

void abandon_captures(const Context& context) {
  abandon_if([&](const Stream& origin) { return origin.context.get() == &context; });
}

void hook_captures(Driver& table) {
  wrap(table.stream_begin_capture_v1, begin_capture<&Driver::stream_begin_capture_v1>);
  wrap(table.stream_begin_capture, begin_capture<&Driver::stream_begin_capture>);
  wrap(table.stream_end_capture, end_capture);
  wrap(table.stream_update_capture_dependencies,
       update_dependencies<&Driver::stream_update_capture_dependencies>);
#if CUDA_VERSION >= 12030
  wrap(table.stream_begin_capture_to_graph, begin_capture<&Driver::stream_begin_capture_to_graph>);
  wrap(table.stream_update_capture_dependencies_v2,
       update_dependencies<&Driver::stream_update_capture_dependencies_v2>);
#endif
}

}  // namespace poolshim::route
