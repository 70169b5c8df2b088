find_package(Threads REQUIRED)

add_library(freestep_engine STATIC
  coordinator/coordinator.cc
  coordinator/replica.cc
  coordinator/weights.cc
  device/host_buffer.cc
  device/host_device.cc
  device/host_kernels.cc
  device/host_memory.cc
  device/host_stream.cc
  device/scheduler.cc
  device/shared_memory.cc
  device/work_queue.cc
  gradients/bucketer.cc
  gradients/gradients.cc
  gradients/sum_plan.cc
  layout/model.cc
  layout/stripes.cc
  layout/units.cc
  transport/collective/agreement.cc
  transport/collective/collective_transport.cc
  transport/collective/host_backend.cc
  transport/collective/link.cc
  transport/collective/mover.cc
  transport/collective/order.cc
  transport/collective/socket_tree.cc
  transport/collective/store.cc
  transport/collective/vote.cc
  transport/collective/voter.cc
  transport/peer_group.cc
  transport/peer_memory.cc
  transport/peer_probe.cc
  transport/peer_transport.cc
  transport/purpose.cc)
target_include_directories(freestep_engine PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(freestep_engine
  PUBLIC freestep_abseil Threads::Threads
  PRIVATE hwy::hwy)

if(FREESTEP_WITH_CUDA)
  # The back end needs CUDA's headers alone. A program adds freestep_kernels, which brings the
  # runtime, or else the tests' fake of both.
  add_library(freestep_cuda STATIC device/cuda/cuda_device.cc device/cuda/cuda_stream.cc)
  target_include_directories(freestep_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(freestep_cuda PUBLIC freestep_engine ${CMAKE_DL_LIBS})

  add_library(freestep_kernels OBJECT device/cuda/kernels.cu)
  target_include_directories(freestep_kernels PRIVATE ${PROJECT_SOURCE_DIR})
endif()

if(FREESTEP_WITH_NCCL)
  # A program adds NCCL_LIBRARY, or else the tests' fake.
  add_library(freestep_nccl STATIC transport/collective/nccl_backend.cc)
  target_include_directories(freestep_nccl SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  target_link_libraries(freestep_nccl PUBLIC freestep_cuda)
endif()

if(MPI_CXX_FOUND)
  add_library(freestep_mpi STATIC transport/collective/mpi_backend.cc)
  target_link_libraries(freestep_mpi PUBLIC freestep_engine MPI::MPI_CXX)
endif()

add_subdirectory(watchdog)
