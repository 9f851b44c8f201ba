# This folder is also a project of its own, and a model for yours:
#   cmake -B build -DCMAKE_PREFIX_PATH="$(python -c 'import stoker; print(stoker.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.22)
project(stoker_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(stoker REQUIRED)
endif()

add_executable(gpt gpt.cpp)
target_link_libraries(gpt PRIVATE stoker::stoker)
