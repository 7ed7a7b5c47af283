// The readers of cgroup limits, over a made-up root folder, and the size classes of pinned memory.
#include <gtest/gtest.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "cache/pinning.hpp"
#include "system/resources.hpp"

namespace poolshim {
namespace {

class Cgroup : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root); }

  void put(const std::string& path, const std::string& line) const {
    const std::filesystem::path file = root + path;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file, std::ios::app) << line << '\n';
  }

  void mount(const std::string& group, const std::string& at, const std::string& type) const {
    put("/proc/self/mountinfo", "30 23 0:26 " + group + ' ' + at + " rw shared:4 - " + type);
  }

  void join_v2(const std::string& group, const std::string& mounted = "/") const {
    put("/proc/self/cgroup", "0::" + group);
    mount("/", "/", "ext4 /dev/sda1 rw");
    mount(mounted, "/cg", "cgroup2 cgroup2 rw,nsdelegate");
  }

  std::string root = testing::TempDir() + "poolshim-XXXXXX";
};

TEST_F(Cgroup, MissingFilesMeanNoLimit) {
  EXPECT_EQ(cpus_in_quota(root), SIZE_MAX);
  join_v2("/job");
  EXPECT_EQ(cpus_in_quota(root), SIZE_MAX);
  EXPECT_EQ(memory_in_limit(root), SIZE_MAX);
}

TEST_F(Cgroup, MaxAndNonsenseMeanNoLimit) {
  join_v2("/job");
  put("/cg/job/cpu.max", "max 100000");
  put("/cg/job/memory.max", "max");
  put("/cg/cpu.max", "100000 0");
  put("/cg/memory.max", "");
  put("/proc/self/cgroup", "nonsense");
  put("/proc/self/mountinfo", "nonsense");
  EXPECT_EQ(cpus_in_quota(root), SIZE_MAX);
  EXPECT_EQ(memory_in_limit(root), SIZE_MAX);
}

TEST_F(Cgroup, TightestAncestorWinsAndPartsOfACpuDoNotCount) {
  join_v2("/slurm/job/step");
  put("/cg/slurm/job/step/cpu.max", "800000 100000");
  put("/cg/slurm/cpu.max", "350000 100000");
  put("/cg/slurm/job/step/memory.max", "1000");
  put("/cg/slurm/job/memory.max", "2000");
  put("/cg/slurm/other/memory.max", "10");
  EXPECT_EQ(cpus_in_quota(root), 3U);
  EXPECT_EQ(memory_in_limit(root), 1000U);
}

TEST_F(Cgroup, ContainerWithItsOwnNamespaceIsLimitedAtTheTop) {
  join_v2("/");
  put("/cg/cpu.max", "200000 100000");
  EXPECT_EQ(cpus_in_quota(root), 2U);
}

TEST_F(Cgroup, MountOfPartOfTheHierarchyIsFollowed) {
  join_v2("/docker/abc/inner", "/docker/abc");
  put("/cg/cpu.max", "600000 100000");
  put("/cg/inner/memory.max", "4096");
  EXPECT_EQ(cpus_in_quota(root), 6U);
  EXPECT_EQ(memory_in_limit(root), 4096U);
}

TEST_F(Cgroup, Version1ControllersAreEachReadFromTheirOwnMount) {
  put("/proc/self/cgroup", "5:cpuset:/set\n4:cpu,cpuacct:/job\n3:memory:/mem\n0::/");
  mount("/", "/cg/cpuset", "cgroup cgroup rw,cpuset");
  mount("/", "/cg/cpu", "cgroup cgroup rw,cpu,cpuacct");
  mount("/", "/cg/memory", "cgroup cgroup rw,memory");
  for (const auto& [group, quota] :
       {std::pair("/cg/cpu", "-1"), std::pair("/cg/cpu/job", "250000"),
        std::pair("/cg/cpu/set", "50000"), std::pair("/cg/cpuset/job", "50000")}) {
    put(std::string(group) + "/cpu.cfs_quota_us", quota);
    put(std::string(group) + "/cpu.cfs_period_us", "50000");
  }
  put("/cg/memory/memory.limit_in_bytes", "9223372036854771712");
  put("/cg/memory/mem/memory.limit_in_bytes", "8589934592");
  EXPECT_EQ(cpus_in_quota(root), 5U);
  EXPECT_EQ(memory_in_limit(root), std::size_t{8} << 30);
}

TEST(PinnedSizeClass, LosesAtMostAnEighthOrLessThanAPage) {
  for (std::size_t bytes = 1; bytes < std::size_t{1} << 40; bytes += 1 + bytes / 61) {
    const std::size_t size = cache::pinned_size_class(bytes);
    ASSERT_GE(size, bytes);
    ASSERT_LE(size - bytes, std::max(bytes / 8, cache::host_page - 1)) << bytes;
    ASSERT_EQ(cache::pinned_size_class(size), size);
    ASSERT_TRUE(size < cache::host_page || size % cache::host_page == 0) << bytes;
  }
}

}  // namespace
}  // namespace poolshim
