#pragma once

/// Marks arithmetic that the CPU and the CUDA kernels share.
#ifdef __CUDACC__
#define STOKER_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define STOKER_HOST_DEVICE [[gnu::always_inline]] inline
#endif
