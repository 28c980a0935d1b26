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

  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  add_library(mxop_cuda OBJECT)

  set(MXOP_CUBLAS_DIR "" CACHE PATH
      "A folder with the include and lib of cuBLAS and cuSOLVER, if the toolkit has none")
  string(REGEX MATCH "^[0-9]+" cuda_major "${CMAKE_CUDA_COMPILER_VERSION}")

  # Not FindCUDAToolkit: NVIDIA's wheels have no unversioned libraries for it to find.
  function(mxop_link_nvidia_library title header soname_version)
    string(TOLOWER ${title} name)
    string(TOUPPER MXOP_${title} prefix)
    if(MXOP_CUBLAS_DIR) # Before CUDA 13, each wheel has a folder of its own.
      get_filename_component(sibling "${MXOP_CUBLAS_DIR}/../${name}" ABSOLUTE)
      set(folders "${MXOP_CUBLAS_DIR}" "${sibling}")
    endif()
    find_path(${prefix}_INCLUDE ${header} PATH_SUFFIXES include
              HINTS ${folders} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
    find_library(${prefix}_LIBRARY NAMES lib${name}.so.${soname_version} ${name} PATH_SUFFIXES lib
                 HINTS ${folders} ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
    if(NOT ${prefix}_INCLUDE OR NOT ${prefix}_LIBRARY)
      if(cuda_major LESS 13)
        set(wheel "nvidia-${name}-cu${cuda_major}")
        set(folder nvidia/cublas)
      else()
        set(wheel "'nvidia-${name}==${soname_version}.*'")
        set(folder nvidia/cu${cuda_major})
      endif()
      message(FATAL_ERROR
        "The CUDA kernels need ${title}, but ${header} or lib${name}.so.${soname_version} is neither "
        "in the toolkit of ${CMAKE_CUDA_COMPILER} nor in MXOP_CUBLAS_DIR. Add it to the toolkit, or "
        "run `pip install ${wheel}`, which also brings the libraries that it needs, and set "
        "MXOP_CUBLAS_DIR to the folder ${folder} in site-packages.")
    endif()
    target_include_directories(mxop_device_code SYSTEM INTERFACE "${${prefix}_INCLUDE}")
    target_link_libraries(mxop_cuda PUBLIC "${${prefix}_LIBRARY}")
    # It need not be on the loader's path, nor be the one that MXNet has loaded.
    get_filename_component(library_folder "${${prefix}_LIBRARY}" DIRECTORY)
    target_link_options(mxop_cuda INTERFACE "LINKER:-rpath,${library_folder}")
  endfunction()

  mxop_link_nvidia_library(cuBLAS cublas_v2.h ${cuda_major})
  # CUDA 12 kept 11's SONAME, so such a build gets the copy that MXNet has loaded: see solver.cu.
  # cuSOLVER finds cuSPARSE and nvJitLink by its own RUNPATH.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.1)
    set(cusolver_version 10)
  elseif(cuda_major LESS 13)
    set(cusolver_version 11)
  else()
    set(cusolver_version 12)
  endif()
  mxop_link_nvidia_library(cuSOLVER cusolverDn.h ${cusolver_version})

  target_compile_options(mxop_device_code INTERFACE
    --extended-lambda --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra
    -Wno-deprecated-gpu-targets # MXNet's wheels still run on them.
    $<$<BOOL:${MXOP_WERROR}>:--Werror=all-warnings>
    $<$<BOOL:${MXOP_STANDALONE}>:-lineinfo>) # For compute-sanitizer's reports.

  target_link_libraries(mxop_cuda PUBLIC mxop_options)
  # The C++ compiler does the linking, and CMake does not always tell it where the runtime is.
  target_link_directories(mxop_cuda PUBLIC ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
endif()

function(mxop_add_cuda_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  # After mxop_options, whose sanitizers it adds to.
  target_link_libraries(${target} PRIVATE mxop_options mxop_device_code)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF) # Their private names clash.
  if(MXOP_CUDA_EMULATOR)
    set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
  else()
    set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CUDA)
  endif()
endfunction()

file(GLOB shared_cuda_sources CONFIGURE_DEPENDS src/kernel/cuda/*.cu)
mxop_add_cuda_sources(mxop_cuda ${shared_cuda_sources})
