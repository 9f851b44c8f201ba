# Adds the CUDA kernels to a target where nvcc is there, and NCCL where torch's package has it too.

set(STOKER_CUDA AUTO CACHE STRING
  "Build the CUDA kernels: ON, OFF, or AUTO to do so if nvcc works and torch has CUDA")

# Clears stoker_why_no_nvcc if that release will do. The kernels bring their own CUDA runtime, and
# one of a later major release than torch's would refuse a driver that serves torch.
function(stoker_check_nvcc release)
  set(torch_major "")
  if(EXISTS "${STOKER_TORCH_ROOT}/version.py")
    file(STRINGS "${STOKER_TORCH_ROOT}/version.py" line REGEX "^cuda.* = '[0-9]+")
    string(REGEX REPLACE "^[^']*'([0-9]+).*" "\\1" torch_major "${line}")
  endif()
  string(REGEX MATCH "^[0-9]+" major "${release}")
  if(torch_major AND major GREATER torch_major)
    set(stoker_why_no_nvcc
      "nvcc ${release} is too new for a torch of CUDA ${torch_major}. Put one of that CUDA on the PATH"
      PARENT_SCOPE)
  elseif(release VERSION_GREATER_EQUAL 12.4)
    set(stoker_why_no_nvcc "" PARENT_SCOPE)
  endif()
endfunction()

# Sets stoker_has_nvcc. A macro, since a language must be enabled outside any function.
macro(stoker_find_nvcc)
  set(stoker_has_nvcc FALSE)
  set(stoker_why_no_nvcc "nvcc 12.4 or later and CMake 3.25.2 or later are needed. Put them on the PATH")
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
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE stoker_nvcc)
    string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" stoker_nvcc "${stoker_nvcc}")
    stoker_check_nvcc(${stoker_nvcc})
  endif()
  if(stoker_wants_cuda AND NOT stoker_why_no_nvcc)
    # Later GPUs compile the last entry's PTX when they first meet it.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      if(stoker_nvcc VERSION_LESS 12.8)
        set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
      else()
        set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100-real 120)
      endif()
    endif()
    enable_language(CUDA)
    set(stoker_has_nvcc TRUE)
  elseif(stoker_wants_cuda AND NOT STOKER_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "STOKER_CUDA is on, but ${stoker_why_no_nvcc}, or set it to AUTO.")
  elseif(stoker_wants_cuda)
    message(STATUS "For Stoker's CUDA kernels, ${stoker_why_no_nvcc}.")
  endif()
  message(STATUS "Stoker's CUDA kernels are built: ${stoker_has_nvcc}")
endmacro()

function(stoker_add_cuda_kernels target)
  add_library(stoker_cuda OBJECT stoker/kernels/cuda/launch.cu)
  target_include_directories(stoker_cuda PRIVATE . ../include)
  target_link_libraries(stoker_cuda PRIVATE stoker::torch)
  target_compile_options(stoker_cuda PRIVATE --expt-relaxed-constexpr --threads=0)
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
