# The object library mxop_definitions, which both hosts link, and mxop_add_operator().

function(mxop_compile_as_host_code target)
  target_link_libraries(${target} PUBLIC mxop_options)
  target_compile_definitions(${target} PRIVATE MXNET_USE_OPENCV=0 DMLC_LOG_STACK_TRACE=0)
  # The bridge views the host's objects through mirror types.
  target_compile_options(${target} PRIVATE -fno-strict-aliasing $<$<CONFIG:Release>:-O2>)
  # MXNet's functions must be bound lazily (see Plugin.cmake), whatever CXXFLAGS says.
  target_compile_options(${target} PRIVATE -fplt)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET default)
endfunction()

file(GLOB definition_sources CONFIGURE_DEPENDS src/definition/*.cc)
add_library(mxop_definitions OBJECT ${definition_sources})
mxop_compile_as_host_code(mxop_definitions)
target_precompile_headers(mxop_definitions PRIVATE ${MXOP_COMMON_HEADERS})

function(mxop_add_operator name)
  set(folder "${PROJECT_SOURCE_DIR}/src/operator/${name}")
  file(GLOB_RECURSE definitions CONFIGURE_DEPENDS "${folder}/*_op.cc")
  if(NOT definitions)
    message(FATAL_ERROR "${folder} must hold ${name}_op.cc")
  endif()
  file(GLOB_RECURSE graph_sources CONFIGURE_DEPENDS "${folder}/*_graph.cc")
  file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS "${folder}/*_cpu.cc")
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS "${folder}/*.cu")
  # For a unity build: each operator gives its private parts the same names, such as kForward.
  set_source_files_properties(${definitions} ${cpu_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

  # An operator without CUDA kernels may use the bridge, and the standalone host has no use for it.
  if(cuda_sources)
    target_sources(mxop_definitions PRIVATE ${definitions} ${graph_sources})
  elseif(TARGET mxop_host)
    target_sources(mxop_host PRIVATE ${definitions} ${graph_sources})
  endif()
  foreach(isa IN LISTS MXOP_CPU_TARGETS)
    if(TARGET mxop_${isa})
      target_sources(mxop_${isa} PRIVATE ${cpu_sources})
    endif()
  endforeach()
  if(cuda_sources AND TARGET mxop_cuda)
    mxop_add_cuda_sources(mxop_cuda ${cuda_sources})
  endif()
endfunction()
