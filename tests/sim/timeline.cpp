#include "timeline.hpp"

#include <algorithm>

namespace sim {
namespace {

constexpr std::size_t max_queued = 4096;
constexpr std::size_t max_retired = 256;

auto& spare = *new std::vector<Timeline*>;
auto& busy = *new std::vector<Timeline*>;  // every timeline with work, and some that had
auto& listed_as_busy = *new std::vector<char>;

bool advance_to(Point point);

// Recurses at most once for each timeline, as no operation depends on a later one.
bool run_next(Timeline& timeline) {
  Operation& operation = timeline.queue.front();
  if (!timeline.faulted) {
    for (; !operation.after.empty(); operation.after.pop_back()) {
      if (!advance_to(operation.after.back())) return false;
    }
    if (operation.ready && !operation.ready()) return false;
    if (operation.run) operation.run();
  }
  ++timeline.done;
  timeline.queue.pop_front();
  return true;
}

bool advance_to(Point point) {
  while (point.timeline->done < point.tick) {
    if (!run_next(*point.timeline)) return false;
  }
  return true;
}

void run_a_little() {
  for (std::uint64_t steps = random_below(3); steps > 0 && !busy.empty();) {
    Timeline*& timeline = busy[random_below(busy.size())];
    if (timeline->queue.empty()) {
      listed_as_busy[timeline->index] = false;
      timeline = busy.back();
      busy.pop_back();
    } else {
      run_next(*timeline);
      --steps;
    }
  }
}

}  // namespace

void Clock::merge(const Point* others, std::size_t count) {
  static auto& merged = *new std::vector<Point>;
  merged.resize(points_.size() + count);
  Point* out = merged.data();
  const Point* mine = points_.data();
  const Point* const my_end = mine + points_.size();
  const Point* const other_end = others + count;
  while (mine != my_end || others != other_end) {
    Point point;
    if (others == other_end ||
        (mine != my_end && mine->timeline->index < others->timeline->index)) {
      point = *mine++;
    } else {
      point = *others++;
      if (mine != my_end && mine->timeline == point.timeline) {
        point.tick = std::max(point.tick, mine++->tick);
      }
    }
    if (!is_observed(point)) *out++ = point;
  }
  points_.assign(merged.data(), out);
}

void Clock::add(Point point) {
  for (Point *mine = points_.data(), *end = mine + points_.size(); mine != end; ++mine) {
    if (mine->timeline != point.timeline) continue;
    mine->tick = std::max(mine->tick, point.tick);
    return;
  }
  merge(&point, 1);
}

bool Clock::covers(Point point) const {
  if (is_observed(point)) return true;
  for (const Point *mine = points_.data(), *end = mine + points_.size(); mine != end; ++mine) {
    if (mine->timeline == point.timeline) return point.tick <= mine->tick;
  }
  return false;
}

bool Clock::covers(const Clock& other) const {
  return std::all_of(other.points_.begin(), other.points_.end(),
                     [this](Point point) { return covers(point); });
}

Timeline& Timelines::create(std::uint64_t stream_id, bool blocking) {
  if (all_.size() >= next_sweep_) {
    recycle_observed();
    limit_retired();
    next_sweep_ = 2 * all_.size() + 16;
  }
  if (spare.empty()) {
    spare.push_back(new Timeline);
    spare.back()->index = listed_as_busy.size();
    listed_as_busy.push_back(false);
  }
  Timeline& timeline = *all_.emplace_back(spare.back());
  spare.pop_back();
  timeline.stream_id = stream_id;
  timeline.blocking = blocking;
  timeline.retired = timeline.faulted = false;
  timeline.clock = {};
  timeline.waits.clear();
  return timeline;
}

void Timelines::recycle_observed() {
  std::erase_if(all_, [](Timeline* timeline) {
    if (!timeline->retired || timeline->observed < timeline->issued) return false;
    spare.push_back(timeline);
    return true;
  });
}

// A program that never synchronises must not grow without bound. This can hide a race with the
// oldest destroyed streams, but never invents one.
void Timelines::limit_retired() {
  std::size_t retired = 0;
  for (std::size_t i = all_.size(); i-- > 0;) {
    const Timeline& timeline = *all_[i];
    if (timeline.retired && ++retired > max_retired && advance(timeline.clock)) {
      observe(timeline.clock);
    }
  }
  recycle_observed();
}

void follow(Timeline& timeline, const Clock& clock) {
  bool changed = false;
  for (const Point point : clock.points()) {
    if (timeline.clock.covers(point)) continue;
    changed = true;
    if (point.tick > point.timeline->done) timeline.waits.push_back(point);
  }
  if (changed) timeline.clock.join(clock);
}

void submit(Timeline& timeline, Operation operation) {
  operation.after.swap(timeline.waits);
  timeline.queue.push_back(std::move(operation));
  timeline.clock.add({&timeline, ++timeline.issued});
  if (!listed_as_busy[timeline.index]) {
    listed_as_busy[timeline.index] = true;
    busy.push_back(&timeline);
  }
  if (timeline.issued - timeline.done > max_queued) {
    advance_to({&timeline, timeline.issued - max_queued});
  }
}

Operation host_function(Timeline& timeline, CUhostFn function, void* data) {
  enum class Stage { queued, running, returned };
  auto stage = std::make_shared<Stage>(Stage::queued);
  auto call = [stage, function, data, owner = &timeline] {
    function(data);
    const Lock lock;
    *stage = Stage::returned;
    --process().running_host_functions;
    advance(owner->clock);
  };
  return {.ready = [stage, call, earlier = timeline.clock] {
    if (*stage == Stage::queued) {
      *stage = Stage::running;
      observe(earlier);  // The function may tell any thread that it was called.
      ++process().running_host_functions;
      run_on_new_thread(call);
    }
    return *stage == Stage::returned;
  }};
}

bool is_done(const Clock& clock) {
  return std::all_of(clock.points().begin(), clock.points().end(),
                     [](Point point) { return point.tick <= point.timeline->done; });
}

bool advance(const Clock& clock) {
  bool done = true;
  for (const Point point : clock.points()) done &= advance_to(point);
  return done;
}

// One stream may write the word that another waits for, hence the repeat.
void run_all_runnable() {
  for (bool progressed = true; progressed;) {
    progressed = false;
    for (Timeline* timeline : busy) {
      while (!timeline->queue.empty() && run_next(*timeline)) progressed = true;
    }
  }
}

bool poll(const Clock& clock) {
  run_a_little();
  return random_below(3) == 0 ? advance(clock) : is_done(clock);
}

void wait_until_done(const Clock& clock) {
  run_a_little();
  for (unsigned microseconds = 20; !advance(clock); microseconds += microseconds < 1000 ? 20 : 0) {
    run_all_runnable();
    if (!is_done(clock)) pause(microseconds);
  }
}

void observe(const Clock& clock) {
  for (const Point point : clock.points()) {
    point.timeline->observed = std::max(point.timeline->observed, point.tick);
  }
}

}  // namespace sim
