# The module, with the stand-in for torch's CUDA device and the fake for the CUDA runtime.
Python_add_library(native_on_fake MODULE WITH_SOABI device.cc operators.cc)
set_target_properties(native_on_fake PROPERTIES OUTPUT_NAME _native)
target_link_libraries(native_on_fake PRIVATE freestep_plugin fake_cuda fake_gpu)
# torch has loaded the real runtime, whose functions have the same names.
target_link_options(native_on_fake PRIVATE LINKER:-Bsymbolic)
install(TARGETS native_on_fake DESTINATION freestep COMPONENT rehearsal EXCLUDE_FROM_ALL)
