// The values of POOLSHIM_EMULATE that `--profiles` asks for.
#pragma once

#include <string>
#include <vector>

namespace poolshim::cli {

// Commas separate both profiles and limits, so a limit belongs to the profile before it:
// `maxwell,memory=4G,vgpu` is two. No arguments mean every profile. Throws for a bad one.
std::vector<std::string> profile_list(const std::vector<std::string>& arguments);

}  // namespace poolshim::cli
