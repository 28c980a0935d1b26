# What the tests of this folder need of a build on the emulator.

target_sources(mxop_cuda PRIVATE fill_with_nan.cc)

add_executable(planted_faults EXCLUDE_FROM_ALL)
mxop_add_cuda_sources(planted_faults planted_faults.cu)
target_link_options(planted_faults PRIVATE -pthread)

if(TARGET mxop_ext)
  add_library(mxop_stub_runtime SHARED stubs/runtime.cc)
  set_target_properties(mxop_stub_runtime PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_options(mxop_stub_runtime PRIVATE ${MXOP_WARNINGS})
  target_link_libraries(mxop_stub_runtime PRIVATE mxop_emulator)

  add_library(mxop_emulate_gpu OBJECT emulate_gpu.cc)
  target_link_libraries(mxop_emulate_gpu PRIVATE mxop_options)
  target_sources(mxop_ext PRIVATE $<TARGET_OBJECTS:mxop_emulate_gpu>)
  target_link_options(mxop_ext PRIVATE LINKER:--wrap=_ZN4mxop8RegisterENS_12OperatorSpecE)
endif()
