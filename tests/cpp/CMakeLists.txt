# The building blocks of the CPU kernels, tested on their own for each instruction set.
foreach(isa IN LISTS MXOP_CPU_TARGETS)
  add_executable(test_${isa} main.cc simd_test.cc gemm_test.cc screen_test.cc ${MXOP_KERNEL_OBJECTS})
  target_link_libraries(test_${isa} PRIVATE mxop_options OpenMP::OpenMP_CXX)
  target_compile_options(test_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast)
  add_test(NAME ${isa} COMMAND test_${isa})
  set_tests_properties(${isa} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
