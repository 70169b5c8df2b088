# Sets torch_folder, torch_version and torch_cuda (a version, or None).
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# Torch's own CMake package asks for the CUDA toolkit whenever torch is a CUDA build, so ask Python.
# pip hides the environment from a build through PYTHONPATH; the second try looks behind that, since
# the module works only with the very torch that it will be loaded beside.
set(query "import torch; print(torch.__path__[0], torch.__version__, torch.version.cuda, sep=';', end='')")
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
list(GET torch 2 torch_cuda)
