// The main thread's part: it starts the threads of each round, and audits what they leave.
#pragma once

#include "world.hpp"

namespace stress {

void run_rounds(World& world, Random random, std::size_t operations);

}  // namespace stress
