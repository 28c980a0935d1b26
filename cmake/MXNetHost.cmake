# Finds MXNet and reads its binary interface from libmxnet.so. src/bridge/compatibility.cc reads the
# same facts again when the plugin is loaded.
#
# Defines MXNET_DIR, MXNET_LIBRARY and MXNET_HAS_SONAME, and MXOP_HEADERS and MXOP_HOST_DEFINITIONS
# for everything that is compiled.

set(MXNET_DIR "" CACHE PATH "The installed mxnet package (default: ask Python)")
find_package(Python REQUIRED COMPONENTS Interpreter)
if(NOT MXNET_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('mxnet').submodule_search_locations[0])"
    OUTPUT_VARIABLE MXNET_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
set(MXNET_LIBRARY "${MXNET_DIR}/libmxnet.so")
set(MXOP_HEADERS "${MXNET_DIR}/include")
if(NOT MXNET_DIR)
  message(FATAL_ERROR
    "MXNet was not found in ${Python_EXECUTABLE}. Pass -DPython_EXECUTABLE=<a Python that has it> "
    "or -DMXNET_DIR=<the mxnet package>. If `pip list` shows no MXNet, run "
    "`pip install mxnet==1.9.1 \"numpy<1.24\"`, or the same with a CUDA build such as mxnet-cu117.")
elseif(NOT EXISTS "${MXNET_LIBRARY}" OR NOT EXISTS "${MXNET_DIR}/src/lib_api.cc")
  message(FATAL_ERROR
    "${MXNET_DIR} lacks libmxnet.so or src/lib_api.cc. Reinstall the MXNet that `pip list` shows, "
    "in version 1.9.1, or pass -DMXNET_DIR=<a complete mxnet package>.")
endif()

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

mxop_inspect_host(dynamic_section "${CMAKE_READELF}" -d "${MXNET_LIBRARY}")
if(dynamic_section MATCHES "SONAME")
  set(MXNET_HAS_SONAME ON)
else()
  set(MXNET_HAS_SONAME OFF)
endif()

set(MXOP_HOST_DEFINITIONS MXOP_HOST_GCC48=${built_by_gcc48} _GLIBCXX_USE_CXX11_ABI=${cxx11_strings}
                          MSHADOW_INT64_TENSOR_SIZE=${int64_sizes})
message(STATUS "MXNet: ${MXNET_DIR} (${MXOP_HOST_DEFINITIONS})")
