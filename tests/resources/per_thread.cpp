#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "resources/per_thread.hpp"

poolshim::stream_view per_thread::view_of(CUstream_st* stream) { return stream; }
