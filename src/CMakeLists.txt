stoker_use_ccache()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS stoker/*.cpp)
file(GLOB cpu_kernels CONFIGURE_DEPENDS stoker/kernels/cpu/*.cpp)
list(REMOVE_ITEM sources ${cpu_kernels} "${CMAKE_CURRENT_SOURCE_DIR}/stoker/distributed/comm/nccl.cpp")

add_library(stoker SHARED)
add_library(stoker::stoker ALIAS stoker)
target_compile_features(stoker PUBLIC cxx_std_20)
# The public headers are named by way of this folder, so that ccache takes their path as relative.
target_include_directories(stoker PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/../include>
  $<INSTALL_INTERFACE:include>)
target_link_libraries(stoker PUBLIC stoker::torch)
target_compile_options(stoker PRIVATE -fno-semantic-interposition)
if(NOT STOKER_SANITIZE)
  target_link_options(stoker PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(stoker PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")

set_source_files_properties(stoker/distributed/comm/gloo.cpp PROPERTIES
  COMPILE_OPTIONS "-isystem;${PROJECT_SOURCE_DIR}/cmake/gloo")
set_source_files_properties(stoker/runtime/cuda.cpp PROPERTIES
  COMPILE_DEFINITIONS "STOKER_WITH_CUDA=$<BOOL:${stoker_has_nvcc}>")
stoker_batch(sources)
target_sources(stoker PRIVATE ${sources})
stoker_precompile(stoker precompiled/library.h)

# One build of the CPU kernels. The linker keeps the first copy of an inline function that it meets,
# so builds must be added narrowest first.
function(stoker_add_kernel_build name)
  add_library(stoker_${name} OBJECT ${cpu_kernels})
  target_include_directories(stoker_${name} PRIVATE . ../include)
  target_link_libraries(stoker_${name} PRIVATE stoker::torch)
  target_compile_options(stoker_${name} PRIVATE
    -ffp-contract=fast -fno-math-errno -fvisibility=hidden ${ARGN})
  stoker_precompile(stoker_${name} precompiled/kernels.h)
  target_link_libraries(stoker PRIVATE $<BUILD_INTERFACE:$<TARGET_OBJECTS:stoker_${name}>>)
  add_dependencies(stoker stoker_${name})
endfunction()

stoker_add_kernel_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  stoker_add_kernel_build(avx2 -DSTOKER_AVX2 -mavx2 -mfma -mf16c -mtune=skylake)
  stoker_add_kernel_build(avx512 -DSTOKER_AVX512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma
    -mtune=skylake-avx512 -mprefer-vector-width=512)
  # AVX2's tile takes 15 of the 16 vector registers. When GCC allocates them loop by loop, it keeps
  # sums on the stack in the innermost one, which costs a matmul more than a quarter of its speed.
  set(is_gcc_for_avx2 "$<AND:$<CXX_COMPILER_ID:GNU>,$<STREQUAL:$<TARGET_PROPERTY:NAME>,stoker_avx2>>")
  set_source_files_properties(stoker/kernels/cpu/fma_tile.cpp PROPERTIES
    COMPILE_OPTIONS "$<${is_gcc_for_avx2}:-fira-region=one>")
endif()

if(stoker_has_nvcc)
  stoker_add_cuda_kernels(stoker)
  stoker_add_nccl(stoker)
endif()

include(CMakePackageConfigHelpers)
configure_file(../cmake/stokerConfig.cmake.in stokerConfig.cmake @ONLY)
write_basic_package_version_file(stokerConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS stoker EXPORT stokerTargets LIBRARY DESTINATION lib)
install(EXPORT stokerTargets NAMESPACE stoker:: DESTINATION lib/cmake/stoker)
install(DIRECTORY ../include/stoker DESTINATION include)
install(FILES ../cmake/StokerTorch.cmake "${CMAKE_CURRENT_BINARY_DIR}/stokerConfig.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/stokerConfigVersion.cmake" DESTINATION lib/cmake/stoker)
