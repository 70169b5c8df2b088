# Sets torch_folder, torch_version, torch_cuda (a version, or None), torch_old_abi and torch_pybind_tags.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# Torch's own CMake package asks for the CUDA toolkit whenever torch is a CUDA build, so ask Python.
# pip hides the environment from a build through PYTHONPATH; the second try looks behind that, since
# the module works only with the very torch that it will be loaded beside.
set(query [=[
import torch
tags = {name: getattr(torch._C, f"_PYBIND11_{name}", None) for name in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")}
facts = torch.__path__[0], torch.__version__, torch.version.cuda, not torch.compiled_with_cxx11_abi()
print(*facts, *(f'PYBIND11_{name}="{tag}"' for name, tag in tags.items() if tag), sep=chr(59), end="")
]=])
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
# Up to 2.6, torch's wheels have the std::string of before C++11. No C++ library of the system has it.
list(GET torch 3 torch_old_abi)
if(torch_old_abi)
  add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=0)
endif()
# Older releases share their pybind11 types only with modules that have the same tags.
set(torch_pybind_tags ${torch})
list(FILTER torch_pybind_tags INCLUDE REGEX "^PYBIND11_")
