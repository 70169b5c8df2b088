Python_add_library(_native MODULE WITH_SOABI
  flat_weights.cc
  gradient_sink.cc
  huge_pages.cc
  module.cc
  runtime.cc
  saved_tensors.cc
  sharded_model.cc
  sharded_parameter.cc
  tensor_memory.cc)
# pybind11 comes from torch's include folder too: the two must agree on it.
target_include_directories(_native SYSTEM PRIVATE ${torch_folder}/include)
target_link_directories(_native PRIVATE ${torch_folder}/lib)
target_link_libraries(_native PRIVATE freestep_engine c10 torch_cpu torch_python)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)

file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt ${torch_version})
install(TARGETS _native DESTINATION freestep COMPONENT python)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/torch_version.txt DESTINATION freestep COMPONENT python)
install(FILES ${PROJECT_SOURCE_DIR}/python_shim/freestep.pth DESTINATION . COMPONENT python)
