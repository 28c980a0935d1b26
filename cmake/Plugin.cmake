# libmxop_ext.so, and mxop_add_operator() to put an operator into it.

file(GLOB host_sources CONFIGURE_DEPENDS src/definition/*.cc src/bridge/*.cc)
add_library(mxop_host OBJECT ${host_sources})
target_link_libraries(mxop_host PUBLIC mxop_options)
target_compile_definitions(mxop_host PRIVATE MXNET_USE_OPENCV=0 DMLC_LOG_STACK_TRACE=0)
# The bridge views the host's objects through mirror types.
target_compile_options(mxop_host PRIVATE -fno-strict-aliasing $<$<CONFIG:Release>:-O2>)
target_precompile_headers(mxop_host PRIVATE ${MXOP_COMMON_HEADERS})

# The entry points that mx.library.load looks for. It is MXNet's file, so its warnings are not ours.
add_library(mxop_lib_api OBJECT "${MXNET_DIR}/src/lib_api.cc")
target_link_libraries(mxop_lib_api PUBLIC mxop_options)
set_source_files_properties("${MXNET_DIR}/src/lib_api.cc" PROPERTIES
                            COMPILE_OPTIONS "-w;-O0;-fno-sanitize=all")
set_target_properties(mxop_host mxop_lib_api PROPERTIES CXX_VISIBILITY_PRESET default)

add_library(mxop_ext MODULE $<TARGET_OBJECTS:mxop_host> $<TARGET_OBJECTS:mxop_lib_api>
                            ${MXOP_KERNEL_OBJECTS})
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
if(MXOP_CUDA)
  # cuBLAS need not be on the loader's path, nor be the one that MXNet has loaded.
  get_filename_component(cublas_folder "${MXOP_CUBLAS_LIBRARY}" DIRECTORY)
  target_link_options(mxop_ext PRIVATE "LINKER:-rpath,${cublas_folder}")
endif()
install(TARGETS mxop_ext LIBRARY DESTINATION mxop_ext)
install(FILES python/_mxop_ext_startup.py python/mxop_ext.pth DESTINATION .)

function(mxop_add_operator name)
  set(folder "${PROJECT_SOURCE_DIR}/src/operator/${name}")
  file(GLOB definitions CONFIGURE_DEPENDS "${folder}/*_op.cc")
  if(NOT definitions)
    message(FATAL_ERROR "${folder} must hold ${name}_op.cc")
  endif()
  file(GLOB graph_sources CONFIGURE_DEPENDS "${folder}/*_graph.cc")
  target_sources(mxop_host PRIVATE ${definitions} ${graph_sources})
  file(GLOB cpu_sources CONFIGURE_DEPENDS "${folder}/*_cpu.cc")
  foreach(isa IN LISTS MXOP_CPU_TARGETS)
    target_sources(mxop_${isa} PRIVATE ${cpu_sources})
  endforeach()
  if(TARGET mxop_cuda)
    file(GLOB cuda_sources CONFIGURE_DEPENDS "${folder}/*.cu")
    mxop_add_cuda_sources(${cuda_sources})
  endif()
endfunction()
