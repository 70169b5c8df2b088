find_package(Threads REQUIRED)

add_library(freestep_engine STATIC
  coordinator/coordinator.cc
  coordinator/replica.cc
  coordinator/weights.cc
  device/host_device.cc
  device/host_kernels.cc
  device/host_stream.cc
  device/scheduler.cc
  device/work_queue.cc
  gradients/bucketer.cc
  gradients/gradients.cc
  gradients/sum_plan.cc
  layout/model.cc
  layout/stripes.cc
  layout/units.cc
  transport/peer_group.cc
  transport/peer_transport.cc
  transport/shared_memory.cc)
target_include_directories(freestep_engine PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(freestep_engine
  PUBLIC freestep_abseil Threads::Threads
  PRIVATE hwy::hwy)
