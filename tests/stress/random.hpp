// Seeded choices that, unlike the standard distributions, are the same with every library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

namespace stress {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  Random fork() { return Random(engine_()); }

  std::size_t below(std::size_t limit) { return engine_() % limit; }
  std::size_t between(std::size_t least, std::size_t most) {
    return least + below(most - least + 1);
  }
  bool one_in(std::size_t count) { return below(count) == 0; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

  template <class Range>
  auto& element_of(Range& range) {
    return range[below(range.size())];
  }

  template <class T>
  T take_from(std::vector<T>& values) {
    std::swap(element_of(values), values.back());
    T taken = std::move(values.back());
    values.pop_back();
    return taken;
  }

  std::size_t index_by(std::span<const std::size_t> weights) {
    std::size_t left = below(std::accumulate(weights.begin(), weights.end(), std::size_t{0}));
    std::size_t index = 0;
    while (left >= weights[index]) left -= weights[index++];
    return index;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace stress
