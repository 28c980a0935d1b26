# The kernels: one object library for each instruction set, listed in MXOP_CPU_TARGETS.

find_package(OpenMP REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(all_targets baseline avx2 avx512)
  set(intrinsics <immintrin.h>)
else()
  set(all_targets baseline)
endif()
set(MXOP_CPU_TARGETS "${all_targets}" CACHE STRING "baseline alone, for a quick build, or all")
if(MXOP_CPU_TARGETS STREQUAL "baseline")
  target_compile_definitions(mxop_options INTERFACE MXOP_BASELINE_ONLY)
elseif(NOT MXOP_CPU_TARGETS STREQUAL all_targets)
  message(FATAL_ERROR "MXOP_CPU_TARGETS must be baseline or ${all_targets}, got ${MXOP_CPU_TARGETS}")
endif()

# src/kernel/isa.cc checks the same features at run time.
set(baseline_flags -DMXOP_VECTOR_BYTES=16)
set(avx2_flags -DMXOP_VECTOR_BYTES=32 -mavx2 -mfma -mf16c -mtune=skylake)
if(MXOP_EMULATE_AVX512)
  set(avx512_flags -DMXOP_VECTOR_BYTES=64 -mavx2 -mfma -mf16c -Wno-psabi)
else()
  set(avx512_flags -DMXOP_VECTOR_BYTES=64 -mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma
                   -mf16c -mtune=skylake-avx512 -mprefer-vector-width=512)
  # The compiler uses these instructions only where the source asks for them.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 MXOP_COMPILER_HAS_BF16)
  if(MXOP_COMPILER_HAS_BF16)
    list(APPEND avx512_flags -mavx512bf16)
    set_source_files_properties(src/kernel/isa.cc PROPERTIES
                                COMPILE_DEFINITIONS MXOP_COMPILER_HAS_BF16)
  endif()
endif()

add_library(mxop_kernel_common OBJECT src/kernel/isa.cc)
target_link_libraries(mxop_kernel_common PUBLIC mxop_options OpenMP::OpenMP_CXX)

# Narrowest first. An inline function from a shared header, such as one of std::vector's, may be
# compiled into several objects, and the linker keeps the first copy. In this order no kernel ends
# up calling a copy that needs a wider instruction set than its own.
set(MXOP_KERNEL_OBJECTS $<TARGET_OBJECTS:mxop_kernel_common>)
file(GLOB shared_cpu_sources CONFIGURE_DEPENDS src/kernel/cpu/*.cc)
foreach(isa IN LISTS MXOP_CPU_TARGETS)
  add_library(mxop_${isa} OBJECT ${shared_cpu_sources})
  target_link_libraries(mxop_${isa} PUBLIC mxop_options OpenMP::OpenMP_CXX)
  target_compile_options(mxop_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast -fno-math-errno)
  target_precompile_headers(mxop_${isa} PRIVATE ${MXOP_COMMON_HEADERS} ${intrinsics})
  list(APPEND MXOP_KERNEL_OBJECTS $<TARGET_OBJECTS:mxop_${isa}>)
endforeach()

# Fails to link if a kernel comes to depend on libmxnet or on src/bridge.
add_library(mxop_kernels SHARED ${MXOP_KERNEL_OBJECTS})
target_link_libraries(mxop_kernels PRIVATE mxop_options OpenMP::OpenMP_CXX)
target_link_options(mxop_kernels PRIVATE LINKER:--no-undefined)
set_target_properties(mxop_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY link_check)
