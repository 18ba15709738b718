# Finds torch and the PJRT header in the Python environment that Podling is built for.
# Torch's own CMake package is not used: with a CUDA build of torch it demands the CUDA toolkit.

function(ask_python variable code remedy)
  # pip isolates a build through variables, and with -E Python sees the user's torch again.
  foreach(flag "" -E)
    execute_process(COMMAND ${Python_EXECUTABLE} ${flag} -c "${code}" OUTPUT_VARIABLE answer
                    RESULT_VARIABLE failed OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(NOT failed)
      set(${variable} "${answer}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "${remedy}")
endfunction()

set(how_to_install "Podling builds against the torch that is installed. Run:
  pip install torch scikit-build-core cmake ninja xla-cpu-pjrt
  pip install --no-build-isolation PATH_TO_PODLING PATH_TO_PODLING/packaging/torch_xla")
set(locate "import importlib.util, os
print(os.path.realpath(importlib.util.find_spec('@').submodule_search_locations[0]))")

string(REPLACE @ torch code "${locate}")
ask_python(TORCH_DIR "${code}" "torch is missing. ${how_to_install}")
ask_python(TORCH_VERSION "import runpy; print(runpy.run_path(r'${TORCH_DIR}/version.py')['__version__'])"
           "torch is broken. ${how_to_install}")
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Podling needs torch 2.11 or later, but ${TORCH_VERSION} is installed. Run:
  pip install --upgrade torch")
endif()
# Another torch in the same place must configure again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_DIR}/version.py)

if(NOT PJRT_INCLUDE_DIR)
  string(REPLACE @ xla_plugins.xla_cpu_pjrt code "${locate}")
  ask_python(PJRT_DIR "${code}" "xla-cpu-pjrt is missing. ${how_to_install}")
  set(PJRT_INCLUDE_DIR ${PJRT_DIR}/include)
endif()
