# Sets FREESTEP_WITH_CUDA, and either cuda_version and cuda_architectures, or no_cuda_because.
include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)

# ON makes a build without CUDA an error, and OFF asks for one.
set(wanted "$ENV{FREESTEP_CUDA}")
if(NOT wanted MATCHES "^(ON|OFF|)$")
  message(FATAL_ERROR "The environment variable FREESTEP_CUDA is \"${wanted}\"; it must be ON or OFF")
endif()

if(wanted STREQUAL "OFF")
  set(no_cuda_because "FREESTEP_CUDA was OFF")
elseif(torch_cuda STREQUAL "None")
  set(no_cuda_because "torch ${torch_version} has no CUDA")
else()
  # Where torch's extensions look.
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    set(no_cuda_because "nvcc was not found")
  else()
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE about)
    string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" about "${about}")
    set(cuda_version ${CMAKE_MATCH_1})
    # The first with kernel arguments of more than 4 KiB.
    if(NOT cuda_version VERSION_GREATER_EQUAL 12.1)
      set(no_cuda_because "nvcc ${cuda_version} is older than 12.1")
      unset(CMAKE_CUDA_COMPILER CACHE)
    endif()
  endif()
endif()

if(no_cuda_because)
  if(wanted STREQUAL "ON")
    message(FATAL_ERROR "freestep cannot be built with CUDA, since ${no_cuda_because}. It needs a "
            "CUDA build of torch, and nvcc 12.1 or later on the PATH or under CUDA_HOME.")
  endif()
  message(WARNING "freestep is built for the CPU alone, since ${no_cuda_because}.")
  set(FREESTEP_WITH_CUDA OFF)
  unset(cuda_version)
  return()
endif()

freestep_cuda_architectures("$ENV{TORCH_CUDA_ARCH_LIST}" CMAKE_CUDA_ARCHITECTURES)
string(REGEX REPLACE "([0-9a-z]+)-real" "sm_\\1" cuda_architectures "${CMAKE_CUDA_ARCHITECTURES}")
string(REGEX REPLACE "([0-9a-z]+)-virtual" "compute_\\1" cuda_architectures "${cuda_architectures}")
string(REPLACE ";" " " cuda_architectures "${cuda_architectures}")
# nvcc 13.0 has no C++23. It also refuses GCC 16, whose only work for it here is a function that
# returns the kernels' addresses. CMake's test of nvcc sees only the flags.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS}" CACHE STRING "Flags for nvcc")
string(APPEND CMAKE_CUDA_FLAGS " -allow-unsupported-compiler -std=c++20")
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# It loads the driver on first use, so a program starts without one.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(FREESTEP_WITH_CUDA ON)
