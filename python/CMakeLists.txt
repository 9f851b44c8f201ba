stoker_use_ccache()

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
stoker_batch(sources)

# pybind11 comes from torch's headers, so that both sides agree on its ABI.
Python_add_library(_C MODULE WITH_SOABI ${sources})
set_target_properties(_C PROPERTIES
  CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
target_compile_options(_C PRIVATE -O1)  # They only pass calls on, and compile much sooner so.
stoker_precompile(_C precompiled.h)  # Before the link, or it would wait for the library's header.
# The library is linked as a file and its headers are named by way of this folder, so that ccache
# takes their path as relative.
target_include_directories(_C PRIVATE ../src ../include)
target_link_libraries(_C PRIVATE
  $<TARGET_LINKER_FILE:stoker> "${STOKER_TORCH_ROOT}/lib/libtorch_python.so" stoker::torch)
add_dependencies(_C stoker)

configure_file(_build.py.in _build.py @ONLY)
install(TARGETS _C LIBRARY DESTINATION .)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build.py" DESTINATION .)
