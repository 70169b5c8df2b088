add_executable(watchdog_tests fuzz.cc record_test.cc verdict_test.cc)
target_link_libraries(watchdog_tests PRIVATE freestep_service GTest::gmock GTest::gtest_main)
gtest_discover_tests(watchdog_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 600)

add_executable(verdict_bench ${PROJECT_SOURCE_DIR}/bench/verdict.cc)
target_link_libraries(verdict_bench PRIVATE freestep_watchdog)
