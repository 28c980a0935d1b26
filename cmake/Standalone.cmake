# libmxop_standalone.so: the operators and their CUDA kernels in a host that is not MXNet. Beside the
# plugin it is built only on request, from the plugin's objects.

add_library(mxop_standalone MODULE $<TARGET_OBJECTS:mxop_definitions> ${MXOP_KERNEL_OBJECTS})
# It includes the kernels' runtime.h, so it is compiled as they are.
mxop_add_cuda_sources(mxop_standalone tools/gpu/standalone.cc)
target_link_libraries(mxop_standalone PRIVATE mxop_cuda)
target_link_options(mxop_standalone PRIVATE LINKER:--no-undefined)
if(NOT MXOP_STANDALONE)
  target_link_libraries(mxop_standalone PRIVATE OpenMP::OpenMP_CXX)
  set_target_properties(mxop_standalone PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
if(MXOP_CUDA) # CMake's own RPATH would name the toolkit's folder of stubs.
  set_target_properties(mxop_standalone PROPERTIES SKIP_BUILD_RPATH ON)
endif()
