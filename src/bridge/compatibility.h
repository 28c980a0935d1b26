#pragma once

namespace mxop {

// Raises an error that says how to rebuild unless the running MXNet has the binary interface that
// this library was compiled for. Until it returns, only MXNet's C API is safe to use.
void RequireCompatibleHost(int running_version);

}  // namespace mxop
