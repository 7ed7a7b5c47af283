// The one export by which the C++ resources recognise libpoolshim.so and write to its log. The two
// libraries may be of different releases, so it never changes.
#pragma once

extern "C" [[gnu::visibility("default")]] void poolshim_preload_warning(
    const char* call, const char* message) noexcept;
