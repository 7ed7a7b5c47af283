// What libpoolshim_resources.so.0 exports. Only C types cross this boundary, so a program may use
// any compiler and standard library. Functions may be added, but never changed.
//
// An `int` result is a CUresult, or POOLSHIM_NO_DRIVER. A function without a result logs a warning
// if it fails. A null stream is the legacy stream.
#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct CUstream_st;
struct poolshim_pool;

enum {
  POOLSHIM_OUT_OF_MEMORY = 2,
  POOLSHIM_NO_DRIVER = 35  // The runtime's cudaErrorInsufficientDriver.
};

#pragma GCC visibility push(default)

// Never null, and never to be freed.
const char* poolshim_error_text(int code);

int poolshim_malloc(void** block, size_t bytes);
void poolshim_free(void* block);

int poolshim_device_pool_create(struct poolshim_pool** pool, int device, size_t initial_size,
                                size_t release_threshold, size_t max_size);
int poolshim_pinned_pool_create(struct poolshim_pool** pool, size_t initial_size,
                                size_t release_threshold, size_t max_size);
void poolshim_pool_destroy(struct poolshim_pool* pool);

int poolshim_pool_allocate(struct poolshim_pool* pool, void** block, size_t bytes,
                           struct CUstream_st* stream);
void poolshim_pool_free(struct poolshim_pool* pool, void* block, struct CUstream_st* stream);
int poolshim_pool_allocate_sync(struct poolshim_pool* pool, void** block, size_t bytes);
void poolshim_pool_free_sync(struct poolshim_pool* pool, void* block);

int poolshim_pool_trim_to(struct poolshim_pool* pool, size_t bytes);
int poolshim_pool_used_bytes(struct poolshim_pool* pool, size_t* bytes);
int poolshim_pool_reserved_bytes(struct poolshim_pool* pool, size_t* bytes);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
