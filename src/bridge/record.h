// What autograd keeps in a node: the arrays for a backward pass, and a variable's request.
#pragma once

#include <mxnet/imperative.h>

#include "bridge/abi.h"

namespace mxop {

using Record = mxnet::Imperative::AGInfo;

// Null outside autograd, and once a backward pass has freed the node.
inline Record* RecordOf(const nnvm::ObjectPtr& node) {
  dmlc::any& info = abi::View(*node).info;
  return info.empty() ? nullptr : &dmlc::get<Record>(info);
}

}  // namespace mxop
