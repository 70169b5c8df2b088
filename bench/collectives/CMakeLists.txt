add_library(collective_bench OBJECT
  contender.cc
  field.cc
  gpu.cc
  job.cc
  main.cc
  measure.cc
  options.cc
  replay.cc
  report.cc
  workload.cc)
target_link_libraries(collective_bench PUBLIC freestep_engine freestep_watchdog nlohmann_json::nlohmann_json)
# What is timed lies in the engine.
target_compile_options(collective_bench PRIVATE $<$<CONFIG:Release>:-O1>)

add_executable(freestep-bench)
target_link_libraries(freestep-bench PRIVATE collective_bench)
set_target_properties(freestep-bench PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS freestep-bench DESTINATION freestep COMPONENT bench)

if(MPI_CXX_FOUND)
  target_compile_definitions(collective_bench PRIVATE FREESTEP_MPIEXEC="${MPIEXEC_EXECUTABLE}")
  target_link_libraries(collective_bench PUBLIC freestep_mpi)
endif()
if(FREESTEP_WITH_NCCL)
  target_compile_definitions(collective_bench PRIVATE FREESTEP_WITH_NCCL)
  target_link_libraries(collective_bench PUBLIC freestep_nccl)
  target_link_libraries(freestep-bench PRIVATE freestep_kernels ${NCCL_LIBRARY})
endif()
