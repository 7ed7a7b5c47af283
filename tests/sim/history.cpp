#include "history.hpp"

#include <algorithm>
#include <map>

namespace sim {
namespace {

struct Mark {
  Point point;
  const char* call = nullptr;
  std::uint64_t stream_id = 0;
};

struct Segment {
  CUdeviceptr end = 0;
  Mark write = {};
  std::vector<Mark> reads = {};  // at most one for each timeline
};

using Segments = std::map<CUdeviceptr, Segment>;

auto& segments = *new Segments;
std::size_t next_prune = 0;

Segments::iterator first_ending_after(CUdeviceptr address) {
  const auto next = segments.upper_bound(address);
  if (next == segments.begin()) return next;
  const auto previous = std::prev(next);
  return previous->second.end > address ? previous : next;
}

// Returns the first segment that starts at or after the address.
Segments::iterator split_at(CUdeviceptr address) {
  const auto segment = first_ending_after(address);
  if (segment == segments.end() || segment->first >= address) return segment;
  const auto upper = segments.emplace_hint(std::next(segment), address, segment->second);
  segment->second.end = address;
  return upper;
}

// `own` is the timeline that makes the access, if any.
void check(const char* kind, const char* call, const Timeline* own, const Clock& clock,
           CUdeviceptr address, std::size_t bytes, bool write) {
  const auto conflicts = [&](const Mark& mark, const char* verb, CUdeviceptr start) {
    if (mark.point.timeline == own || clock.covers(mark.point)) return false;
    const std::string where = own ? " on stream " + std::to_string(own->stream_id) : "";
    report_violation(
        "%s: %s%s of %zu bytes at %#llx is not ordered after the %s at %#llx by %s on stream %lu",
        kind, call, where.c_str(), bytes, address, verb, std::max(start, address), mark.call,
        mark.stream_id);
    return true;
  };
  for (auto it = first_ending_after(address); it != segments.end() && it->first < address + bytes;
       ++it) {
    if (conflicts(it->second.write, "write", it->first)) return;
    if (!write) continue;
    for (const Mark& read : it->second.reads) {
      if (conflicts(read, "read", it->first)) return;
    }
  }
}

void add_read(const Mark& mark, CUdeviceptr address, CUdeviceptr end) {
  split_at(end);
  for (auto it = split_at(address); address < end; address = it++->second.end) {
    if (it == segments.end() || it->first > address) {
      const CUdeviceptr gap_end = it == segments.end() ? end : std::min(end, it->first);
      it = segments.emplace_hint(it, address, Segment{.end = gap_end});
    }
    std::erase_if(it->second.reads, [&](const Mark& read) {
      return read.point.timeline == mark.point.timeline || is_observed(read.point);
    });
    it->second.reads.push_back(mark);
  }
}

void add_write(const Mark& mark, CUdeviceptr address, CUdeviceptr end) {
  if (const auto same = segments.find(address); same != segments.end() && same->second.end == end) {
    same->second.write = mark;
    same->second.reads.clear();
    return;
  }
  forget_accesses(address, end - address);
  segments.emplace(address, Segment{.end = end, .write = mark});
}

void prune() {
  std::erase_if(segments, [](const auto& entry) {
    const Segment& segment = entry.second;
    return is_observed(segment.write.point) &&
           std::all_of(segment.reads.begin(), segment.reads.end(),
                       [](const Mark& read) { return is_observed(read.point); });
  });
  next_prune = 2 * segments.size() + 256;
}

}  // namespace

void record_access(Timeline& timeline, const char* call, CUdeviceptr address, std::size_t bytes,
                   bool write) {
  if (segments.size() >= next_prune) prune();
  check("race", call, &timeline, timeline.clock, address, bytes, write);
  const Mark mark{{&timeline, timeline.issued + 1}, call, timeline.stream_id};
  if (write) {
    add_write(mark, address, address + bytes);
  } else {
    add_read(mark, address, address + bytes);
  }
}

void check_host_write(CUdeviceptr address, std::size_t bytes) {
  check("race", "the CPU's write", nullptr, {}, address, bytes, true);
}

void check_release(const Clock& clock, CUdeviceptr address, std::size_t bytes) {
  check("release", current_call().name, nullptr, clock, address, bytes, true);
}

void forget_accesses(CUdeviceptr address, std::size_t bytes) {
  const auto last = split_at(address + bytes);
  segments.erase(split_at(address), last);
}

}  // namespace sim
