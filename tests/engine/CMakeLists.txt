add_library(simulator STATIC host_cluster.cc network.cc simulation.cc simulator.cc)
target_link_libraries(simulator PUBLIC freestep_engine GTest::gmock)

add_library(protocol_simulator STATIC protocol.cc script.cc)
target_link_libraries(protocol_simulator PUBLIC freestep_engine)

add_executable(protocol_bench ${PROJECT_SOURCE_DIR}/bench/protocol.cc)
target_link_libraries(protocol_bench PRIVATE protocol_simulator)

add_executable(engine_tests
  agreement_test.cc
  bucketer_test.cc
  coordinator_test.cc
  host_device_test.cc
  host_kernels_test.cc
  host_memory_test.cc
  peer_transport_test.cc
  replica_test.cc
  simulation_test.cc
  socket_tree_test.cc
  sum_plan_test.cc
  units_test.cc)
target_link_libraries(engine_tests PRIVATE protocol_simulator simulator hwy::hwy GTest::gtest_main)
gtest_discover_tests(engine_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)
