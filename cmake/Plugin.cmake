# libmxop_ext.so.

file(GLOB bridge_sources CONFIGURE_DEPENDS src/bridge/*.cc)
add_library(mxop_host OBJECT ${bridge_sources})
mxop_compile_as_host_code(mxop_host)
target_precompile_headers(mxop_host REUSE_FROM mxop_definitions)

# The entry points that mx.library.load looks for. It is MXNet's file, so its warnings are not ours.
add_library(mxop_lib_api OBJECT "${MXNET_DIR}/src/lib_api.cc")
target_link_libraries(mxop_lib_api PUBLIC mxop_options)
set_source_files_properties("${MXNET_DIR}/src/lib_api.cc" PROPERTIES
                            COMPILE_OPTIONS "-w;-O0;-fno-sanitize=all")
set_target_properties(mxop_lib_api PROPERTIES CXX_VISIBILITY_PRESET default)

add_library(mxop_ext MODULE $<TARGET_OBJECTS:mxop_definitions> $<TARGET_OBJECTS:mxop_host>
                            $<TARGET_OBJECTS:mxop_lib_api> ${MXOP_KERNEL_OBJECTS})
target_link_libraries(mxop_ext PRIVATE mxop_options OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS}
                                       "${MXNET_LIBRARY}")
set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
target_link_options(mxop_ext PRIVATE
  "LINKER:--version-script=${exports}" LINKER:--no-undefined
  # A host that lacks one of the functions must get as far as initialize() and its clear refusal.
  LINKER:-z,lazy
  # MXNet closes its libraries at exit before it destroys the callbacks that they registered.
  LINKER:-z,nodelete)
# No RPATH: libmxnet.so is loaded before the plugin.
set_target_properties(mxop_ext PROPERTIES LINK_DEPENDS "${exports}" SKIP_BUILD_RPATH ON)
if(TARGET mxop_cuda)
  target_link_libraries(mxop_ext PRIVATE mxop_cuda)
endif()
install(TARGETS mxop_ext LIBRARY DESTINATION mxop_ext)
install(FILES python/_mxop_ext_startup.py python/mxop_ext.pth DESTINATION .)
