// The page's charts. Labels are HTML beside a stretched drawing, so they stay legible at any width.
#pragma once

#include <pugixml.hpp>

#include "cli/report/findings.hpp"

namespace poolshim::cli {

// Each needs at least one allocation to show.
void add_memory_chart(pugi::xml_node parent, const Findings& findings);
void add_size_histogram(pugi::xml_node parent, const Findings& findings);

}  // namespace poolshim::cli
