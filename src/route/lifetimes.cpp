// The ends of streams and contexts.
#include <fmt/format.h>

#include "graph/graph_memory.hpp"
#include "log/log.hpp"
#include "route/captures.hpp"
#include "route/deferred_frees.hpp"
#include "route/hooks.hpp"
#include "route/lost_blocks.hpp"
#include "route/peer_access.hpp"
#include "route/pools.hpp"
#include "route/streams.hpp"
#include "route/whole_blocks.hpp"

namespace poolshim::route {
namespace {

// Everything happens before the driver's call, which gives the handle to the next stream at once.
template <auto Slot>
CUresult stream_destroy(CUstream handle) {
  const std::optional<Stream> stream =
      is_default_stream(handle) ? std::nullopt : known_stream(handle);
  if (!stream) return (below.*Slot)(handle);

  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  below.stream_is_capturing(handle, &status);
  close_lanes(*stream, status == CU_STREAM_CAPTURE_STATUS_NONE);
  forget_stream(handle);
  const CUresult result = (below.*Slot)(handle);
  abandon_capture(*stream);
  return result;
}

// `warn` is off for a release, which is how the runtime ends a program that freed nothing.
void clean_up_after(const Context& context, std::string_view call, bool warn) {
  abandon_captures(context);
  forget_peer_access(context);
  deferred::forget(context);
  std::vector<Address> dead = whole::forget(context);
  const auto note = [&](const std::vector<Address>& more) {
    dead.insert(dead.end(), more.begin(), more.end());
  };
  note(graph::forget(context));
  const auto pools = stream_pools();
  for (const auto& pool : *pools) note(pool->forget(context));
  drop_finished_pools();

  lost::add(dead);
  if (dead.empty() || !warn) return;
  log::warning(call,
               fmt::format("{} live block(s) from cudaMallocAsync on device {} died with their "
                           "context, which the driver's pool would outlast; they may still be "
                           "freed, but not used",
                           dead.size(), context.device),
               "lost blocks");
}

// `ended` judges the driver's successful `call`.
template <class Call, class Ended>
CUresult end_context(const std::shared_ptr<Context>& context, std::string_view name, bool warn,
                     Call call, Ended ended) {
  if (context == nullptr) return call();
  CUresult result = CUDA_SUCCESS;
  bool has_ended = false;
  while_ending(*context, [&] {
    result = call();
    return has_ended = result == CUDA_SUCCESS && ended();
  });
  if (has_ended) clean_up_after(*context, name, warn);
  return result;
}

bool always() { return true; }

template <auto Slot>
CUresult ctx_destroy(CUcontext handle) {
  return end_context(
      known_context(handle), "cuCtxDestroy", true, [&] { return (below.*Slot)(handle); }, always);
}

template <auto Slot>
CUresult primary_ctx_reset(CUdevice device) {
  return end_context(
      known_primary_context(device), "cuDevicePrimaryCtxReset", true,
      [&] { return (below.*Slot)(device); }, always);
}

template <auto Slot>
CUresult primary_ctx_release(CUdevice device) {
  const auto was_last = [&] {
    unsigned flags = 0;
    int active = 0;
    below.device_primary_ctx_get_state(device, &flags, &active);
    return active == 0;
  };
  return end_context(
      known_primary_context(device), "cuDevicePrimaryCtxRelease", false,
      [&] { return (below.*Slot)(device); }, was_last);
}

#if CUDA_VERSION >= 12040
// A green context's work is not stopped with it, and its memory is its primary context's, so it
// counts as ended only after a wait.
CUresult green_ctx_destroy(CUgreenCtx green) {
  CUcontext handle = nullptr;
  below.ctx_from_green_ctx(&handle, green);
  const std::shared_ptr<Context> context = known_context(handle);
  if (context != nullptr && has_stream_pools()) call_in(*context, below.ctx_synchronize);
  return end_context(
      context, "cuGreenCtxDestroy", true, [&] { return below.green_ctx_destroy(green); }, always);
}
#endif

}  // namespace

void hook_lifetimes(Driver& table) {
  wrap(table.stream_destroy_v1, stream_destroy<&Driver::stream_destroy_v1>);
  wrap(table.stream_destroy, stream_destroy<&Driver::stream_destroy>);
  wrap(table.ctx_destroy_v1, ctx_destroy<&Driver::ctx_destroy_v1>);
  wrap(table.ctx_destroy, ctx_destroy<&Driver::ctx_destroy>);
  wrap(table.device_primary_ctx_reset_v1, primary_ctx_reset<&Driver::device_primary_ctx_reset_v1>);
  wrap(table.device_primary_ctx_reset, primary_ctx_reset<&Driver::device_primary_ctx_reset>);
  wrap(table.device_primary_ctx_release_v1,
       primary_ctx_release<&Driver::device_primary_ctx_release_v1>);
  wrap(table.device_primary_ctx_release, primary_ctx_release<&Driver::device_primary_ctx_release>);
#if CUDA_VERSION >= 12040
  wrap(table.green_ctx_destroy, green_ctx_destroy);
#endif
}

}  // namespace poolshim::route
