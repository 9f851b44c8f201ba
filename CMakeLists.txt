cmake_minimum_required(VERSION 3.22)
project(stoker VERSION 0.1.0 LANGUAGES CXX)

option(STOKER_PYTHON "Build the Python extension" OFF)
option(STOKER_DEVELOP "Build the tests and examples, with warnings as errors" OFF)
option(STOKER_FETCH_GTEST "Download GoogleTest if it is not installed" OFF)
option(STOKER_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(STOKER_CCACHE ccache)
if(STOKER_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${STOKER_CCACHE}")
endif()

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(STOKER_DEVELOP)
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
endif()
if(STOKER_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -g1
    -O1 -w)  # The instrumentation sets off false warnings.
  add_link_options(-fsanitize=address,undefined)
endif()

if(STOKER_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
if(SKBUILD)
  # pip hides the installed torch from an isolated build.
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tools/torch_pin.py"
    OUTPUT_VARIABLE STOKER_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
include(cmake/StokerTorch.cmake)
stoker_find_torch()
if(STOKER_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Stoker needs torch 2.11 or later, but ${STOKER_TORCH_ROOT} is "
    "${STOKER_TORCH_VERSION}. Upgrade torch.")
endif()

add_subdirectory(src)
if(STOKER_PYTHON)
  add_subdirectory(python)
endif()
if(STOKER_DEVELOP)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples/cpp)
  add_subdirectory(benchmarks)
endif()
