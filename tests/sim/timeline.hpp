// When work runs, and what is ordered after what.
//
// A timeline is a queue of operations: a stream, or one branch of a launched graph. Whether an
// operation has run (`done`) depends on the seed. Whether the host has been told so (`observed`)
// depends only on the answers that the program got, and the checker uses nothing else.
#pragma once

#include <deque>
#include <memory>

#include "process.hpp"

namespace sim {

struct Timeline;

struct Point {
  Timeline* timeline = nullptr;
  std::uint64_t tick = 0;
};

// A vector clock that leaves out what the host has observed, so that it stays short.
class Clock {
 public:
  void join(const Clock& other) { merge(other.points_.data(), other.points_.size()); }
  void add(Point point);
  bool covers(Point point) const;
  bool covers(const Clock& other) const;
  const std::vector<Point>& points() const { return points_; }

 private:
  void merge(const Point* others, std::size_t count);

  std::vector<Point> points_;  // by Timeline::index
};

struct Operation {
  std::function<bool()> ready = {};
  std::function<void()> run = {};
  std::vector<std::shared_ptr<void>> keeps_alive = {};
  std::vector<Point> after = {};
};

// Timelines are recycled but never freed, and their ticks go on rising, so old points stay valid.
struct Timeline {
  std::size_t index = 0;
  std::uint64_t stream_id = 0;
  std::uint64_t issued = 0;
  std::uint64_t done = 0;
  std::uint64_t observed = 0;
  bool blocking = false;  // synchronises with the legacy stream
  bool retired = false;   // gets no more work
  bool faulted = false;   // its work completes without effect
  Clock clock;            // everything that the next operation comes after
  std::vector<Point> waits;
  std::deque<Operation> queue;
};

// The timelines of one context, including those of destroyed streams whose work is unobserved.
class Timelines {
 public:
  Timeline& create(std::uint64_t stream_id, bool blocking);
  const std::vector<Timeline*>& all() const { return all_; }
  void recycle_observed();

 private:
  void limit_retired();

  std::vector<Timeline*> all_;
  std::size_t next_sweep_ = 0;
};

inline bool is_observed(Point point) {
  return !point.timeline || point.tick <= point.timeline->observed;
}

// Orders the timeline's next operation after the clock.
void follow(Timeline& timeline, const Clock& clock);
void submit(Timeline& timeline, Operation operation = {});

// An operation that calls the function on another thread, after the timeline's present work.
Operation host_function(Timeline& timeline, CUhostFn function, void* data);

bool is_done(const Clock& clock);

// Runs what the clock needs, as far as it can. True if all of it is done.
bool advance(const Clock& clock);
void run_all_runnable();

// Runs a seeded amount of work. True if the clock is done.
bool poll(const Clock& clock);

// Returns when the clock is done. May pause, so the clock must be the caller's own copy.
void wait_until_done(const Clock& clock);

// Records that the host knows of the completion.
void observe(const Clock& clock);

}  // namespace sim
