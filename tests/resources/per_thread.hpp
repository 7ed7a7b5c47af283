// A file that is compiled as under `--default-stream per-thread`, in a program that is not.
#pragma once

#include <poolshim/stream_view.hpp>

namespace per_thread {

poolshim::stream_view view_of(CUstream_st* stream);

}  // namespace per_thread
