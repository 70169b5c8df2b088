add_library(freestep_watchdog STATIC
  folder.cc
  record_file.cc
  recorder.cc
  snapshot.cc
  verdict.cc
  wait_graph.cc
  watchdog.cc
  wording.cc)
target_include_directories(freestep_watchdog PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(freestep_watchdog PUBLIC freestep_abseil Threads::Threads)

if(NOT FREESTEP_BUILD_SERVICE)
  return()
endif()

add_library(freestep_service STATIC service/fleet.cc service/views.cc service/wire.cc)
target_link_libraries(freestep_service PUBLIC freestep_watchdog nlohmann_json::nlohmann_json)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS service/page.html)
file(READ service/page.html page)
file(CONFIGURE OUTPUT page.inc CONTENT "R\"page(@page@)page\"" @ONLY)

# Behind freestep watch, status and report. It needs neither Python nor torch.
add_executable(freestep-watch service/main.cc service/server.cc)
target_include_directories(freestep-watch PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(freestep-watch PRIVATE freestep_service freestep_http)
install(TARGETS freestep-watch DESTINATION freestep COMPONENT native)
