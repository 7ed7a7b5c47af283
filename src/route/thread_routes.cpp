#include "route/thread_routes.hpp"

#include "route/pools.hpp"

namespace poolshim::route {

CUresult ThreadRoutes::resolve(Route& route, CUstream stream, CUmemoryPool pool) {
  route = {};
  if (const CUresult result = find_stream(stream, &route.stream)) return result;
  if (const CUresult result = find_device(route.stream.context->device, &route.device)) {
    return result;
  }
  if (pool == nullptr) {
    if (const CUresult result = current_pool(*route.device, &pool)) return result;
  }
  route.pool = find_pool(pool);
  if (route.pool != nullptr) route.server = route.pool->server();
  if (route.server != Server::heap) return CUDA_SUCCESS;

  if (const CUresult result = route.pool->stream_pool_for(route.stream.context, &route.heap)) {
    return result;
  }
  route.lane = route.heap->lane_for(route.stream);
  return CUDA_SUCCESS;
}

CUresult ThreadRoutes::resolve(Route& route, CUstream stream, StreamPool* heap) {
  route = {};
  if (const CUresult result = find_stream(stream, &route.stream)) return result;
  route.server = Server::heap;
  route.heap = heap->shared_from_this();
  route.lane = heap->lane_for(route.stream);
  return CUDA_SUCCESS;
}

}  // namespace poolshim::route
