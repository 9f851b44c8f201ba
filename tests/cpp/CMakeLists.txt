find_package(GTest QUIET)
if(NOT GTest_FOUND)
  # Building and installing Stoker must not need GoogleTest, but testing it must not pass without.
  add_test(NAME googletest_is_installed COMMAND sh -c
    "echo 'GoogleTest was not found. Install it (libgtest-dev) and run make test again.'; exit 1")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(stoker_tests ${sources})
target_link_libraries(stoker_tests PRIVATE stoker GTest::gtest_main)
target_compile_options(stoker_tests PRIVATE -O0)  # Much quicker to build, and the library is not.
add_test(NAME stoker_tests COMMAND stoker_tests)
