find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# Torch's own CMake package asks for the CUDA toolkit whenever torch is a CUDA build, so ask Python.
# pip hides the environment from a build through PYTHONPATH; the second try looks behind that, since
# the module works only with the very torch that it will be loaded beside.
set(query "import torch; print(torch.__path__[0], torch.__version__, sep=';', end='')")
foreach(environment "" "--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
  execute_process(COMMAND ${CMAKE_COMMAND} -E env ${environment} ${Python_EXECUTABLE} -c "${query}"
                  OUTPUT_VARIABLE torch ERROR_QUIET)
  if(torch)
    break()
  endif()
endforeach()
if(NOT torch)
  message(FATAL_ERROR "freestep is built against the torch that you train with, and "
          "${Python_EXECUTABLE} has none. Install torch first; with uv, also install "
          "scikit-build-core and pass --no-build-isolation.")
endif()
list(GET torch 0 torch_folder)
list(GET torch 1 torch_version)

Python_add_library(_native MODULE WITH_SOABI
  flat_weights.cc
  gradient_sink.cc
  huge_pages.cc
  module.cc
  runtime.cc
  saved_tensors.cc
  sharded_model.cc
  sharded_parameter.cc
  tensor_memory.cc)
# pybind11 comes from torch's include folder too: the two must agree on it.
target_include_directories(_native SYSTEM PRIVATE ${torch_folder}/include)
target_link_directories(_native PRIVATE ${torch_folder}/lib)
target_link_libraries(_native PRIVATE freestep_engine c10 torch_cpu torch_python)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)

file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt ${torch_version})
install(TARGETS _native DESTINATION freestep COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt DESTINATION freestep COMPONENT python)
install(FILES ${PROJECT_SOURCE_DIR}/python_shim/freestep.pth DESTINATION . COMPONENT python)
