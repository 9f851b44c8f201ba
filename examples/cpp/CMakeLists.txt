# This folder is also a project of its own, and a model for yours:
#   cmake -B build -DCMAKE_PREFIX_PATH="$(python -c 'import stoker; print(stoker.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.22)
project(stoker_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(stoker REQUIRED)
endif()

foreach(name gpt shakespeare)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE stoker::stoker)
endforeach()
