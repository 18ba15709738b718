cmake_minimum_required(VERSION 3.25)
project(podling LANGUAGES CXX)

option(PODLING_TESTS "Build the GoogleTest tests of the layers below PyTorch" OFF)
set(PODLING_SANITIZE "" CACHE STRING "thread or address")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  # With relative paths, a clone elsewhere, such as pip's, finds this one's objects, except those
  # with a precompiled header. ccache takes no such header without that sloppiness.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${CMAKE_SOURCE_DIR}/src
      "CCACHE_SLOPPINESS=pch_defines,time_macros" ${CCACHE})
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
include(cmake/dependencies.cmake)

# One library per layer; each links only the one above it.
function(add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.cc)
  add_library(${name} OBJECT ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

add_layer(hlo)
target_include_directories(hlo PUBLIC src)
target_include_directories(hlo SYSTEM PUBLIC ${TORCH_DIR}/include) # for fmt
target_compile_definitions(hlo PUBLIC FMT_HEADER_ONLY)
target_compile_options(hlo PUBLIC -Wall)

# Parsing the headers that a layer's files share takes about half of their time.
add_layer(passes hlo)
target_precompile_headers(passes PRIVATE <hlo/ops/ops.h>)

add_layer(runtime hlo ${CMAKE_DL_LIBS} Threads::Threads)
target_include_directories(runtime SYSTEM PRIVATE ${PJRT_INCLUDE_DIR})

add_layer(graph passes runtime)
target_precompile_headers(graph PRIVATE <graph/recording/step.h>)

add_layer(ops hlo)
# A lowering runs once per signature, so its build time matters more than its speed.
target_compile_options(ops PRIVATE -Og)
target_precompile_headers(ops PRIVATE <ops/core/lowering.h>)

add_layer(aten graph ops ${TORCH_DIR}/lib/libc10.so ${TORCH_DIR}/lib/libtorch_cpu.so)
target_compile_definitions(aten PUBLIC AT_PER_OPERATOR_HEADERS)
target_precompile_headers(aten PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h>
                          <torch/library.h>)

add_layer(backends aten)
target_include_directories(backends SYSTEM PRIVATE ${PJRT_INCLUDE_DIR})

file(GLOB bindings CONFIGURE_DEPENDS src/python/*.cc)
Python_add_library(_engine MODULE WITH_SOABI ${bindings})
target_link_libraries(_engine PRIVATE hlo passes runtime graph ops aten backends
                      ${TORCH_DIR}/lib/libtorch_python.so)
target_include_directories(_engine SYSTEM PRIVATE ${TORCH_DIR}/include/torch/csrc/api/include)
target_compile_options(_engine PRIVATE -Os)
target_precompile_headers(_engine PRIVATE <torch/csrc/utils/pybind.h> <pybind11/stl.h>)

# Lowerings share no state and own no memory, and would take a third of the time to build.
if(PODLING_SANITIZE)
  foreach(target hlo passes runtime graph aten backends _engine)
    target_compile_options(${target} PRIVATE -fsanitize=${PODLING_SANITIZE} -Og -g1)
  endforeach()
  # Its target_clones are resolved before the sanitizer's own functions are.
  set_source_files_properties(src/backends/cpu/row_product.cc PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
  target_link_options(hlo PUBLIC -fsanitize=${PODLING_SANITIZE})
endif()

# Checked before the extension is loaded, which under another torch could crash.
file(CONFIGURE OUTPUT _build.py CONTENT
     "VERSION = \"${SKBUILD_PROJECT_VERSION_FULL}\"\nTORCH_VERSION = \"${TORCH_VERSION}\"\n")
install(TARGETS _engine DESTINATION podling)
install(FILES ${CMAKE_BINARY_DIR}/_build.py DESTINATION podling)

if(PODLING_TESTS)
  add_subdirectory(tests/engine)
endif()
