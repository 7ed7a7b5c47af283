#include "copy/cpus.hpp"

#include <sched.h>

#include <array>

#include "copy/text_file.hpp"

namespace poolshim::copy {
namespace {

enum class Cgroups { v1, v2 };

bool lists_cpu(std::string_view controllers) {
  while (!controllers.empty()) {
    if (take_field(controllers, ',') == "cpu") return true;
  }
  return false;
}

std::string first_line_of(const std::string& path) {
  return std::string(TextFile(path.c_str()).next_line().value_or(""));
}

std::size_t quota_at(const std::string& directory, Cgroups version) {
  const std::string both = version == Cgroups::v2
                               ? first_line_of(directory + "/cpu.max")
                               : first_line_of(directory + "/cpu.cfs_quota_us") + ' ' +
                                     first_line_of(directory + "/cpu.cfs_period_us");
  std::string_view fields = both;
  const std::uint64_t quota = number_in(take_field(fields));
  const std::uint64_t period = number_in(fields);
  return quota != 0 && period != 0 ? quota / period : SIZE_MAX;
}

std::size_t tightest_quota(const std::string& mount, std::string_view group, Cgroups version) {
  std::size_t cpus = quota_at(mount, version);
  for (; group.starts_with('/'); group = group.substr(0, group.rfind('/'))) {
    cpus = std::min(cpus, quota_at(mount + std::string(group), version));
  }
  return cpus;
}

// A container often mounts only its own part of the hierarchy, while `group` is the whole path.
std::size_t quota_of_group(const std::string& root, std::string_view group, Cgroups version) {
  std::size_t cpus = SIZE_MAX;
  TextFile mounts((root + "/proc/self/mountinfo").c_str());
  while (auto line = mounts.next_line()) {
    for (int skipped = 0; skipped < 3; ++skipped) take_field(*line);
    const std::string_view mounted = take_field(*line);
    const std::string_view mount_point = take_field(*line);
    while (!line->empty() && take_field(*line) != "-") {
    }
    const std::string_view type = take_field(*line);
    take_field(*line);
    if (version == Cgroups::v2 ? type != "cgroup2" : type != "cgroup" || !lists_cpu(*line))
      continue;

    const bool is_inside = mounted != "/" && group.starts_with(mounted);
    cpus = std::min(cpus, tightest_quota(root + std::string(mount_point),
                                         group.substr(is_inside ? mounted.size() : 0), version));
  }
  return cpus;
}

}  // namespace

std::size_t cpus_in_affinity() {
  std::array<cpu_set_t, 8> mask{};  // The kernel refuses a mask that is shorter than its own.
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof mask, mask.data());
}

std::size_t cpus_in_quota(const std::string& root) {
  std::size_t cpus = SIZE_MAX;
  TextFile groups((root + "/proc/self/cgroup").c_str());
  while (auto line = groups.next_line()) {
    take_field(*line, ':');
    const std::string_view controllers = take_field(*line, ':');
    if (controllers.empty()) cpus = std::min(cpus, quota_of_group(root, *line, Cgroups::v2));
    if (lists_cpu(controllers)) cpus = std::min(cpus, quota_of_group(root, *line, Cgroups::v1));
  }
  return cpus;
}

}  // namespace poolshim::copy
