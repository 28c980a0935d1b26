# libmxop_ext.so.

file(GLOB bridge_sources CONFIGURE_DEPENDS src/bridge/*.cc)
add_library(mxop_host OBJECT ${bridge_sources})
mxop_compile_as_host_code(mxop_host)
target_precompile_headers(mxop_host REUSE_FROM mxop_definitions)
# tests/cuda/emulate_gpu.cc wraps Register, which the linker does only for calls between two objects.
set_source_files_properties(src/bridge/registration.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The entry points that mx.library.load looks for. It is MXNet's file, so its warnings are not ours.
add_library(mxop_lib_api OBJECT "${MXNET_LIB_API}")
target_link_libraries(mxop_lib_api PUBLIC mxop_options)
set_source_files_properties("${MXNET_LIB_API}" PROPERTIES COMPILE_OPTIONS "-w;-O0;-fno-sanitize=all")
set_target_properties(mxop_lib_api PROPERTIES CXX_VISIBILITY_PRESET default)

function(mxop_link_plugin target)
  add_library(${target} MODULE $<TARGET_OBJECTS:mxop_definitions> $<TARGET_OBJECTS:mxop_host>
                               $<TARGET_OBJECTS:mxop_lib_api> ${MXOP_KERNEL_OBJECTS})
  target_link_libraries(${target} PRIVATE mxop_options OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
  if(TARGET mxop_cuda)
    target_link_libraries(${target} PRIVATE mxop_cuda)
  endif()
  set(exports "${PROJECT_SOURCE_DIR}/cmake/exports.map")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}"
    # A host that lacks one of the functions must get as far as initialize() and its clear refusal.
    LINKER:-z,lazy
    # MXNet closes its libraries at exit before it destroys the callbacks that they registered.
    LINKER:-z,nodelete)
  # No RPATH: libmxnet.so is loaded before the plugin.
  set_target_properties(${target} PROPERTIES LINK_DEPENDS "${exports}" SKIP_BUILD_RPATH ON)
endfunction()

mxop_link_plugin(mxop_ext)
if(MXNET_HAS_SONAME)
  set(linked_to_mxnet mxop_ext)
else()
  # MXNet's Makefile gives it none. The loader then knows the library only by its path, which may
  # change. So the plugin does not name it, and src/bridge/compatibility.cc finds it. A second link
  # checks that no symbol is missing.
  set(linked_to_mxnet mxop_ext_link_check)
  mxop_link_plugin(${linked_to_mxnet})
  set_target_properties(${linked_to_mxnet} PROPERTIES LIBRARY_OUTPUT_DIRECTORY link_check)
endif()
target_link_libraries(${linked_to_mxnet} PRIVATE "${MXNET_LIBRARY}")
target_link_options(${linked_to_mxnet} PRIVATE LINKER:--no-undefined)
install(TARGETS mxop_ext LIBRARY DESTINATION mxop_ext)
install(FILES python/_mxop_ext_startup.py python/mxop_ext.pth DESTINATION .)
