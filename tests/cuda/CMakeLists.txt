add_library(fake_cuda OBJECT fake_memory.cc fake_runtime.cc fake_streams.cc)
# With the above, for programs that were written for a real GPU.
add_library(fake_gpu OBJECT one_gpu.cc)
add_library(kernel_cases OBJECT kernels_test.cc)
foreach(library fake_cuda fake_gpu kernel_cases)
  target_link_libraries(${library} PUBLIC freestep_cuda)
endforeach()
target_link_libraries(kernel_cases PUBLIC GTest::gmock GTest::gtest_main)

# tests/gpu/run runs this one.
add_executable(kernel_tests)
target_link_libraries(kernel_tests PRIVATE kernel_cases freestep_cuda freestep_kernels)
install(TARGETS kernel_tests DESTINATION freestep COMPONENT gpu_tests EXCLUDE_FROM_ALL)

add_executable(kernel_tests_on_fake)
target_link_libraries(kernel_tests_on_fake PRIVATE kernel_cases fake_cuda fake_gpu)

add_executable(cuda_tests cuda_rank.cc fake_test.cc placement_test.cc simulation_test.cc)
target_link_libraries(cuda_tests PRIVATE simulator fake_cuda GTest::gtest_main)

if(FREESTEP_WITH_NCCL)
  target_sources(fake_cuda PRIVATE fake_nccl.cc)
  # NCCL's public types hold private ones here, which GCC allows only in a main file.
  set_source_files_properties(fake_nccl.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(fake_cuda PUBLIC freestep_nccl)
  target_sources(cuda_tests PRIVATE nccl_test.cc)
  if(FREESTEP_BUILD_BENCH)
    add_executable(collective_bench_on_fake)
    target_link_libraries(collective_bench_on_fake PRIVATE collective_bench fake_cuda fake_gpu)
  endif()
endif()

foreach(program kernel_tests_on_fake cuda_tests)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
endforeach()

add_executable(kernel_bench_on_fake)
target_link_libraries(kernel_bench_on_fake PRIVATE kernel_timing fake_cuda fake_gpu)
