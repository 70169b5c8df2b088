find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(engine_tests
  bucketer_test.cc
  coordinator_test.cc
  host_device_test.cc
  host_kernels_test.cc
  peer_transport_test.cc
  replica_test.cc
  simulation.cc
  simulation_test.cc
  simulator.cc
  sum_plan_test.cc
  units_test.cc)
target_link_libraries(engine_tests PRIVATE freestep_engine hwy::hwy GTest::gmock GTest::gtest_main)
gtest_discover_tests(engine_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
