#pragma once

namespace mxop {

// Mends the backward operators of MXNet 1.9 that work only as a plain training step uses them:
// once, in training mode, and straight into the gradients of all of their parameters.
void RepairBackwardOperators();

}  // namespace mxop
