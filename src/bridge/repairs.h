// Mends kernels of MXNet 1.9. A call that MXNet gets right must keep its kernel and its bits.
#pragma once

namespace mxop {

// The layers that work only as a plain training step uses them: once, in training mode, and
// straight into the gradients of all of their parameters.
void RepairLayers();

// Norms and products at zero, np.matmul's broadcasting, eigenvectors, and grad_req="add".
void RepairArrayOperators();

}  // namespace mxop
