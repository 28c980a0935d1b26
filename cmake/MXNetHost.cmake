# Finds MXNet and reads its binary interface from libmxnet.so. src/bridge/compatibility.cc reads the
# same facts again when the plugin is loaded.
#
# Defines MXNET_DIR, MXNET_LIBRARY, MXNET_LIB_API, MXNET_HAS_SONAME and MXNET_HAS_CUDA, and MXOP_HEADERS
# and MXOP_HOST_DEFINITIONS for everything that is compiled.

set(MXNET_DIR "" CACHE PATH "The folder of the package mxnet (default: ask Python)")
if(NOT MXNET_DIR)
  set(MXNET_DIR "$ENV{MXOP_USERS_MXNET}") # From tools/build_backend.py, which sees past pip's isolation.
endif()
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/../tools/find_mxnet.py" ${MXNET_DIR}
                OUTPUT_VARIABLE parts ERROR_VARIABLE errors RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "${errors}")
elseif(errors)
  message(WARNING "${errors}") # Such as libinfo's, that it ignores a variable.
endif()
foreach(part MXNET_DIR MXNET_LIBRARY MXOP_HEADERS MXNET_LIB_API)
  string(REGEX MATCH "${part}=([^\n]*)" line "${parts}")
  set(${part} "${CMAKE_MATCH_1}")
endforeach()

function(mxop_inspect_host output)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE text ERROR_VARIABLE errors RESULT_VARIABLE status
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "Could not inspect ${MXNET_LIBRARY} with ${ARGV1}: ${status} ${errors}")
  endif()
  set(${output} "${text}" PARENT_SCOPE)
endfunction()

# Each compiler that contributed an object is listed, the one behind the C runtime included.
mxop_inspect_host(comment "${CMAKE_READELF}" -p .comment "${MXNET_LIBRARY}")
string(REGEX MATCHALL "(GCC: |clang )[^\n]*" compilers "${comment}")
if(NOT compilers)
  message(FATAL_ERROR "${MXNET_LIBRARY} has no .comment section to say which compiler built it.")
endif()
list(FILTER compilers EXCLUDE REGEX "\\) 4\\.8\\.")
if(compilers)
  set(built_by_gcc48 0)
else()
  set(built_by_gcc48 1)
endif()

mxop_inspect_host(symbols "${CMAKE_NM}" -D --defined-only "${MXNET_LIBRARY}")
# nnvm::Op::Get(const std::string&), with the old string.
string(FIND "${symbols}" " _ZN4nnvm2Op3GetERKSs" old_string_position)
if(old_string_position EQUAL -1)
  set(cxx11_strings 1)
else()
  set(cxx11_strings 0)
endif()
# The first parameter of NDArray::Slice is an index_t: `i` is int, `l` is long.
if(symbols MATCHES " _ZNK5mxnet7NDArray5SliceEll")
  set(int64_sizes 1)
else()
  set(int64_sizes 0)
endif()
unset(symbols)

function(mxop_readelf_shows result option pattern)
  mxop_inspect_host(text "${CMAKE_READELF}" ${option} "${MXNET_LIBRARY}")
  if(text MATCHES "${pattern}")
    set(${result} ON PARENT_SCOPE)
  else()
    set(${result} OFF PARENT_SCOPE)
  endif()
endfunction()

mxop_readelf_shows(MXNET_HAS_SONAME -d "SONAME")
# The section of nvcc's code. Unlike a need for libcudart, it is there however the runtime was linked.
mxop_readelf_shows(MXNET_HAS_CUDA -SW " \\.nv_fatbin ")

set(MXOP_HOST_DEFINITIONS MXOP_HOST_GCC48=${built_by_gcc48} _GLIBCXX_USE_CXX11_ABI=${cxx11_strings}
                          MSHADOW_INT64_TENSOR_SIZE=${int64_sizes})
message(STATUS "MXNet: ${MXNET_LIBRARY} (${MXOP_HOST_DEFINITIONS})")
