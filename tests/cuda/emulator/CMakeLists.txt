# The CUDA emulator. Its own bookkeeping is not what the sanitizers are there to check. It is a shared
# library so that the plugin, the stubs under MXNet and the tests all see the same GPUs.
add_library(mxop_emulator SHARED devices.cc fiber.cc memory.cc product.cc runtime.cc scheduler.cc)
set_target_properties(mxop_emulator PROPERTIES CXX_VISIBILITY_PRESET default UNITY_BUILD OFF)
target_include_directories(mxop_emulator PUBLIC .)
target_compile_options(mxop_emulator PRIVATE -O2 -fno-semantic-interposition ${MXOP_WARNINGS})
target_link_options(mxop_emulator PRIVATE LINKER:-Bsymbolic
                                  INTERFACE "LINKER:-rpath,${CMAKE_CURRENT_BINARY_DIR}")
if(MXOP_SANITIZE_THREADS)
  # It tells TSan what it does, rather than being watched by it.
  target_compile_definitions(mxop_emulator PRIVATE MXOP_TSAN)
  target_link_options(mxop_emulator PUBLIC -fsanitize=thread)
endif()
