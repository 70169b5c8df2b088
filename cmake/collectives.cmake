# Sets FREESTEP_WITH_NCCL with NCCL_INCLUDE_DIR and NCCL_LIBRARY, and MPI_CXX_FOUND.

set(FREESTEP_WITH_NCCL OFF)
if(FREESTEP_WITH_CUDA)
  # First the copy that torch's wheel depends on, which is the one that torch loads.
  set(homes ${torch_folder}/../nvidia/nccl $ENV{NCCL_HOME} ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT})
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${homes} PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${homes} PATH_SUFFIXES lib lib64)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    set(FREESTEP_WITH_NCCL ON)
  else()
    message(WARNING "freestep is built without NCCL, which jobs on several hosts need. Set NCCL_HOME.")
  endif()
endif()

# No training job needs it.
if(FREESTEP_BUILD_BENCH)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
