# The object library mxop_cuda, and mxop_add_cuda_sources() to fill it or another target: compiled by
# nvcc with MXOP_CUDA, or by the C++ compiler against the emulator with MXOP_CUDA_EMULATOR.

add_library(mxop_device_code INTERFACE) # The settings for such sources.
target_compile_definitions(mxop_options INTERFACE MXOP_CUDA)

if(MXOP_CUDA_EMULATOR)
  add_subdirectory(tests/cuda/emulator)
  target_link_libraries(mxop_device_code INTERFACE mxop_emulator)
  add_library(mxop_cuda OBJECT)
  target_link_libraries(mxop_cuda PUBLIC mxop_options mxop_emulator)
  target_precompile_headers(mxop_cuda PRIVATE ${MXOP_COMMON_HEADERS})
  if(MXOP_SANITIZE)
    # A GPU faults on a misaligned access, where the CPU would not. -O1 saves the tests twice the time
    # that it costs the build.
    target_compile_options(mxop_device_code INTERFACE -fsanitize=alignment -O1)
  elseif(MXOP_SANITIZE_THREADS)
    target_compile_options(mxop_device_code INTERFACE -fsanitize=thread -Og -g1)
  else()
    target_compile_options(mxop_device_code INTERFACE $<$<CONFIG:None>:-Og>)
  endif()
else()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(choose_architectures ON)
  endif()
  enable_language(CUDA)
  include(cmake/CudaVersions.cmake)
  mxop_check_toolkit(${CMAKE_CUDA_COMPILER_VERSION})
  if(choose_architectures)
    mxop_default_architectures(${CMAKE_CUDA_COMPILER_VERSION} architectures)
    set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "CUDA architectures" FORCE)
  endif()

  # Not FindCUDAToolkit: NVIDIA's wheels have no unversioned libcublas.so for it to find.
  set(MXOP_CUBLAS_DIR "" CACHE PATH "A folder with cuBLAS's include and lib, if the toolkit has none")
  string(REGEX MATCH "^[0-9]+" cuda_major "${CMAKE_CUDA_COMPILER_VERSION}")
  find_path(MXOP_CUBLAS_INCLUDE cublas_v2.h REQUIRED
            HINTS "${MXOP_CUBLAS_DIR}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  find_library(MXOP_CUBLAS_LIBRARY NAMES libcublas.so.${cuda_major} cublas REQUIRED
               HINTS "${MXOP_CUBLAS_DIR}/lib" ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})

  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(mxop_device_code SYSTEM INTERFACE "${MXOP_CUBLAS_INCLUDE}")
  target_compile_options(mxop_device_code INTERFACE
    --extended-lambda --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra
    -Wno-deprecated-gpu-targets # MXNet's wheels still run on them.
    $<$<BOOL:${MXOP_WERROR}>:--Werror=all-warnings>
    $<$<BOOL:${MXOP_STANDALONE}>:-lineinfo>) # For compute-sanitizer's reports.

  add_library(mxop_cuda OBJECT)
  target_link_libraries(mxop_cuda PUBLIC mxop_options "${MXOP_CUBLAS_LIBRARY}")
  # The C++ compiler does the linking, and CMake does not always tell it where the runtime is.
  target_link_directories(mxop_cuda PUBLIC ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
  # cuBLAS need not be on the loader's path, nor be the one that MXNet has loaded.
  get_filename_component(cublas_folder "${MXOP_CUBLAS_LIBRARY}" DIRECTORY)
  target_link_options(mxop_cuda INTERFACE "LINKER:-rpath,${cublas_folder}")
endif()

function(mxop_add_cuda_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  # After mxop_options, whose sanitizers it adds to.
  target_link_libraries(${target} PRIVATE mxop_options mxop_device_code)
  if(MXOP_CUDA_EMULATOR)
    set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
  else()
    set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CUDA)
  endif()
endfunction()

file(GLOB shared_cuda_sources CONFIGURE_DEPENDS src/kernel/cuda/*.cu)
mxop_add_cuda_sources(mxop_cuda ${shared_cuda_sources})
