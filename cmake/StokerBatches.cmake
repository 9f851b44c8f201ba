# Most of a file's time, for the compiler and for clang-tidy, goes on torch's headers. So the files
# of a folder are compiled in batches, and their private names must differ.

set(STOKER_BATCH 10 CACHE STRING "The most files compiled as one. With 1, an edit rebuilds least")

# Leaves the last file of each batch in the list, and has the others included ahead of it. A file with
# flags of its own stays alone. CMake's unity builds would keep copies of the sources from sharing a ccache.
function(stoker_batch list)
  set(folders "")
  foreach(file IN LISTS ${list})
    get_source_file_property(options "${file}" COMPILE_OPTIONS)
    get_source_file_property(definitions "${file}" COMPILE_DEFINITIONS)
    if(NOT options AND NOT definitions)
      cmake_path(GET file PARENT_PATH folder)
      string(MAKE_C_IDENTIFIER "${folder}" folder)
      list(APPEND folders ${folder})
      list(APPEND in_${folder} "${file}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES folders)

  foreach(folder IN LISTS folders)
    list(LENGTH in_${folder} count)
    math(EXPR batches "(${count} + ${STOKER_BATCH} - 1) / ${STOKER_BATCH}")
    math(EXPR size "(${count} + ${batches} - 1) / ${batches}")
    math(EXPR last "${count} - 1")
    foreach(first RANGE 0 ${last} ${size})
      list(SUBLIST in_${folder} ${first} ${size} ahead)
      list(POP_BACK ahead named)
      # GCC takes any included file for a header, where a class may not use a private type.
      set(options $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
      foreach(file IN LISTS ahead)
        list(APPEND options -include "${file}")
        list(REMOVE_ITEM ${list} "${file}")
      endforeach()
      set_source_files_properties("${named}" PROPERTIES COMPILE_OPTIONS "${options}")
    endforeach()
  endforeach()
  set(${list} "${${list}}" PARENT_SCOPE)
endfunction()
