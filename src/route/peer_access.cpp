#include "route/peer_access.hpp"

#include <map>
#include <mutex>
#include <set>

#include "pool/immortal.hpp"
#include "route/hooks.hpp"
#include "route/pools.hpp"
#include "route/streams.hpp"

namespace poolshim::route {
namespace {

// The links that pools need, by accessing and owning context, and whether the program wants each.
struct Links {
  std::mutex mutex;  // Held across the driver's call, so that the two records agree.
  std::map<std::pair<CUcontext, CUcontext>, bool> wanted_by_program;
  std::set<int> cut_off;  // Devices whose links ended with their primary context.
};

template <class Call>
CUresult set_link(CUcontext peer, bool wanted, CUresult if_unchanged, Call call) {
  CUcontext current = nullptr;
  below.ctx_get_current(&current);
  auto& links = immortal<Links>();
  const std::lock_guard lock(links.mutex);
  const auto link = links.wanted_by_program.find({current, peer});
  if (link == links.wanted_by_program.end()) return call();
  return std::exchange(link->second, wanted) == wanted ? if_unchanged : CUDA_SUCCESS;
}

CUresult ctx_enable_peer_access(CUcontext peer, unsigned flags) {
  const auto call = [&] { return below.ctx_enable_peer_access(peer, flags); };
  return flags != 0 ? call() : set_link(peer, true, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, call);
}

CUresult ctx_disable_peer_access(CUcontext peer) {
  return set_link(peer, false, CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
                  [&] { return below.ctx_disable_peer_access(peer); });
}

}  // namespace

CUresult enable_peer_access(int device, const std::shared_ptr<Context>& home) {
  std::shared_ptr<Context> accessor;
  if (const CUresult result = find_primary_context(device, &accessor)) return result;
  auto& links = immortal<Links>();
  const std::lock_guard lock(links.mutex);
  if (home->dead || links.wanted_by_program.contains({accessor->handle, home->handle})) {
    return CUDA_SUCCESS;
  }
  const CUresult result =
      call_in(*accessor, [&] { return below.ctx_enable_peer_access(home->handle, 0); });
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return result;
  links.wanted_by_program[{accessor->handle, home->handle}] = result != CUDA_SUCCESS;
  return CUDA_SUCCESS;
}

void forget_peer_access(const Context& context) {
  auto& links = immortal<Links>();
  const std::lock_guard lock(links.mutex);
  std::erase_if(links.wanted_by_program, [&](const auto& link) {
    if (link.first.first == context.handle) links.cut_off.insert(context.device);
    return link.first.first == context.handle || link.first.second == context.handle;
  });
}

void restore_peer_access(int device) {
  auto& links = immortal<Links>();
  std::unique_lock lock(links.mutex);
  if (links.cut_off.erase(device) == 0) return;
  lock.unlock();
  for (const auto& pool : memory_pools()) pool->grant_peer_access();
}

void hook_peer_access(Driver& table) {
  wrap(table.ctx_enable_peer_access, ctx_enable_peer_access);
  wrap(table.ctx_disable_peer_access, ctx_disable_peer_access);
}

}  // namespace poolshim::route
