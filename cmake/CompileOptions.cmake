# The target mxop_options: the settings that every part of the project is compiled with.

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_library(mxop_options INTERFACE)
target_include_directories(mxop_options INTERFACE src)
target_include_directories(mxop_options SYSTEM INTERFACE ${MXOP_HEADERS})
target_compile_definitions(mxop_options INTERFACE
  ${MXOP_HOST_DEFINITIONS} MXOP_VERSION="${PROJECT_VERSION}"
  # mshadow serves as a plain view of memory, without a BLAS or a CUDA runtime of its own.
  MSHADOW_USE_CBLAS=0 MSHADOW_USE_MKL=0 MSHADOW_USE_CUDA=0 MSHADOW_USE_F16C=0 MSHADOW_USE_SSE=0
  $<$<BOOL:${MXOP_EMULATE_AVX512}>:MXOP_EMULATE_AVX512>)
set(MXOP_WARNINGS -Wall -Wextra $<$<BOOL:${MXOP_WERROR}>:-Werror>)
# These keep the builder's directories out of the library.
set(compiler_flags ${MXOP_WARNINGS} "-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=")
get_filename_component(lib_api_folder "${MXNET_LIB_API}" DIRECTORY)
foreach(folder ${MXOP_HEADERS} ${lib_api_folder})
  list(APPEND compiler_flags "-ffile-prefix-map=${folder}=mxnet")
endforeach()
target_compile_options(mxop_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${compiler_flags}>")

# Reading these again for each file would be a third of the build. Ours stay out, since a precompiled
# header gives no warnings.
set(MXOP_COMMON_HEADERS <mshadow/tensor.h> <algorithm> <any> <array> <functional> <optional> <sstream>)

if(MXOP_SANITIZE)
  # MXNet's objects were not compiled with the type information that the vptr check needs. The other
  # four, which guard every pointer, double the time to compile. ASan sees the accesses that they
  # would, and alignment matters only on a GPU: see Cuda.cmake.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all
                 -fno-sanitize=vptr,null,object-size,pointer-overflow,alignment)
  target_compile_options(mxop_options INTERFACE ${sanitizers} -Og -g1)
  target_link_options(mxop_options INTERFACE ${sanitizers})
endif()
