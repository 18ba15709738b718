# Finds torch and the PJRT header in the Python environment that Podling is built for.
# Torch's own CMake package is not used: with a CUDA build of torch it demands the CUDA toolkit.

function(ask_python variable code remedy)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "${code}" OUTPUT_VARIABLE answer
                  RESULT_VARIABLE failed OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${remedy}")
  endif()
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

set(how_to_install "Podling builds against the torch that is installed. Run:
  pip install torch scikit-build-core cmake ninja xla-cpu-pjrt
  pip install --no-build-isolation PATH_TO_PODLING")
set(locate "from importlib.util import find_spec; print(find_spec('@')")

string(REPLACE @ torch code "${locate}.submodule_search_locations[0])")
ask_python(TORCH_DIR "${code}" "torch is missing. ${how_to_install}")
ask_python(TORCH_VERSION "import runpy; print(runpy.run_path(r'${TORCH_DIR}/version.py')['__version__'])"
           "torch is broken. ${how_to_install}")
# Another torch in the same place must configure again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_DIR}/version.py)

if(NOT PJRT_INCLUDE_DIR)
  string(REPLACE @ xla_plugins.xla_cpu_pjrt code "${locate}.submodule_search_locations[0])")
  ask_python(PJRT_DIR "${code}" "xla-cpu-pjrt is missing. ${how_to_install}")
  set(PJRT_INCLUDE_DIR ${PJRT_DIR}/include)
endif()
