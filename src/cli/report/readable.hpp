// Values as a person reads them.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace poolshim::cli::readable {

// Any bytes as one bounded line of valid UTF-8 that cannot steer a terminal.
std::string text(std::string_view bytes);

std::string size(std::uint64_t bytes);
std::string duration(std::chrono::duration<double> span);
std::string place(int device);
std::string result(int code);

// "1 line", "2 lines".
std::string count(std::uint64_t number, std::string_view one, std::string_view many);

}  // namespace poolshim::cli::readable
