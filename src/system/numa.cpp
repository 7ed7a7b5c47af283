#include "system/numa.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <string>

namespace poolshim {

// A kernel without NUMA has no such folders, and CUDA calls its memory node 0.
bool is_numa_node(int node) {
  return node == 0 ||
         access(("/sys/devices/system/node/node" + std::to_string(node)).c_str(), F_OK) == 0;
}

PreferredNode::PreferredNode(int node) {
  if (node < 0 || node >= most_nodes) return;
  Mask wanted{};
  wanted[node / 64] = 1UL << (node % 64);
  changed_ = syscall(SYS_get_mempolicy, &mode_, nodes_.data(), most_nodes + 1UL, 0UL, 0UL) == 0 &&
             syscall(SYS_set_mempolicy, MPOL_PREFERRED, wanted.data(), most_nodes + 1UL) == 0;
}

PreferredNode::~PreferredNode() {
  if (changed_) syscall(SYS_set_mempolicy, mode_, nodes_.data(), most_nodes + 1UL);
}

}  // namespace poolshim
