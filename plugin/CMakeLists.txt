# All of the module but its tie to a GPU, which tests/gpu replaces for its rehearsal.
add_library(freestep_plugin OBJECT
  collectives.cc
  devices.cc
  flat_weights.cc
  gate.cc
  gloo_backend.cc
  gradient_sink.cc
  huge_pages.cc
  module.cc
  observer.cc
  runtime.cc
  saved_tensors.cc
  shard_tensors.cc
  sharded_model.cc
  sharded_parameter.cc
  tensor_memory.cc
  watch.cc)
# pybind11 comes from torch's include folder too: the two must agree on it.
target_include_directories(freestep_plugin SYSTEM PUBLIC ${torch_folder}/include)
target_compile_definitions(freestep_plugin PUBLIC ${torch_pybind_tags})
set_target_properties(freestep_plugin PROPERTIES UNITY_BUILD ${unity})
target_link_directories(freestep_plugin PUBLIC ${torch_folder}/lib)
target_link_libraries(freestep_plugin PUBLIC freestep_engine freestep_watchdog Python::Module c10 torch_cpu torch_python)
target_link_options(freestep_plugin PUBLIC LINKER:--exclude-libs,ALL LINKER:--as-needed)

Python_add_library(_native MODULE WITH_SOABI)
target_link_libraries(_native PRIVATE freestep_plugin)
if(FREESTEP_WITH_CUDA)
  target_compile_definitions(freestep_plugin PRIVATE FREESTEP_WITH_CUDA)
  target_link_libraries(freestep_plugin PUBLIC freestep_cuda)
  target_sources(_native PRIVATE torch_gpu.cc)
  target_link_libraries(_native PRIVATE freestep_kernels c10_cuda)
endif()
if(FREESTEP_WITH_NCCL)
  target_compile_definitions(freestep_plugin PRIVATE FREESTEP_WITH_NCCL)
  target_link_libraries(freestep_plugin PUBLIC freestep_nccl)
  # torch has loaded it by then, unless it has NCCL built in.
  target_link_libraries(_native PRIVATE ${NCCL_LIBRARY})
  get_filename_component(folder ${NCCL_LIBRARY} DIRECTORY)
  set_target_properties(_native PROPERTIES INSTALL_RPATH ${folder})
endif()

file(CONFIGURE OUTPUT build.json CONTENT [=[{
  "torch": "@torch_version@",
  "cuda": "@cuda_version@",
  "architectures": "@cuda_architectures@",
  "no_cuda_because": "@no_cuda_because@"
}
]=])
install(TARGETS _native DESTINATION freestep COMPONENT native)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/build.json DESTINATION freestep COMPONENT python)
install(FILES ${PROJECT_SOURCE_DIR}/python_shim/freestep.pth DESTINATION . COMPONENT python)
