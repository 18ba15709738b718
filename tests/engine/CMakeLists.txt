find_package(GTest)
if(NOT GTest_FOUND)
  add_custom_target(engine_check ${CMAKE_COMMAND} -E echo
                    "GoogleTest is not installed, so the C++ tests were NOT run." VERBATIM)
  return()
endif()

file(GLOB tests CONFIGURE_DEPENDS *.cc)
add_executable(engine_tests EXCLUDE_FROM_ALL ${tests})
target_link_libraries(engine_tests PRIVATE hlo runtime graph GTest::gtest_main)
target_include_directories(engine_tests SYSTEM PRIVATE ${PJRT_INCLUDE_DIR})
target_compile_options(engine_tests PRIVATE -O0)
add_custom_target(engine_check engine_tests --gtest_brief=1 USES_TERMINAL)
