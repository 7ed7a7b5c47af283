// Finds CCCL's <cuda/memory_resource>, and gives its concepts one spelling across versions.
// POOLSHIM_HAS_CCCL is 0 where there is none; the resources then lack only their properties.
#pragma once

#if __has_include(<cuda/version>) && __has_include(<cuda_runtime_api.h>)
#include <cuda/version>
#if defined(CCCL_VERSION) &&    \
    (CCCL_VERSION >= 3001000 || \
     (CCCL_VERSION >= 2008000 && defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)))
#define POOLSHIM_HAS_CCCL 1
#endif
#endif

#ifndef POOLSHIM_HAS_CCCL
#define POOLSHIM_HAS_CCCL 0
#endif

#if POOLSHIM_HAS_CCCL
#include <cuda/memory_resource>

namespace poolshim::detail {

#if CCCL_VERSION >= 3001000
template <class Resource, class... Properties>
inline constexpr bool is_synchronous_resource =
    ::cuda::mr::synchronous_resource_with<Resource, Properties...>;
template <class Resource, class... Properties>
inline constexpr bool is_stream_ordered_resource =
    ::cuda::mr::resource_with<Resource, Properties...>;
#else
template <class Resource, class... Properties>
inline constexpr bool is_synchronous_resource = ::cuda::mr::resource_with<Resource, Properties...>;
template <class Resource, class... Properties>
inline constexpr bool is_stream_ordered_resource =
    ::cuda::mr::async_resource_with<Resource, Properties...>;
#endif

}  // namespace poolshim::detail
#endif

// From 3.2, CCCL's containers deduce their properties from a resource's `default_queries`.
#if POOLSHIM_HAS_CCCL && CCCL_VERSION >= 3002000
#define POOLSHIM_HAS_DEFAULT_QUERIES 1
#else
#define POOLSHIM_HAS_DEFAULT_QUERIES 0
#endif
