# Abseil, Highway, cpp-httplib and nlohmann/json: the system's if it has them, or else fetched at a pinned version.
include(FetchContent)

function(freestep_fetch name repository commit)
  # Only what is linked gets built, and none of it is installed.
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${commit} EXCLUDE_FROM_ALL SYSTEM)
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  FetchContent_MakeAvailable(${name})
endfunction()

# Abseil is always linked statically, so that another copy in the same process, as in gRPC or
# TensorFlow, never meets ours. A distribution's CMake package names only its shared libraries.
find_library(FREESTEP_ABSEIL_ARCHIVE libabsl_strings.a)
if(FREESTEP_ABSEIL_ARCHIVE AND NOT torch_old_abi)
  get_filename_component(folder ${FREESTEP_ABSEIL_ARCHIVE} DIRECTORY)
  file(GLOB archives ${folder}/libabsl_*.a)
  find_path(FREESTEP_ABSEIL_HEADERS absl/strings/str_cat.h)
  set(archives -Wl,--start-group ${archives} -Wl,--end-group)
  try_compile(FREESTEP_SYSTEM_ABSEIL
              SOURCES ${CMAKE_CURRENT_LIST_DIR}/abseil_probe.cc ${CMAKE_CURRENT_LIST_DIR}/abseil_throw.cc
              COMPILE_DEFINITIONS -fPIC -I${FREESTEP_ABSEIL_HEADERS}
              LINK_OPTIONS -shared -Wl,--exclude-libs,ALL -Wl,--no-undefined
              LINK_LIBRARIES ${archives})
endif()
add_library(freestep_abseil INTERFACE)
if(FREESTEP_SYSTEM_ABSEIL)
  add_library(abseil_throw STATIC ${CMAKE_CURRENT_LIST_DIR}/abseil_throw.cc)
  target_include_directories(abseil_throw SYSTEM PUBLIC ${FREESTEP_ABSEIL_HEADERS})
  # Older releases include <ciso646>, which has a #warning.
  target_compile_options(abseil_throw PUBLIC -Wno-cpp)
  target_link_options(abseil_throw INTERFACE LINKER:--undefined=freestep_abseil_throw)
  target_link_libraries(abseil_throw INTERFACE ${archives})
  target_link_libraries(freestep_abseil INTERFACE abseil_throw)
else()
  freestep_fetch(absl https://github.com/abseil/abseil-cpp.git
                 2065f4ded0558c6f89fee67c8e5228feb4eb960e) # 20260817.0
  target_link_libraries(freestep_abseil INTERFACE absl::cleanup absl::strings absl::function_ref)
endif()

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  freestep_fetch(hwy https://github.com/google/highway.git
                 2607d3b5b0113992fe84d3848859eae13b3b52c1) # 1.4.0
  add_library(hwy::hwy ALIAS hwy)
endif()

find_package(nlohmann_json 3.10 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  freestep_fetch(json https://github.com/nlohmann/json.git
                 55f93686c01528224f448c19128836e7df245f72) # 3.12.0
endif()

if(NOT FREESTEP_BUILD_SERVICE)
  return()
endif()

# A distribution's build of it needs the definitions that it was made with.
find_package(PkgConfig QUIET)
if(PkgConfig_FOUND AND NOT torch_old_abi)
  pkg_check_modules(httplib QUIET IMPORTED_TARGET GLOBAL cpp-httplib>=0.11)
endif()
if(httplib_FOUND)
  add_library(freestep_http ALIAS PkgConfig::httplib)
else()
  foreach(part OPENSSL ZLIB BROTLI ZSTD)
    set(HTTPLIB_USE_${part}_IF_AVAILABLE OFF CACHE BOOL "")
  endforeach()
  freestep_fetch(httplib https://github.com/yhirose/cpp-httplib.git
                 ed77289bd395e72632b1b6870521cce2a590ad41) # 0.73.0
  add_library(freestep_http ALIAS httplib)
endif()
