# Adds the CUDA kernels to a target where nvcc is there, and NCCL where torch's package has it too.

set(STOKER_CUDA AUTO CACHE STRING
  "Build the CUDA kernels: ON, OFF, or AUTO to do so if nvcc works and torch has CUDA")

# Sets stoker_has_nvcc. A macro, since a language must be enabled outside any function.
macro(stoker_find_nvcc)
  set(stoker_has_nvcc FALSE)
  set(stoker_wants_cuda ${STOKER_CUDA})
  if(STOKER_CUDA STREQUAL AUTO AND NOT EXISTS "${STOKER_TORCH_ROOT}/lib/libtorch_cuda.so")
    set(stoker_wants_cuda FALSE)
  endif()
  # Earlier versions of CMake do not know C++20 for CUDA.
  if(stoker_wants_cuda AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
    include(CheckLanguage)
    if(NOT CMAKE_CUDA_COMPILER)
      unset(CMAKE_CUDA_COMPILER CACHE)  # It may have been installed since.
    endif()
    check_language(CUDA)
  endif()
  if(stoker_wants_cuda AND CMAKE_CUDA_COMPILER)
    # Later GPUs compile the last entry's PTX when they first meet it.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
    endif()
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.4)
      set(stoker_has_nvcc TRUE)
    endif()
  endif()
  if(NOT stoker_has_nvcc AND STOKER_CUDA AND NOT STOKER_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "STOKER_CUDA is on, which needs nvcc 12.4 or later on the PATH and CMake "
      "3.25.2 or later. Install those, or set it to AUTO.")
  endif()
  message(STATUS "Stoker's CUDA kernels are built: ${stoker_has_nvcc}")
endmacro()

function(stoker_add_cuda_kernels target)
  add_library(stoker_cuda OBJECT stoker/kernels/cuda/launch.cu)
  target_include_directories(stoker_cuda PRIVATE . ../include)
  target_link_libraries(stoker_cuda PRIVATE stoker::torch)
  target_compile_options(stoker_cuda PRIVATE --expt-relaxed-constexpr)
  set_target_properties(stoker_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  # CUDA's runtime is linked in, so that the library loads on a machine without it.
  find_library(STOKER_CUDART libcudart_static.a REQUIRED HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
  target_link_libraries(${target} PRIVATE
    "$<BUILD_INTERFACE:$<TARGET_OBJECTS:stoker_cuda>;${STOKER_CUDART}>" ${CMAKE_DL_LIBS} rt pthread)
  add_dependencies(${target} stoker_cuda)
endfunction()

# The layout of torch's class depends on NCCL's header, so only the one that came with torch will do.
function(stoker_add_nccl target)
  set(root "${STOKER_TORCH_ROOT}")
  file(GLOB nvidia_headers "${root}/../nvidia/*/include")
  if(NOT EXISTS "${root}/lib/libtorch_cuda.so" OR NOT EXISTS "${root}/../nvidia/nccl/include/nccl.h")
    return()
  endif()
  add_library(stoker_nccl MODULE stoker/distributed/comm/nccl.cpp)
  target_include_directories(stoker_nccl SYSTEM PRIVATE
    "${root}/../nvidia/nccl/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${nvidia_headers})
  target_link_libraries(stoker_nccl PRIVATE ${target} "${root}/lib/libtorch_cuda.so" "${root}/lib/libc10_cuda.so")
  set_target_properties(stoker_nccl PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib")
  install(TARGETS stoker_nccl LIBRARY DESTINATION lib)
endfunction()
