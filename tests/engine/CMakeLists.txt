add_library(simulator STATIC simulation.cc simulator.cc)
target_link_libraries(simulator PUBLIC freestep_engine GTest::gmock)

add_executable(engine_tests
  bucketer_test.cc
  coordinator_test.cc
  host_cluster.cc
  host_device_test.cc
  host_kernels_test.cc
  host_memory_test.cc
  peer_transport_test.cc
  replica_test.cc
  simulation_test.cc
  sum_plan_test.cc
  units_test.cc)
target_link_libraries(engine_tests PRIVATE simulator hwy::hwy GTest::gtest_main)
gtest_discover_tests(engine_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
