# What the tests of this folder need of a build on the emulator.

add_executable(planted_faults EXCLUDE_FROM_ALL)
mxop_add_cuda_sources(planted_faults planted_faults.cu)
