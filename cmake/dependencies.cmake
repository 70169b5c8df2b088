# Abseil, Highway, cpp-httplib and nlohmann/json: the system's if it has them, or else fetched at a pinned version.
include(FetchContent)

function(freestep_fetch name repository commit)
  FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${commit})
  set(BUILD_SHARED_LIBS OFF)
  set(BUILD_TESTING OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  FetchContent_MakeAvailable(${name})
  # Only what is linked gets built, and none of it is installed.
  FetchContent_GetProperties(${name} SOURCE_DIR source)
  set_property(DIRECTORY ${source} PROPERTY EXCLUDE_FROM_ALL ON)
endfunction()

# Abseil is always linked statically, so that another copy in the same process, as in gRPC or
# TensorFlow, never meets ours. A distribution's CMake package names only its shared libraries.
find_library(FREESTEP_ABSEIL_ARCHIVE libabsl_strings.a)
if(FREESTEP_ABSEIL_ARCHIVE AND NOT torch_old_abi)
  get_filename_component(folder ${FREESTEP_ABSEIL_ARCHIVE} DIRECTORY)
  file(GLOB archives ${folder}/libabsl_*.a)
  find_path(FREESTEP_ABSEIL_HEADERS absl/strings/str_cat.h)
  set(archives -Wl,--start-group ${archives} -Wl,--end-group)
  try_compile(FREESTEP_SYSTEM_ABSEIL ${PROJECT_BINARY_DIR}/abseil_probe
              SOURCES ${CMAKE_CURRENT_LIST_DIR}/abseil_probe.cc ${CMAKE_CURRENT_LIST_DIR}/abseil_throw.cc
              COMPILE_DEFINITIONS -fPIC -I${FREESTEP_ABSEIL_HEADERS}
              LINK_OPTIONS -shared -Wl,--exclude-libs,ALL -Wl,--no-undefined
              LINK_LIBRARIES ${archives})
endif()
add_library(freestep_abseil INTERFACE)
if(FREESTEP_SYSTEM_ABSEIL)
  add_library(abseil_throw STATIC ${CMAKE_CURRENT_LIST_DIR}/abseil_throw.cc)
  target_include_directories(abseil_throw SYSTEM PUBLIC ${FREESTEP_ABSEIL_HEADERS})
  target_link_options(abseil_throw INTERFACE LINKER:--undefined=freestep_abseil_throw)
  target_link_libraries(abseil_throw INTERFACE ${archives})
  target_link_libraries(freestep_abseil INTERFACE abseil_throw)
else()
  set(ABSL_PROPAGATE_CXX_STD ON)
  freestep_fetch(absl https://github.com/abseil/abseil-cpp.git
                 d38452e1ee03523a208362186fd42248ff2609f6) # 20250814.1
  target_link_libraries(freestep_abseil INTERFACE absl::cleanup absl::strings absl::function_ref)
endif()

find_package(hwy 1.0.3 CONFIG QUIET)
if(NOT hwy_FOUND)
  foreach(part CONTRIB EXAMPLES INSTALL TESTS)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  freestep_fetch(hwy https://github.com/google/highway.git
                 ac0d5d297b13ab1b89f48484fc7911082d76a93f) # 1.3.0
  add_library(hwy::hwy ALIAS hwy)
endif()

find_package(nlohmann_json 3.10 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  freestep_fetch(json https://github.com/nlohmann/json.git
                 9cca280a4d0ccf0c08f47a99aa71d1b0e52f8d03) # 3.11.3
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
                 b8fe69e4e892ec394ca8de27ab2fe219008690b6) # 0.53.1
  add_library(freestep_http ALIAS httplib)
endif()
