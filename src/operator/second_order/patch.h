#pragma once

namespace mxop::second_order {

// Gives MXNet's own operators their second order, and mends their first. Call it once, after the
// plugin's operators are registered. It does nothing to an MXNet other than 1.9.
void Patch();

}  // namespace mxop::second_order
