# The C++ side of the tests that cross languages and processes.
foreach(name peer ranks)
  add_executable(${name} peer/${name}.cpp)
  target_link_libraries(${name} PRIVATE stoker)
  target_compile_options(${name} PRIVATE -O0)
endforeach()

# Stand-ins for NVIDIA's driver and NVML, which one test puts on the library path.
foreach(name cuda nvidia-ml)
  add_library(stand_in_${name} SHARED stand_ins/nvidia.cpp)
  set_target_properties(stand_in_${name} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY stand_ins/${name})
endforeach()

add_library(stand_in_gpu SHARED
  stand_ins/gpu.cpp stand_ins/gpu_autocast.cpp stand_ins/gpu_kernels.cpp stand_ins/nccl.cpp)
target_link_libraries(stand_in_gpu PRIVATE stoker)
target_compile_options(stand_in_gpu PRIVATE -O0)
set_source_files_properties(stand_ins/gpu_kernels.cpp PROPERTIES COMPILE_OPTIONS
  "-O1;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

find_package(GTest QUIET)
if(NOT GTest_FOUND)
  # Only `make test` asks for the download, so that the other targets work without a network.
  if(NOT STOKER_FETCH_GTEST)
    return()
  endif()
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
  FetchContent_Declare(googletest
    GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
stoker_batch(sources)
add_executable(stoker_tests ${sources})
target_link_libraries(stoker_tests PRIVATE stoker GTest::gtest_main)
target_compile_options(stoker_tests PRIVATE -O0)  # Much quicker to build, and the library is not.
add_test(NAME stoker_tests COMMAND stoker_tests)
