// NUMA nodes, by system call, since libnuma may not be installed.
#pragma once

#include <array>

namespace poolshim {

inline constexpr int any_numa_node = -1;

bool is_numa_node(int node);

// Makes the kernel prefer a node for this thread's new pages, for a scope. Where that is forbidden,
// as in many containers, or for `any_numa_node`, it does nothing.
class PreferredNode {
 public:
  explicit PreferredNode(int node);
  PreferredNode(const PreferredNode&) = delete;
  PreferredNode& operator=(const PreferredNode&) = delete;
  ~PreferredNode();

 private:
  static constexpr int most_nodes = 1024;
  using Mask = std::array<unsigned long, most_nodes / 64 + 1>;

  int mode_ = 0;
  Mask nodes_{};
  bool changed_ = false;
};

}  // namespace poolshim
