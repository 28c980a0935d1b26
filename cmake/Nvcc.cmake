# Turns MXOP_CUDA into ON or OFF, and for ON chooses nvcc. AUTO is decided anew at each configuration,
# so a build folder that is kept notices an nvcc or an MXNet that came later.

include("${CMAKE_CURRENT_LIST_DIR}/CudaVersions.cmake")

set(MXOP_DEFAULT_TOOLKIT /usr/local/cuda CACHE PATH "Where NVIDIA's installer puts the CUDA toolkit")
mark_as_advanced(MXOP_DEFAULT_TOOLKIT)

# Gives 0 for a program that is missing or does not run.
function(mxop_nvcc_major nvcc result)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE text ERROR_QUIET)
  set(${result} 0 PARENT_SCOPE)
  if(text MATCHES "release ([0-9]+)")
    set(${result} ${CMAKE_MATCH_1} PARENT_SCOPE)
  endif()
endfunction()

# An nvcc that is too old is passed over: a distribution's often precedes NVIDIA's on the PATH.
function(mxop_search_nvcc wheels result)
  file(TO_CMAKE_PATH "$ENV{PATH}" folders)
  foreach(toolkit $ENV{CUDA_HOME} $ENV{CUDA_PATH} ${MXOP_DEFAULT_TOOLKIT} ${wheels})
    list(APPEND folders "${toolkit}/bin")
  endforeach()
  foreach(folder IN LISTS folders)
    mxop_nvcc_major("${folder}/nvcc" major)
    if(major GREATER_EQUAL 11)
      get_filename_component(nvcc "${folder}/nvcc" ABSOLUTE)
      set(${result} "${nvcc}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()

string(TOUPPER "${MXOP_CUDA}" cuda_choice)
if(MXOP_CUDA_EMULATOR OR NOT MXOP_CUDA OR (cuda_choice STREQUAL "AUTO" AND NOT MXNET_HAS_CUDA))
  set(MXOP_CUDA OFF)
  return()
endif()
set(MXOP_CUDA ON)

# From CUDA 13 on, NVIDIA's wheels make up a toolkit in one folder. Earlier ones have no nvcc. pip's
# isolation hides the user's packages from imports, but does not change Python_SITELIB.
set(wheels)
if(MXNET_DIR)
  get_filename_component(beside_mxnet "${MXNET_DIR}" DIRECTORY)
  file(GLOB wheels "${Python_SITELIB}/nvidia/cu[0-9][0-9]" "${beside_mxnet}/nvidia/cu[0-9][0-9]")
endif()

if(CMAKE_CUDA_COMPILER)
  list(GET CMAKE_CUDA_COMPILER 0 nvcc)
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS unused)
else()
  mxop_search_nvcc("${wheels}" nvcc)
  if(NOT nvcc)
    # `python -m mxop_ext` prints the same file.
    file(READ "${CMAKE_CURRENT_LIST_DIR}/../python/mxop_ext/get_nvcc.txt" advice)
    if(NOT cuda_choice STREQUAL "AUTO")
      message(FATAL_ERROR "MXOP_CUDA is on, but no suitable nvcc was found.\n${advice}")
    endif()
    mxop_warn("This MXNet has CUDA, but no suitable nvcc was found, so mxop_ext will run on the CPU only.\n${advice}")
    set(MXOP_CUDA OFF)
    return()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
endif()
message(STATUS "CUDA kernels: with ${nvcc}")

# For the libraries that the toolkit lacks. These prefixes are searched after it.
mxop_nvcc_major("${nvcc}" nvcc_major)
list(FILTER wheels INCLUDE REGEX "/cu${nvcc_major}$")
list(APPEND CMAKE_SYSTEM_PREFIX_PATH ${wheels})

# The wheels' nvcc looks for its runtime in lib64, and they have it in lib.
if(nvcc MATCHES "^(.*/nvidia/cu[0-9]+)/bin/nvcc$")
  set(runtime_flag " -L\"${CMAKE_MATCH_1}/lib\"")
  if(DEFINED CMAKE_CUDA_FLAGS)
    string(APPEND CMAKE_CUDA_FLAGS "${runtime_flag}")
  else()
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS}${runtime_flag}")
  endif()
endif()
