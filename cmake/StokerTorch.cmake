# Defines stoker::torch, the LibTorch that Stoker and its users compile and link against.
#
# torch's own package file is not used: with PyPI's CUDA wheel it fails unless a CUDA toolkit is
# installed. The folder is STOKER_TORCH_ROOT if that is set, or else Python's torch package.

function(stoker_find_torch)
  if(NOT STOKER_TORCH_ROOT)
    if(NOT Python_EXECUTABLE)
      find_program(Python_EXECUTABLE NAMES python3 python REQUIRED)
    endif()
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE STOKER_TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  get_filename_component(root "${STOKER_TORCH_ROOT}" REALPATH)
  set(api "${root}/include/torch/csrc/api/include")
  if(NOT EXISTS "${api}/torch/version.h" OR NOT EXISTS "${root}/lib/libtorch_cpu.so")
    message(FATAL_ERROR "Stoker found no LibTorch in '${root}'. Install torch for "
      "'${Python_EXECUTABLE}', or set STOKER_TORCH_ROOT to the folder with its include/ and lib/.")
  endif()

  # Newer releases moved the numbers to a header of their own.
  file(GLOB headers "${api}/torch/version.h" "${root}/include/torch/headeronly/version.h")
  set(parts "")
  foreach(header IN LISTS headers)
    file(STRINGS "${header}" lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) [0-9]+")
    list(TRANSFORM lines REPLACE ".* " "")
    list(APPEND parts ${lines})
  endforeach()
  list(JOIN parts "." version)
  set(STOKER_TORCH_ROOT "${root}" PARENT_SCOPE)
  set(STOKER_TORCH_VERSION "${version}" PARENT_SCOPE)
  # The patch releases of a series, such as 2.16, share one C++ interface.
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" series "${version}")
  set(STOKER_TORCH_SERIES "${series}" PARENT_SCOPE)

  if(NOT TARGET stoker::torch)
    add_library(stoker::torch INTERFACE IMPORTED)
    set_target_properties(stoker::torch PROPERTIES
      INTERFACE_INCLUDE_DIRECTORIES "${root}/include;${api}"
      INTERFACE_LINK_LIBRARIES "${root}/lib/libtorch_cpu.so;${root}/lib/libc10.so"
      INTERFACE_LINK_OPTIONS "LINKER:-rpath-link,${root}/lib")
  endif()
endfunction()
