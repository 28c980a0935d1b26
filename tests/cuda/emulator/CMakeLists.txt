# The CUDA emulator. Its own bookkeeping is not what the sanitizers are there to check.
add_library(mxop_emulator STATIC fiber.cc memory.cc product.cc scheduler.cc)
target_include_directories(mxop_emulator PUBLIC .)
target_compile_options(mxop_emulator PRIVATE -O2 ${MXOP_WARNINGS})
if(MXOP_SANITIZE_THREADS)
  # It tells TSan what it does, rather than being watched by it.
  target_compile_definitions(mxop_emulator PRIVATE MXOP_TSAN)
  target_link_options(mxop_emulator PUBLIC -fsanitize=thread)
endif()
