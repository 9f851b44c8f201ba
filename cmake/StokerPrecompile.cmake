# Compiles the outside headers that a target's files share just once. target_precompile_headers would
# put its -include behind a batch's, where GCC ignores it, and its absolute paths would keep copies of
# the sources from sharing a ccache.

include(CMakeDependentOption)
cmake_dependent_option(STOKER_PRECOMPILE "Precompile torch's headers, which takes 1.5 GB of disk" ON
  "CMAKE_CXX_COMPILER_ID STREQUAL GNU;STOKER_BATCH GREATER 1" OFF)

# `header` is compiled with the flags of `target` and included ahead of its files, as both are by now.
function(stoker_precompile target header)
  if(NOT STOKER_PRECOMPILE)
    return()
  endif()
  add_library(${target}_header OBJECT ${header})
  set_source_files_properties(${header} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++-header)
  foreach(name COMPILE_OPTIONS CXX_VISIBILITY_PRESET LINK_LIBRARIES)
    get_property(value TARGET ${target} PROPERTY ${name})
    set_property(TARGET ${target}_header PROPERTY ${name} ${value})
  endforeach()
  target_link_libraries(${target}_header PRIVATE stoker::torch)

  # GCC takes NAME.gch in place of NAME. The name is relative to the folder in which the compiler runs.
  set(name precompiled/${target}.h)
  if(CMAKE_GENERATOR MATCHES Ninja)
    set(copy "${CMAKE_BINARY_DIR}/${name}")
  else()
    set(copy "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  endif()
  configure_file(${header} "${copy}" COPYONLY)
  set(compiled $<TARGET_OBJECTS:${target}_header>)
  set(CMAKE_ADD_CUSTOM_COMMAND_DEPENDS_EXPLICIT_ONLY ON)  # Else it waits for all that `target` links.
  add_custom_command(OUTPUT "${copy}.gch" COMMAND ln -sf ${compiled} "${copy}.gch"
    DEPENDS ${target}_header ${compiled} VERBATIM)

  get_property(sources TARGET ${target} PROPERTY SOURCES)
  set_property(SOURCE ${sources} APPEND PROPERTY OBJECT_DEPENDS "${copy}.gch")
  target_compile_options(${target} PRIVATE "SHELL:-include ${name}" -Winvalid-pch)
endfunction()
