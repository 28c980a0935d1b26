// With MXOP_EMULATE_GPU set, the CUDA kernels serve MXNet's CPU arrays. Tests that also need
// MXNet's own operators run so, since those compute nothing on the stubs.
//
// In a build on the emulator, the linker puts this in front of mxop::Register.
#include <cstdlib>

#include "definition/spec.h"

namespace mxop {

void RealRegister(OperatorSpec spec) asm("__real__ZN4mxop8RegisterENS_12OperatorSpecE");
void WrappedRegister(OperatorSpec spec) asm("__wrap__ZN4mxop8RegisterENS_12OperatorSpecE");

void WrappedRegister(OperatorSpec spec) {
  if (std::getenv("MXOP_EMULATE_GPU") != nullptr) {
    spec.forward.run_on_cpu = spec.forward.run_on_gpu;
    if (spec.backward) spec.backward->run_on_cpu = spec.backward->run_on_gpu;
  }
  RealRegister(std::move(spec));
}

}  // namespace mxop
