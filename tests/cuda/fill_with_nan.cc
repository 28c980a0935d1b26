// Replaces the function of kernel/workspace.h, which could not write to an emulated GPU's memory.
#include <cstring>

#include "devices.h"

namespace mxop {

void FillWithNan(void* memory, std::size_t bytes) {
  if (emulator::SkipsWork()) return;
  const emulator::DeviceAccess access(memory);
  std::memset(memory, 0xff, bytes);
}

}  // namespace mxop
