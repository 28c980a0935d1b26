# In place of MXNetHost.cmake, for a build that has MXNet's headers and nothing else of it.

set(MXOP_HEADERS "" CACHE PATH "For MXOP_STANDALONE: a copy of the folder mxnet/include")
if(NOT EXISTS "${MXOP_HEADERS}/mshadow/tensor.h")
  message(FATAL_ERROR
    "MXOP_HEADERS must be a copy of the folder mxnet/include, got '${MXOP_HEADERS}'. "
    "`python tools/check_gpu.py --prepare` makes one.")
endif()
set(MXOP_HOST_DEFINITIONS MXOP_WITHOUT_CPU_KERNELS)
